// The FP8 scatter with TMA, for large hidden sizes when the output stays quantised. A warp brings a
// whole token into shared memory, laid out as in a window, and TMA writes its rows, because memory
// takes whole rows faster than pieces. scatter_fp8_vectorized.cu covers the other cases.
#include "device/fp8.cuh"
#include "device/mover.cuh"
#include "device/ptx.cuh"

namespace hybrid_ep {
namespace {

constexpr int kMaxWarps = 32;
constexpr int kLocalWarps = 16;
constexpr int kMinWarps = 8;
constexpr int kFewSms = 48;
constexpr int kStaticSharedBytes = 1024;

__host__ __device__ int token_bytes(int hidden) {
  return hidden + round_up(scale_bytes(hidden), 16);
}
__host__ __device__ int stage_bytes(int hidden) { return round_up(token_bytes(hidden), 128); }

#if HYBRID_EP_HAS_TMA

// A whole warp quantises one token into its stage.
template <Type kType>
__device__ void quantise_into(char* stage, const char* token, int hidden) {
  constexpr int kVectors =
      kType == kFloat32 ? 2 : 4;  // of eight values, that a lane loads at a time
#pragma unroll 1
  for (int first = 0; first < hidden; first += kVectors * kWarpValues) {
    const int mine = first + 8 * lane_id();
    EightValues<kType == kFloat32 ? 4 : 2, true> inputs[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) inputs[i].load(token, mine + i * kWarpValues, hidden);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const Quantised part = quantise<kType>(inputs[i]);
      const uint32_t at = mine + i * kWarpValues;
      if (at >= hidden) continue;
      *reinterpret_cast<uint2*>(stage + at) = part.values;
      if (at % kBlockValues == 0) {
        reinterpret_cast<float*>(stage + hidden)[at / kBlockValues] = part.scale;
      }
    }
  }
}

// A whole warp writes the token's scales to each lane's row.
__device__ void write_scales(const Fp8ScatterParams& p, const char* stage, int row) {
  const auto* const scales = reinterpret_cast<const float*>(stage + p.hidden);
  for (uint32_t left = __ballot_sync(kAllLanes, row != kNoSource); left; left &= left - 1) {
    char* const to = p.scales.row(__shfl_sync(kAllLanes, row, __ffs(left) - 1));
#pragma unroll 1
    for (int i = lane_id(); i * kBlockValues < p.hidden; i += 32) {
      reinterpret_cast<float*>(to)[i] = scales[i];
    }
  }
}

#endif

struct Params {
  Fp8ScatterParams fp8;
  bool tma_scales;
};

template <Type kType>
__global__ void __launch_bounds__(kMaxWarps * 32, 1) scatter_fp8_tma_kernel(const Params params) {
#if HYBRID_EP_HAS_TMA
  extern __shared__ __align__(128) char stages[];
  __shared__ uint64_t barriers[kMaxWarps];
  const Fp8ScatterParams& fp8 = params.fp8;
  const ScatterParams& p = fp8.scatter;
  const int hidden = fp8.hidden;
  char* const stage = stages + warp_id() * stage_bytes(hidden);
  const uint32_t address = shared_address(stage);
  const SharedBarrier loaded{shared_address(&barriers[warp_id()])};
  if (lane_id() == 0) loaded.init(1);
  // Orders the ordinary writes of earlier kernels before the TMA copies.
  fence_global_proxy();
  const Stopwatch stopwatch(p.check.update);
  if (poison_if_failed(p.check)) return poison(fp8.scales_span);
  const Table table = resolve(p.table);

  uint32_t index = grid_warp_id(), loads = 0;
  Item item = load_item(table, index);
  for (bool first = true; first || index < table.count; first = false) {
    const Item next = load_item(table, index += grid_warps());
    int row = load_entry(table, item, lane_id());
    // Every lane's stores must have read the stage before it is overwritten.
    wait_tma_stores_read();
    // Orders the mbarrier's set-up, and ordinary accesses to the stage, before a TMA load.
    fence_shared_proxy();
    __syncwarp();
    if (item.count && (item.local_rank != kLocal || fp8.local_is_fp8)) {
      if (lane_id() == 0) tma_load(address, p.from.of(item), token_bytes(hidden), loaded);
      loaded.wait(loads++ % 2);
    } else if (item.count) {
      quantise_into<kType>(stage, p.from.of(item), hidden);
      // Orders those writes before the TMA stores that read them.
      fence_shared_proxy();
      __syncwarp();
    }
    for (int i = 0; i < item.count; row = load_entry(table, item, (i += 32) + lane_id())) {
      if (row != kNoSource) tma_store(p.out.row(row), address, hidden);
      if (!params.tma_scales) {
        write_scales(fp8, stage, row);
      } else if (row != kNoSource) {
        tma_store(fp8.scales.row(row), address + hidden, scale_bytes(hidden));
      }
    }
    item = next;
    if (!first) continue;
    // The side jobs run here, so that their dependent loads overlap the first stores.
    scatter_side_jobs<16>(p);
    zero_rows<4>(p.padding, fp8.scales, scale_bytes(hidden));
  }
  // The next barrier tells peers that these writes are done: finish them, and order them before it.
  wait_tma_stores_written();
  fence_global_proxy();
#endif
}

Kernel<Params> kernel_for(Type type) {
  if (type == kFloat32) return scatter_fp8_tma_kernel<kFloat32>;
  return type == kFloat16 ? scatter_fp8_tma_kernel<kFloat16> : scatter_fp8_tma_kernel<kBfloat16>;
}

int fitting_stages(int hidden, const Launcher& launcher) {
  return (launcher.shared_bytes - kStaticSharedBytes) / stage_bytes(hidden);
}

}  // namespace

bool suits_fp8_tma(const Fp8ScatterParams& params, const Launcher& launcher) {
  const ScatterParams& p = params.scatter;
  if (!launcher.tma || params.dequantises || !params.hidden) return false;
  // Smaller tokens would keep too few bytes in flight, and a short table is better cut into chunks.
  const int stages = fitting_stages(params.hidden, launcher);
  return kMinWarps <= stages && stages <= kMaxWarps * 3 / 2 &&
         p.table.count >= kMinWarps * launcher.sms &&
         common_alignment(params.hidden, {p.from.local, p.from.windows, p.out}) == 16;
}

void scatter_rows_fp8_tma(const Fp8ScatterParams& params, const Launcher& launcher) {
  // Only hiding a peer's latency needs every stage that fits.
  const int wanted = params.scatter.from.windows.data ? kMaxWarps : kLocalWarps;
  const int warps = std::min(wanted, fitting_stages(params.hidden, launcher));
  // Storing scales with TMA spares the memory but costs SM time, so it pays only with many SMs.
  const bool tma_scales =
      launcher.sms > kFewSms && common_alignment(scale_bytes(params.hidden), {params.scales}) == 16;
  launcher.launch(kernel_for(params.type), Params{params, tma_scales}, params.scatter.table.count,
                  warps * 32, warps * stage_bytes(params.hidden));
}

void load_scatter_fp8_tma(const Launcher& launcher) {
  for (Type type : {kBfloat16, kFloat16, kFloat32}) launcher.load(kernel_for(type));
}

}  // namespace hybrid_ep
