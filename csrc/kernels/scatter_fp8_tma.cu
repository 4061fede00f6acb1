// The FP8 scatter with TMA, for large hidden sizes when the output stays quantised. A warp brings a
// whole token into shared memory, laid out as in a window, and TMA writes its rows, because memory
// takes whole rows faster than pieces. scatter_fp8_vectorized.cu covers the other cases.
#include "device/fp8.cuh"
#include "device/mover.cuh"

namespace hybrid_ep {
namespace {

constexpr int kMaxWorkers = 27;
constexpr int kLocalWorkers = 16;
constexpr int kMinWorkers = 8;
constexpr int kMaxStages = 48;
constexpr int kFewSms = 48;

__host__ __device__ int token_bytes(int hidden) {
  return hidden + round_up(scale_bytes(hidden), 16);
}
__host__ __device__ int stage_bytes(int hidden) { return round_up(token_bytes(hidden), 128); }

#if HYBRID_EP_HAS_TMA

// A whole warp quantises one token into its stage.
template <Type kType, bool kPowers>
__device__ void quantise_into(char* stage, const char* token, int hidden, Recipe recipe) {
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
      const Quantised<kPowers> part = quantise<kType, kPowers>(inputs[i], recipe);
      const uint32_t at = mine + i * kWarpValues;
      if (at >= hidden) continue;
      *reinterpret_cast<uint2*>(stage + at) = part.values;
      if (at % kBlockValues == 0) {
        reinterpret_cast<ScaleWord<kPowers>*>(stage + hidden)[at / kBlockValues] = part.scales;
      }
    }
  }
}

// A whole warp writes the token's scales to each lane's row.
template <bool kPowers>
__device__ void write_scales(const Fp8ScatterParams& p, const Matrix& out, const char* stage,
                             int row) {
  const auto* const scales = reinterpret_cast<const ScaleWord<kPowers>*>(stage + p.hidden);
  for (uint32_t left = __ballot_sync(kAllLanes, row != kNoSource); left; left &= left - 1) {
    char* const to = out.row(__shfl_sync(kAllLanes, row, __ffs(left) - 1));
#pragma unroll 1
    for (int i = lane_id(); i * kBlockValues < p.hidden; i += 32) {
      reinterpret_cast<ScaleWord<kPowers>*>(to)[i] = scales[i];
    }
  }
}

#endif

struct Params {
  Fp8ScatterParams fp8;
  Division division;
  bool tma_scales;
};

template <Type kType, bool kPowers>
__global__ void __launch_bounds__(kMaxWorkers * 32 + 32, 1)
    scatter_fp8_tma_kernel(const __grid_constant__ Params params) {
#if HYBRID_EP_HAS_TMA
  extern __shared__ __align__(128) char stages[];
  __shared__ uint64_t barriers[kMaxWorkers + 1];
  __shared__ Schedule schedule;
  const Fp8ScatterParams& fp8 = params.fp8;
  const ScatterParams& p = fp8.scatter;
  const int hidden = fp8.hidden;
  char* const stage = stages + warp_id() * stage_bytes(hidden);
  const uint32_t address = shared_address(stage);
  const SharedBarrier loaded{shared_address(&barriers[warp_id()])};
  if (lane_id() == 0) loaded.init(1);
  wait_for_previous_kernel();
  // Orders the ordinary writes of earlier kernels before the TMA copies.
  fence_global_proxy();
  Worker worker(p.mover, schedule, params.division, warp_id());
  if (!begin_mover(p.mover, schedule, params.division)) return;

  uint32_t loads = 0;
  for (Job job = worker.draw(); worker.begin(job, flush_tma_stores); job = worker.draw()) {
    const Table& table = p.mover.tables[job.side];
    const Item item = schedule.item(p.mover, job.side, job.unit);
    int row = load_entry(table, item, lane_id());
    // Every lane's stores must have read the stage before it is overwritten.
    wait_tma_stores_read();
    // Orders the mbarrier's set-up, and ordinary accesses to the stage, before a TMA load.
    fence_shared_proxy();
    __syncwarp();
    if (item.local_rank != kLocal || fp8.local_is_fp8) {
      if (lane_id() == 0) tma_load(address, p.from.of(item), token_bytes(hidden), loaded);
      loaded.wait(loads++ % 2);
    } else {
      quantise_into<kType, kPowers>(stage, p.from.of(item), hidden, fp8.recipe);
      // Orders those writes before the TMA stores that read them.
      fence_shared_proxy();
      __syncwarp();
    }
    for (int i = 0; i < item.count; row = load_entry(table, item, (i += 32) + lane_id())) {
      if (row != kNoSource) tma_store(p.out[job.side].row(row), address, hidden);
      if (!params.tma_scales) {
        write_scales<kPowers>(fp8, p.scales.out[job.side], stage, row);
      } else if (row != kNoSource) {
        tma_store(p.scales.out[job.side].row(row), address + hidden, scale_bytes(hidden));
      }
    }
  }
  zero_padding<16>(p, schedule);
  flush_tma_stores();
  schedule.finish();
#endif
}

template <bool kPowers>
Kernel<Params> kernel_for(Type type) {
  if (type == kFloat32) return scatter_fp8_tma_kernel<kFloat32, kPowers>;
  if (type == kFloat16) return scatter_fp8_tma_kernel<kFloat16, kPowers>;
  return scatter_fp8_tma_kernel<kBfloat16, kPowers>;
}

Kernel<Params> kernel_for(Type type, bool powers) {
  return powers ? kernel_for<true>(type) : kernel_for<false>(type);
}

int fitting_stages(int hidden, const Launcher& launcher) {
  return (launcher.shared_bytes - kScheduleBytes) / stage_bytes(hidden);
}

}  // namespace

bool suits_fp8_tma(const Fp8ScatterParams& params, const Launcher& launcher) {
  const ScatterParams& p = params.scatter;
  if (!launcher.tma || params.dequantises || !params.hidden) return false;
  // Smaller tokens would keep too few bytes in flight, and a short table is better cut into pieces.
  const int stages = fitting_stages(params.hidden, launcher);
  return kMinWorkers <= stages && stages <= kMaxStages &&
         p.mover.most_items() >= kMinWorkers * launcher.sms && common_alignment(p) == 16;
}

void scatter_rows_fp8_tma(const Fp8ScatterParams& params, const Launcher& launcher) {
  const ScatterParams& p = params.scatter;
  // Only hiding a peer's latency needs every stage that fits.
  const int wanted = p.from.windows.data ? kMaxWorkers : kLocalWorkers;
  const int workers = std::min(wanted, fitting_stages(params.hidden, launcher));
  // Storing scales with TMA spares the memory but costs SM time, so it pays only with many SMs.
  const bool tma_scales = launcher.sms > kFewSms && p.scales.alignment == 16;
  launcher.launch_early(kernel_for(params.type, scales_are_powers(params.recipe)),
                        Params{params, {1, 1, workers}, tma_scales}, p.mover.most_items(),
                        workers * 32 + 32, workers * stage_bytes(params.hidden));
}

void load_scatter_fp8_tma(const Launcher& launcher) {
  for (Type type : {kBfloat16, kFloat16, kFloat32}) {
    for (bool powers : {false, true}) launcher.load(kernel_for(type, powers));
  }
}

}  // namespace hybrid_ep
