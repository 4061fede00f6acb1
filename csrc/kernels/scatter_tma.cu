// Copies one row to many with TMA: global to shared once, and shared to global for each copy.
#include "device/mover.cuh"
#include "device/ptx.cuh"

namespace hybrid_ep {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kMaxChunkBytes = 16384;
constexpr int kStaticSharedBytes = 1024;

struct Params {
  ScatterParams scatter;
  Chunking chunking;
  int subwarps;  // a warp splits into this many sub-warps, each with a stage of its own
};

__global__ void __launch_bounds__(kMaxWarps * 32, 1) scatter_tma_kernel(const Params params) {
#if HYBRID_EP_HAS_TMA
  extern __shared__ __align__(128) char stages[];
  __shared__ uint64_t barriers[kMaxWarps];
  const ScatterParams& p = params.scatter;
  const Chunking& chunking = params.chunking;
  const int subwarp_size = 32 / params.subwarps;
  const int subwarp = lane_id() / subwarp_size, subwarp_lane = lane_id() % subwarp_size;
  const uint32_t stage =
      shared_address(stages) + (warp_id() * params.subwarps + subwarp) * chunking.chunk_bytes;
  const SharedBarrier loaded{shared_address(&barriers[warp_id()])};

  if (lane_id() == 0) loaded.init(params.subwarps);
  // Orders the mbarrier's set-up before the TMA copies.
  fence_shared_proxy();
  __syncwarp();

  wait_for_previous_kernel();
  let_next_kernel_start();
  // Orders the ordinary writes of earlier kernels before the TMA copies.
  fence_global_proxy();
  const Stopwatch stopwatch(p.check.update);
  const Table table = resolve(p.table);
  const uint32_t units = chunking.units(table), stride = grid_warps() * params.subwarps;
  uint32_t unit = subwarp * grid_warps() + grid_warp_id();
  Item item = load_item(table, chunking.item(unit));
  if (poison_if_failed(p.check)) return;

  // The warp goes on while its first sub-warp has work.
  const auto has_work = [&] { return unit - subwarp * grid_warps() < units; };
  for (uint32_t iteration = 0; iteration == 0 || has_work(); ++iteration, unit += stride) {
    if (has_work()) {
      const int offset = chunking.offset(unit), bytes = chunking.bytes(unit);
      if (subwarp_lane == 0 && item.count) tma_load(stage, p.from.of(item) + offset, bytes, loaded);
      if (subwarp_lane == 0 && !item.count) loaded.arrive();
      // Both lookups overlap the load.
      int row = load_entry(table, item, subwarp_lane);
      const Item next = load_item(table, chunking.item(unit + stride));
      loaded.wait(iteration % 2);
      for (int i = subwarp_lane; i < item.count; row = load_entry(table, item, i += subwarp_size)) {
        if (row != kNoSource) tma_store(p.out.row(row) + offset, stage, bytes);
      }
      item = next;
    }
    // The side jobs run here, so that their dependent loads overlap the first stores.
    if (iteration == 0) scatter_side_jobs<16>(p);
    // Every lane's stores must have read the stage before the next load overwrites it.
    wait_tma_stores_read();
    __syncwarp();
  }
  // The next barrier tells peers that these writes are done: finish them, and order them before it.
  wait_tma_stores_written();
  fence_global_proxy();
#endif
}

}  // namespace

void scatter_rows_tma(const ScatterParams& p, const Launcher& launcher) {
  const Chunking chunking(p.row_bytes, kMaxChunkBytes, 128);
  // Fills the SM's shared memory with loads in flight, whatever the size of a row. Reading this
  // GPU's memory would need fewer, but hiding a peer's latency needs them all.
  const int budget = launcher.shared_bytes - kStaticSharedBytes;
  int subwarps = 1;
  while (subwarps < 32 && kMaxWarps * subwarps * chunking.chunk_bytes < budget * 7 / 8)
    subwarps *= 2;
  const int warps = std::min(kMaxWarps, budget / (subwarps * chunking.chunk_bytes));
  launcher.launch(scatter_tma_kernel, Params{p, chunking, subwarps},
                  chunking.most_units(p.table) + p.padding.count, warps * 32,
                  warps * subwarps * chunking.chunk_bytes, launcher.pdl);
}

bool load_scatter_tma(const Launcher& launcher) {
  return launcher.load(scatter_tma_kernel).ptxVersion >= 90;
}

}  // namespace hybrid_ep
