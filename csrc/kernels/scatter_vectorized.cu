// Copies one row to many with vectorised loads and stores: for sm_80, and for rows TMA cannot take.
#include "device/mover.cuh"

namespace hybrid_ep {
namespace {

constexpr int kWorkers = 19;
constexpr int kWords = 12;

struct Params {
  ScatterParams scatter;
  Pieces pieces;
  Division division;
};

template <int kBytes>
__global__ void __launch_bounds__(kWorkers * 32 + 32, 1)
    scatter_vectorized_kernel(const __grid_constant__ Params params) {
  __shared__ Schedule schedule;
  const auto& [p, pieces, division] = params;
  const Mover& m = p.mover;
  wait_for_previous_kernel();
  Worker worker(m, schedule, division, warp_id());
  if (!begin_mover(m, schedule, division)) return;

  for (Job job = worker.draw(); worker.begin(job); job = worker.draw()) {
    const Item item = schedule.item(m, job.side, pieces.item(job.unit));
    const int offset = pieces.offset(job.unit), bytes = pieces.bytes(job.unit);
    if (offset == 0) scatter_scales(p, job.side, item, lane_id(), 32);
    Piece<kBytes, kWords> piece;
    piece.load(p.from.of(item) + offset, bytes);
    for (int first = 0; first < item.count; first += 32) {
      const int row = load_entry(m.tables[job.side], item, first + lane_id());
      for (uint32_t left = __ballot_sync(kAllLanes, row != kNoSource); left; left &= left - 1) {
        piece.store(p.out[job.side].row(__shfl_sync(kAllLanes, row, __ffs(left) - 1)) + offset,
                    bytes);
      }
    }
  }
  zero_padding<kBytes>(p, schedule);
  schedule.finish();
}

Kernel<Params> kernel_for(int alignment) {
  if (alignment == 16) return scatter_vectorized_kernel<16>;
  if (alignment == 8) return scatter_vectorized_kernel<8>;
  if (alignment == 4) return scatter_vectorized_kernel<4>;
  return alignment == 2 ? scatter_vectorized_kernel<2> : scatter_vectorized_kernel<1>;
}

}  // namespace

void scatter_rows_vectorized(const ScatterParams& p, int alignment, const Launcher& launcher) {
  const Pieces pieces(p.row_bytes, 32 * kWords * alignment, 32 * alignment);
  launcher.launch_early(kernel_for(alignment), Params{p, pieces, {pieces.count, 1, kWorkers}},
                        p.mover.most_items() + p.padding.count, kWorkers * 32 + 32);
}

void load_scatter_vectorized(const Launcher& launcher) {
  for (int alignment : {1, 2, 4, 8, 16}) launcher.load(kernel_for(alignment));
}

}  // namespace hybrid_ep
