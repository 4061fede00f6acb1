// The backward pass of a weighted combine: reads each token's gradient once, and makes both the
// rows' and the weights' gradients from it.
#include "device/mover.cuh"

namespace hybrid_ep {
namespace {

constexpr int kMaxWorkers = 15;
constexpr int kWords = 7;
constexpr int kStages = 3;
constexpr int kWarpSharedBytes = kStages * Piece<16, kWords>::kMaxBytes;

struct Params {
  WeightedScatterParams weighted;
  Division division;
};

// The pieces of a warp's tokens, in the order of the kernel's loops, fetched ahead to hide a peer's
// latency. A lane reads only the words that it fetched itself, so lanes need no barrier.
template <int kBytes>
class TokenStream {
  using Part = Piece<kBytes, kWords>;

 public:
  __device__ TokenStream(const ScatterParams& p, const Schedule& schedule, Worker& worker,
                         char* shared)
      : p_(p),
        schedule_(schedule),
        worker_(worker),
        ring_(reinterpret_cast<Word<kBytes>*>(shared + warp_id() * kWarpSharedBytes) + lane_id()) {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) refill();
  }

  // The item that the oldest piece is of. After the last, one with no entries.
  __device__ Item front_item() const {
    return schedule_.item(p_.mover, kReads, __shfl_sync(kAllLanes, index_of_stage_, stage_));
  }

  // Waits for the oldest piece. Its word i, for this lane, is at [32 * i].
  __device__ const Word<kBytes>* front() const {
    wait_copy_groups<kStages - 1>();
    return ring_ + stage_ * kWords * 32;
  }

  // Drops the oldest piece, and fetches the next one in its place.
  __device__ void refill() {
    if (rows_left_ <= 0) {
      // A write is done at once, since the warp must not hold one while it waits for a read.
      Job job = worker_.draw();
      for (; worker_.begin(job) && job.side == kWrites; job = worker_.draw()) stage_token(job.unit);
      index_ = job.unit;
      const Item item = schedule_.item(p_.mover, kReads, index_);
      token_ = p_.from.of(item), rows_left_ = item.count;
    }
    if (lane_id() == stage_) index_of_stage_ = index_;
    if (rows_left_ > 0) {
      const auto* const from = reinterpret_cast<const Word<kBytes>*>(token_ + offset_);
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const int word = i * 32 + lane_id();
        if (offset_ + word * kBytes < p_.row_bytes) {
          copy_async(ring_ + (stage_ * kWords + i) * 32, from + word);
        }
      }
      // An item with more rows than a warp has lanes is fetched again for each 32 rows.
      if ((offset_ += Part::kMaxBytes) >= p_.row_bytes) offset_ = 0, rows_left_ -= 32;
    }
    end_copy_group();
    stage_ = (stage_ + 1) % kStages;
  }

 private:
  __device__ void stage_token(int token) const {
#pragma unroll 1
    for (int offset = 0; offset < p_.row_bytes; offset += Part::kMaxBytes) {
      Part part;
      part.load(p_.from.local.row(token) + offset, p_.row_bytes - offset);
      part.store(p_.out[kWrites].row(token) + offset, p_.row_bytes - offset);
    }
  }

  const ScatterParams& p_;
  const Schedule& schedule_;
  Worker& worker_;
  Word<kBytes>* const ring_;
  uint32_t index_of_stage_ = 0;  // lane s has stage s's
  int stage_ = 0;
  // Of the item that is being fetched.
  uint32_t index_ = 0;
  const char* token_ = nullptr;
  int rows_left_ = 0;
  int offset_ = 0;
};

// A warp for each item, so that a dot product is summed in one fixed order.
template <Type kType, int kBytes>
__global__ void __launch_bounds__(kMaxWorkers * 32 + 32, 1)
    scatter_weighted_kernel(const __grid_constant__ Params all) {
  using Values = Vector<kType, kBytes>;
  using Part = Piece<kBytes, kWords>;
  extern __shared__ __align__(16) char shared[];
  __shared__ Schedule schedule;
  const auto& [params, division] = all;
  const ScatterParams& p = params.scatter;
  const Table& table = p.mover.tables[kReads];
  const Weights& dots = params.dots;
  wait_for_previous_kernel();
  Worker worker(p.mover, schedule, division, warp_id());
  if (!begin_mover(p.mover, schedule, division)) return;

  TokenStream<kBytes> tokens(p, schedule, worker, shared);
  for (Item item = tokens.front_item(); item.count; item = tokens.front_item()) {
    for (int first = 0; first < item.count; first += 32) {
      // Lane i keeps the i-th row's index, weight and dot product.
      const int my_row = load_entry(table, item, first + lane_id());
      const float my_weight = load_weight(params.weights, my_row);
      float my_dot = 0;
      for (int offset = 0; offset < max(p.row_bytes, 1); offset += Part::kMaxBytes) {
        const int bytes = p.row_bytes - offset;
        const Word<kBytes>* const token = tokens.front();
        for (int i = 0; i < min(32, item.count - first); ++i) {
          const int row = __shfl_sync(kAllLanes, my_row, i);
          const float weight = __shfl_sync(kAllLanes, my_weight, i);
          if (row == kNoSource) continue;
          Part part;
          part.load(params.rows.row(row) + offset, dots.data ? bytes : 0);
          float dot = 0;
#pragma unroll
          for (int word = 0; word < kWords; ++word) {
            if ((word * 32 + lane_id()) * kBytes >= bytes) continue;
            Values gradient = Values::unpack(token[word * 32]);
            const Values saved = Values::unpack(part.words[word]);
#pragma unroll
            for (int k = 0; k < Values::kSize; ++k) {
              dot = fmaf(gradient.values[k], saved.values[k], dot);
              gradient.values[k] *= weight;
            }
            part.words[word] = gradient.pack();
          }
          part.store(p.out[kReads].row(row) + offset, bytes);
          dot = warp_sum(dot);
          if (i == lane_id()) my_dot += dot;
        }
        tokens.refill();
      }
      if (dots.data && my_row >= 0) store_weight(dots, my_row, my_dot);
    }
  }
  zero_padding<kBytes>(p, schedule, static_cast<char*>(dots.data), dots.bytes());
  schedule.finish();
}

template <Type kType, int kBytes>
struct Family {
  static Kernel<Params> kernel() { return scatter_weighted_kernel<kType, kBytes>; }
};

}  // namespace

void scatter_rows_weighted(const WeightedScatterParams& params, const Launcher& launcher) {
  const ScatterParams& p = params.scatter;
  const int workers =
      std::min(kMaxWorkers, (launcher.shared_bytes - kScheduleBytes) / kWarpSharedBytes);
  launcher.launch_early(select_kernel<Family>(params.type, common_alignment(p, params.rows)),
                        Params{params, {1, 1, workers}}, p.mover.most_items() + p.padding.count,
                        workers * 32 + 32, workers * kWarpSharedBytes);
}

void load_scatter_weighted(const Launcher& launcher) { load_kernels<Family>(launcher); }

}  // namespace hybrid_ep
