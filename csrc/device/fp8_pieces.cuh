// What the vectorised FP8 movers share: pieces of quantised tokens, on their way through shared
// memory and in a warp's registers. Pieces are counted in values, which are bytes in a window.
#pragma once

#include "device/fp8.cuh"
#include "device/mover.cuh"

namespace hybrid_ep::fp8_pieces {

constexpr int kMaxWorkers = 15;
constexpr int kMaxVectors = 8;  // of eight values, that a lane holds of a piece
constexpr int kStages = 6;

struct Stage {
  uint4 values[kMaxVectors * kWarpValues / 16];
  uint32_t scales[kMaxVectors * kWarpValues / kBlockValues];
  int rows[32];  // the item's first entries
  Item item;
  uint32_t unit;
};

__host__ __device__ constexpr int vectors_for(Type type, bool aligned) {
  return !aligned ? 1 : type == kFloat32 ? kMaxVectors / 2 : kMaxVectors;
}

// A warp's piece of a quantised token, in registers.
template <Type kType, bool kPowers, bool kAligned>
struct QuantisedPiece {
  static constexpr int kValueBytes = kType == kFloat32 ? 4 : 2;
  static constexpr int kVectors = vectors_for(kType, kAligned);
  int first;  // value of the token
  int end;
  Quantised<kPowers> parts[kVectors];

  __device__ QuantisedPiece(const Pieces& pieces, uint32_t unit)
      : first(pieces.offset(unit)), end(first + pieces.bytes(unit)) {}

  __device__ int mine(int vector) const { return first + 8 * lane_id() + vector * kWarpValues; }

  __device__ void read(const Stage& stage) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      parts[i].values = reinterpret_cast<const uint2*>(stage.values)[i * 32 + lane_id()];
      const uint32_t scales = stage.scales[2 * i + lane_id() / kBlockLanes];
      memcpy(&parts[i].scales, &scales, sizeof(scales));
    }
  }

  __device__ void quantise_from(const char* token, Recipe recipe) {
    EightValues<kValueBytes, kAligned> inputs[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) inputs[i].load(token, mine(i), end);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      // With no branch between them, all the vectors are unpacked at once, and registers spill. The
      // division for an fp32 scale has one of its own.
      const bool is_past = kPowers && first + i * kWarpValues >= end;
      parts[i] = is_past ? Quantised<kPowers>{} : quantise<kType, kPowers>(inputs[i], recipe);
    }
  }

  // Writes it to each of the item's rows. `row` is this lane's first.
  template <bool kDequantises>
  __device__ void scatter(const ScatterParams& p, Side side, const Item& item, int row) const {
    using Output = EightValues<kDequantises ? kValueBytes : 1, kAligned>;
    // Lane i of each half of the warp writes the scales of that half's i-th block.
    const int block =
        first / kBlockValues + 2 * (lane_id() % kBlockLanes) + lane_id() / kBlockLanes;
    ScaleWord<kPowers> scales = 0;
    Output outputs[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (kDequantises) {
        dequantise<kType, kPowers>(parts[i], outputs[i]);
      } else {
        memcpy(&outputs[i], &parts[i].values, sizeof(Output));
        if (i == lane_id() % kBlockLanes) scales = parts[i].scales;
      }
    }
    for (int entry = 0; entry < item.count;
         row = load_entry(p.mover.tables[side], item, (entry += 32) + lane_id())) {
      for (uint32_t left = __ballot_sync(kAllLanes, row != kNoSource); left; left &= left - 1) {
        const int to = __shfl_sync(kAllLanes, row, __ffs(left) - 1);
#pragma unroll
        for (int i = 0; i < kVectors; ++i) outputs[i].store(p.out[side].row(to), mine(i), end);
        if (!kDequantises && block * kBlockValues < end) {
          reinterpret_cast<ScaleWord<kPowers>*>(p.scales.out[side].row(to))[block] = scales;
        }
      }
    }
  }
};

// A warp's pieces of quantised tokens, fetched ahead to hide a peer's latency.
class PieceStream {
 public:
  __device__ PieceStream(const Fp8ScatterParams& params, const Pieces& pieces, Stage* ring)
      : p_(params), pieces_(pieces), ring_(ring) {}

