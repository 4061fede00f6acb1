// Copies one row to many through e4m3. A token is quantised where it is first read: on its way to
// the window or, if it is this rank's own, in the pull. So its rows are the same on every rank.
#include "device/fp8.cuh"
#include "device/mover.cuh"
#include "device/ptx.cuh"

namespace hybrid_ep {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kMaxVectors = 8;  // of eight values, that a lane holds of a chunk
constexpr int kStages = 6;

struct Stage {
  uint4 values[kMaxVectors * kWarpValues / 16];
  uint32_t scales[kMaxVectors * kWarpValues / kBlockValues];
};

// A warp's chunks of quantised tokens, fetched ahead to hide a peer's latency. A chunk is counted
// in values, which are bytes here.
class ChunkStream {
 public:
  __device__ ChunkStream(const Fp8ScatterParams& p, const Table& table, const Chunking& chunking,
                         Stage* ring)
      : p_(p), table_(table), chunking_(chunking), ring_(ring), unit_(grid_warp_id()) {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) refill();
  }

  __device__ bool brings(const Item& item) const {
    return item.local_rank != kLocal || p_.local_is_fp8;
  }

  // Waits for the oldest chunk.
  __device__ const Stage& front() const {
    wait_copy_groups<kStages - 1>();
    // A lane reads what others have fetched.
    __syncwarp();
    return ring_[stage_];
  }

  // Drops the oldest chunk, and fetches the next one in its place.
  __device__ void refill() {
    // Every lane must have read the stage before it is overwritten.
    __syncwarp();
    const Item item = load_item(table_, chunking_.item(unit_));
    if (item.count && brings(item)) {
      const char* const token = p_.scatter.from.of(item);
      const int first = chunking_.offset(unit_), values = chunking_.bytes(unit_);
      for (int i = lane_id(); i * 16 < values; i += 32) {
        copy_async(ring_[stage_].values + i, reinterpret_cast<const uint4*>(token + first) + i);
      }
      const auto* const scales = reinterpret_cast<const uint32_t*>(token + round_up(p_.hidden, 16));
      if (lane_id() * kBlockValues < values) {
        copy_async(ring_[stage_].scales + lane_id(), scales + first / kBlockValues + lane_id());
      }
    }
    end_copy_group();
    unit_ += grid_warps();
    stage_ = (stage_ + 1) % kStages;
  }

 private:
  const Fp8ScatterParams& p_;
  const Table& table_;
  const Chunking& chunking_;
  Stage* const ring_;
  uint32_t unit_;
  int stage_ = 0;
};

template <Type kType, bool kDequantises, bool kAligned>
__global__ void __launch_bounds__(kMaxWarps * 32, 1)
    scatter_fp8_kernel(const Fp8ScatterParams params) {
  constexpr int kValueBytes = kType == kFloat32 ? 4 : 2;
  constexpr int kVectors = kAligned ? kMaxVectors * 2 / kValueBytes : 1;
  using Input = EightValues<kValueBytes, kAligned>;
  using Output = EightValues<kDequantises ? kValueBytes : 1, kAligned>;
  extern __shared__ __align__(16) char shared[];
  const ScatterParams& p = params.scatter;
  const Stopwatch stopwatch(p.check.update);
  if (poison_if_failed(p.check)) return poison(params.scales_span);
  const Table table = resolve(p.table);
  const Chunking chunking(params.hidden, kVectors * kWarpValues, kWarpValues);
  ChunkStream stream(params, table, chunking,
                     reinterpret_cast<Stage*>(shared) + warp_id() * kStages);
  scatter_side_jobs<Output::kAccess>(p);
  if (!kDequantises) zero_rows<4>(p.padding, params.scales, scale_bytes(params.hidden));

  const int half = lane_id() / kBlockLanes;
  for (uint32_t unit = grid_warp_id(); unit < chunking.units(table); unit += grid_warps()) {
    const Item item = load_item(table, chunking.item(unit));
    const int first = chunking.offset(unit), end = first + chunking.bytes(unit);
    const int mine = first + 8 * lane_id();
    int row = load_entry(table, item, lane_id());
    Quantised parts[kVectors];
    const Stage& stage = stream.front();
    if (stream.brings(item)) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        parts[i] = {reinterpret_cast<const uint2*>(stage.values)[i * 32 + lane_id()],
                    __uint_as_float(stage.scales[2 * i + half])};
      }
    } else {
      Input inputs[kVectors];
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        inputs[i].load(p.from.of(item), mine + i * kWarpValues, end);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) parts[i] = quantise<kType>(inputs[i]);
    }

    // Lane i of each half of the warp writes the scale of that half's i-th block.
    const int block = first / kBlockValues + 2 * (lane_id() % kBlockLanes) + half;
    float scale = 0;
    Output outputs[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (kDequantises) {
        dequantise<kType>(parts[i], outputs[i]);
      } else {
        memcpy(&outputs[i], &parts[i].values, sizeof(Output));
        if (i == lane_id() % kBlockLanes) scale = parts[i].scale;
      }
    }
    for (int entry = 0; entry < item.count;
         row = load_entry(table, item, (entry += 32) + lane_id())) {
      for (uint32_t left = __ballot_sync(kAllLanes, row != kNoSource); left; left &= left - 1) {
        const int to = __shfl_sync(kAllLanes, row, __ffs(left) - 1);
#pragma unroll
        for (int i = 0; i < kVectors; ++i)
          outputs[i].store(p.out.row(to), mine + i * kWarpValues, end);
        if (!kDequantises && block * kBlockValues < end) {
          reinterpret_cast<float*>(params.scales.row(to))[block] = scale;
        }
      }
    }
    stream.refill();
  }
}

template <Type kType>
Kernel<Fp8ScatterParams> kernel_for(bool dequantises, bool aligned) {
  if (dequantises) {
    return aligned ? scatter_fp8_kernel<kType, true, true> : scatter_fp8_kernel<kType, true, false>;
  }
  return aligned ? scatter_fp8_kernel<kType, false, true> : scatter_fp8_kernel<kType, false, false>;
}

Kernel<Fp8ScatterParams> kernel_for(Type type, bool dequantises, bool aligned) {
  if (type == kFloat32) return kernel_for<kFloat32>(dequantises, aligned);
  if (type == kFloat16) return kernel_for<kFloat16>(dequantises, aligned);
  return kernel_for<kBfloat16>(dequantises, aligned);
}

}  // namespace

void scatter_rows_fp8_vectorized(const Fp8ScatterParams& params, const Launcher& launcher) {
  const ScatterParams& p = params.scatter;
  const bool aligned = params.hidden % 8 == 0 && common_alignment(0, {p.from.local}) == 16 &&
                       common_alignment(0, {p.out}) >= (params.dequantises ? 16 : 8);
  constexpr int kWarpSharedBytes = kStages * sizeof(Stage);
  const int warps = std::min(kMaxWarps, launcher.shared_bytes / kWarpSharedBytes);
  const int64_t chunks = ceil_div(params.hidden, kMaxVectors * kWarpValues);
  launcher.launch(kernel_for(params.type, params.dequantises, aligned), params,
                  p.table.count * chunks + p.padding.count, warps * 32, warps * kWarpSharedBytes);
}

void load_scatter_fp8_vectorized(const Launcher& launcher) {
  for (Type type : {kBfloat16, kFloat16, kFloat32}) {
    for (int form = 0; form < 4; ++form) launcher.load(kernel_for(type, form & 1, form & 2));
  }
}

}  // namespace hybrid_ep
