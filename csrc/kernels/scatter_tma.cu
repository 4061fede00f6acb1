// Copies one row to many with TMA: global to shared once, and shared to global for each copy.
#include "device/mover.cuh"

namespace hybrid_ep {
namespace {

constexpr int kMaxWorkers = 15;
constexpr int kMaxPieceBytes = 16384;

struct Params {
  ScatterParams scatter;
  Pieces pieces;
  Division division;  // a warp splits into a sub-warp for each unit of a job, with its own stage
};

__global__ void __launch_bounds__(kMaxWorkers * 32 + 32, 1)
    scatter_tma_kernel(const __grid_constant__ Params params) {
#if HYBRID_EP_HAS_TMA
  extern __shared__ __align__(128) char stages[];
  __shared__ uint64_t barriers[kMaxWorkers + 1];
  __shared__ Schedule schedule;
  const ScatterParams& p = params.scatter;
  const Mover& m = p.mover;
  const Pieces& pieces = params.pieces;
  const int subwarps = params.division.batch, subwarp_size = 32 / subwarps;
  const int subwarp = lane_id() / subwarp_size, subwarp_lane = lane_id() % subwarp_size;
  const uint32_t stage =
      shared_address(stages) + (warp_id() * subwarps + subwarp) * pieces.piece_bytes;
  const SharedBarrier loaded{shared_address(&barriers[warp_id()])};

  if (lane_id() == 0) loaded.init(subwarps);
  // Orders the mbarrier's set-up before the TMA copies.
  fence_shared_proxy();
  wait_for_previous_kernel();
  // Orders the ordinary writes of earlier kernels before the TMA copies.
  fence_global_proxy();
  Worker worker(m, schedule, params.division, warp_id());
  if (!begin_mover(m, schedule, params.division)) return;

  const auto item_of = [&](const Job& job) {
    return schedule.item(m, job.side, pieces.item(job.unit + subwarp));
  };
  Job job = worker.draw();
  Item item = item_of(job);
  for (uint32_t parity = 0; worker.begin(job, flush_tma_stores); parity ^= 1) {
    const Table& table = m.tables[job.side];
    const int offset = pieces.offset(job.unit + subwarp), bytes = pieces.bytes(job.unit + subwarp);
    if (subwarp_lane == 0 && item.count) tma_load(stage, p.from.of(item) + offset, bytes, loaded);
    if (subwarp_lane == 0 && !item.count) loaded.arrive();
    // The lookups and the scales overlap the load.
    int row = load_entry(table, item, subwarp_lane);
    const Job next = worker.draw();
    const Item next_item = item_of(next);
    if (offset == 0) scatter_scales(p, job.side, item, subwarp_lane, subwarp_size);
    loaded.wait(parity);
    for (int i = subwarp_lane; i < item.count; row = load_entry(table, item, i += subwarp_size)) {
      if (row != kNoSource) tma_store(p.out[job.side].row(row) + offset, stage, bytes);
    }
    job = next, item = next_item;
    // Every lane's stores must have read the stage before the next load overwrites it.
    wait_tma_stores_read();
    __syncwarp();
  }
  zero_padding<16>(p, schedule);
  flush_tma_stores();
  schedule.finish();
#endif
}

}  // namespace

void scatter_rows_tma(const ScatterParams& p, const Launcher& launcher) {
  const Pieces pieces(p.row_bytes, kMaxPieceBytes, 128);
  // Fills the SM's shared memory with loads in flight, whatever the size of a row. Reading this
  // GPU's memory would need fewer, but hiding a peer's latency needs them all.
  const int budget = launcher.shared_bytes - kScheduleBytes;
  int subwarps = 1;
  while (subwarps < 32 && kMaxWorkers * subwarps * pieces.piece_bytes < budget * 7 / 8)
    subwarps *= 2;
  const int workers = std::min(kMaxWorkers, budget / (subwarps * pieces.piece_bytes));
  launcher.launch_early(scatter_tma_kernel, Params{p, pieces, {pieces.count, subwarps, workers}},
                        p.mover.most_items() * pieces.count + p.padding.count, workers * 32 + 32,
                        workers * subwarps * pieces.piece_bytes);
}

bool load_scatter_tma(const Launcher& launcher) {
  return launcher.load(scatter_tma_kernel).ptxVersion >= 90;
}

}  // namespace hybrid_ep