  __device__ bool brings(const Item& item) const {
    return item.local_rank != kLocal || p_.local_is_fp8;
  }

  // Fetches a piece in place of the oldest. False until the ring is full.
  __device__ bool push(uint32_t unit, const Item& item) {
    // Every lane must have read the stage before it is overwritten.
    __syncwarp();
    if (lane_id() == 0) ring_[stage_].item = item, ring_[stage_].unit = unit;
    if (lane_id() < item.count) {
      const int* const entries = p_.scatter.mover.tables[kReads].entries + item.first;
      copy_async(ring_[stage_].rows + lane_id(), entries + lane_id());
    }
    if (item.count && brings(item)) {
      const char* const token = p_.scatter.from.of(item);
      const int first = pieces_.offset(unit), values = pieces_.bytes(unit);
#pragma unroll 1
      for (int i = lane_id(); i * 16 < values; i += 32) {
        copy_async(ring_[stage_].values + i, reinterpret_cast<const uint4*>(token + first) + i);
      }
      const auto* const scales = reinterpret_cast<const uint32_t*>(token + round_up(p_.hidden, 16));
      if (lane_id() * kBlockValues < values) {
        copy_async(ring_[stage_].scales + lane_id(), scales + first / kBlockValues + lane_id());
      }
    }
    end_copy_group();
    stage_ = (stage_ + 1) % kStages;
    return is_full_ |= stage_ == 0;
  }

  // Waits for the oldest piece.
  __device__ const Stage& front() const {
    wait_copy_groups<kStages - 1>();
    // A lane reads what others have fetched.
    __syncwarp();
    return ring_[stage_];
  }

 private:
  const Fp8ScatterParams& p_;
  const Pieces& pieces_;
  Stage* const ring_;
  int stage_ = 0;
  bool is_full_ = false;
};

// How a kernel is chosen and launched. `other` is a further matrix of the rows' type that it reads.
struct Shape {
  static constexpr int kWarpSharedBytes = kStages * sizeof(Stage);
  bool aligned;
  Pieces pieces;
  int workers;

  Shape(const Fp8ScatterParams& p, const Launcher& launcher, Matrix other = {})
      : aligned(p.hidden % 8 == 0 && common_alignment(0, {p.scatter.from.local, other}) == 16 &&
                common_alignment(0, {p.scatter.out[kReads]}) >= (p.dequantises ? 16 : 8)),
        pieces(p.hidden, vectors_for(p.type, aligned) * kWarpValues, kWarpValues),
        workers(
            std::min(kMaxWorkers, (launcher.shared_bytes - kScheduleBytes) / kWarpSharedBytes)) {}

  int threads() const { return workers * 32 + 32; }
  int shared_bytes() const { return workers * kWarpSharedBytes; }
};

// Picks `Family<type, powers, aligned>::kernel(options...)`.
template <template <Type, bool, bool> class Family, Type kType, typename... Options>
auto kernel_of_type(bool powers, bool aligned, Options... options) {
  if (powers) {
    return aligned ? Family<kType, true, true>::kernel(options...)
                   : Family<kType, true, false>::kernel(options...);
  }
  return aligned ? Family<kType, false, true>::kernel(options...)
                 : Family<kType, false, false>::kernel(options...);
}

template <template <Type, bool, bool> class Family, typename... Form>
auto kernel_for(Type type, Form... form) {
  if (type == kFloat32) return kernel_of_type<Family, kFloat32>(form...);
  if (type == kFloat16) return kernel_of_type<Family, kFloat16>(form...);
  return kernel_of_type<Family, kBfloat16>(form...);
}

template <template <Type, bool, bool> class Family, typename... Options>
void load_family(const Launcher& launcher, Options... options) {
  for (Type type : {kBfloat16, kFloat16, kFloat32}) {
    for (int form = 0; form < 4; ++form) {
      launcher.load(kernel_for<Family>(type, form & 1, form & 2, options...));
    }
  }
}

}  // namespace hybrid_ep::fp8_pieces
