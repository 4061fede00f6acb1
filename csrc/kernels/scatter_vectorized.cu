// Copies one row to many with vectorised loads and stores: for sm_80, and for rows TMA cannot take.
#include "device/mover.cuh"

namespace hybrid_ep {
namespace {

constexpr int kThreads = 768;
constexpr int kWords = 12;

template <int kBytes>
__global__ void __launch_bounds__(kThreads, 1) scatter_vectorized_kernel(const ScatterParams p) {
  const Stopwatch stopwatch(p.check.update);
  if (poison_if_failed(p.check)) return;
  scatter_side_jobs<kBytes>(p);
  const Table table = resolve(p.table);
  const Chunking chunking(p.row_bytes, Chunk<kBytes, kWords>::kMaxBytes, 32 * kBytes);
  for (uint32_t unit = grid_warp_id(); unit < chunking.units(table); unit += grid_warps()) {
    const Item item = load_item(table, chunking.item(unit));
    const int offset = chunking.offset(unit), bytes = chunking.bytes(unit);
    Chunk<kBytes, kWords> chunk;
    chunk.load(p.from.of(item) + offset, bytes);
    for (int first = 0; first < item.count; first += 32) {
      const int row = load_entry(table, item, first + lane_id());
      for (uint32_t left = __ballot_sync(kAllLanes, row != kNoSource); left; left &= left - 1) {
        chunk.store(p.out.row(__shfl_sync(kAllLanes, row, __ffs(left) - 1)) + offset, bytes);
      }
    }
  }
}

Kernel<ScatterParams> kernel_for(int alignment) {
  if (alignment == 16) return scatter_vectorized_kernel<16>;
  if (alignment == 8) return scatter_vectorized_kernel<8>;
  if (alignment == 4) return scatter_vectorized_kernel<4>;
  return alignment == 2 ? scatter_vectorized_kernel<2> : scatter_vectorized_kernel<1>;
}

}  // namespace

void scatter_rows_vectorized(const ScatterParams& p, int alignment, const Launcher& launcher) {
  launcher.launch(kernel_for(alignment), p, int64_t{p.table.count} + p.padding.count, kThreads);
}

void load_scatter_vectorized(const Launcher& launcher) {
  for (int alignment : {1, 2, 4, 8, 16}) launcher.load(kernel_for(alignment));
}

}  // namespace hybrid_ep
