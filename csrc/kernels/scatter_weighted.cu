// The backward pass of a weighted combine: reads each token's gradient once, and makes both the
// rows' and the weights' gradients from it.
#include "device/mover.cuh"
#include "device/ptx.cuh"

namespace hybrid_ep {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kWords = 7;
constexpr int kStages = 3;
constexpr int kWarpSharedBytes = kStages * Chunk<16, kWords>::kMaxBytes;

// The chunks of a warp's tokens, in the order of the kernel's loops, fetched ahead to hide a peer's
// latency. A lane reads only the words that it fetched itself, so lanes need no barrier.
template <int kBytes>
class TokenStream {
 public:
  __device__ TokenStream(const ScatterParams& p, const Table& table, char* shared)
      : p_(p),
        table_(table),
        ring_(reinterpret_cast<Word<kBytes>*>(shared + warp_id() * kWarpSharedBytes) + lane_id()),
        index_(grid_warp_id()),
        item_(load_item(table, index_)) {
    for (int stage = 0; stage < kStages; ++stage) refill();
  }

  // Waits for the oldest chunk. Its word i, for this lane, is at [32 * i].
  __device__ const Word<kBytes>* front() const {
    wait_copy_groups<kStages - 1>();
    return ring_ + stage_ * kWords * 32;
  }

  // Drops the oldest chunk, and fetches the next one in its place.
  __device__ void refill() {
    if (item_.count) {
      const auto* from = reinterpret_cast<const Word<kBytes>*>(p_.from.of(item_) + offset_);
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const int word = i * 32 + lane_id();
        if (offset_ + word * kBytes < p_.row_bytes) {
          copy_async(ring_ + (stage_ * kWords + i) * 32, from + word);
        }
      }
      if ((offset_ += Chunk<kBytes, kWords>::kMaxBytes) >= p_.row_bytes) {
        offset_ = 0;
        // An item with more rows than a warp has lanes is fetched again for each 32 rows.
        if ((item_.count -= 32) <= 0) item_ = load_item(table_, index_ += grid_warps());
      }
    }
    end_copy_group();
    stage_ = (stage_ + 1) % kStages;
  }

 private:
  const ScatterParams& p_;
  const Table& table_;
  Word<kBytes>* const ring_;
  int index_;
  Item item_;
  int offset_ = 0;
  int stage_ = 0;
};

// A warp for each item, so that a dot product is summed in one fixed order.
template <Type kType, int kBytes>
__global__ void __launch_bounds__(kMaxWarps * 32, 1)
    scatter_weighted_kernel(const WeightedScatterParams params) {
  using Values = Vector<kType, kBytes>;
  using Part = Chunk<kBytes, kWords>;
  extern __shared__ __align__(16) char shared[];
  const ScatterParams& p = params.scatter;
  const Stopwatch stopwatch(p.check.update);
  if (poison_if_failed(p.check)) return;
  const Table table = resolve(p.table);
  TokenStream<kBytes> tokens(p, table, shared);
  const Weights& dots = params.dots;
  const int dot_bytes = dots.type == kFloat64 ? 8 : dots.type == kFloat32 ? 4 : 2;
  zero_scalars(p.padding, static_cast<char*>(dots.data), dot_bytes);
  zero_rows<kBytes>(p.padding, p.out, p.row_bytes);

  for (int index = grid_warp_id(); index < table.count; index += grid_warps()) {
    const Item item = load_item(table, index);
    for (int first = 0; first < item.count; first += 32) {
      // Lane i keeps the i-th row's index, weight and dot product.
      const int my_row = load_entry(table, item, first + lane_id());
      const float my_weight = load_weight(params.weights, my_row);
      float my_dot = 0;
      for (int offset = 0; offset < p.row_bytes; offset += Part::kMaxBytes) {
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
          part.store(p.out.row(row) + offset, bytes);
          dot = warp_sum(dot);
          if (i == lane_id()) my_dot += dot;
        }
        tokens.refill();
      }
      if (dots.data && my_row >= 0) store_weight(dots, my_row, my_dot);
    }
  }
}

template <Type kType, int kBytes>
struct Family {
  static Kernel<WeightedScatterParams> kernel() { return scatter_weighted_kernel<kType, kBytes>; }
};

}  // namespace

void scatter_rows_weighted(const WeightedScatterParams& params, const Launcher& launcher) {
  const ScatterParams& p = params.scatter;
  const int alignment =
      common_alignment(p.row_bytes, {p.from.local, p.from.windows, p.out, params.rows});
  const int warps = std::min(kMaxWarps, launcher.shared_bytes / kWarpSharedBytes);
  launcher.launch(select_kernel<Family>(params.type, alignment), params,
                  int64_t{p.table.count} + p.padding.count, warps * 32, warps * kWarpSharedBytes);
}

void load_scatter_weighted(const Launcher& launcher) { load_kernels<Family>(launcher); }

}  // namespace hybrid_ep
