// Sums many rows to one with vectorised loads and stores: for sm_80, and for rows TMA cannot take.
#include "device/mover.cuh"

namespace hybrid_ep {
namespace {

constexpr int kWorkers = 23;
constexpr int kWords = 4;

struct Params {
  SumParams sum;
  Pieces pieces;
  Division division;
};

template <Type kType, int kBytes>
__global__ void __launch_bounds__(kWorkers * 32 + 32, 1)
    sum_vectorized_kernel(const __grid_constant__ Params params) {
  __shared__ Schedule schedule;
  const auto& [p, pieces, division] = params;
  const Mover& m = p.mover;
  wait_for_previous_kernel();
  Worker worker(m, schedule, division, warp_id());
  if (!begin_mover(m, schedule, division)) return;

  for (Job job = worker.draw(); worker.begin(job); job = worker.draw()) {
    const Item item = schedule.item(m, job.side, pieces.item(job.unit));
    const int offset = pieces.offset(job.unit), bytes = pieces.bytes(job.unit);
    Vector<kType, kBytes> sums[kWords] = {};
    Piece<kBytes, kWords> piece;
    for (int first = 0; first < item.count; first += 32) {
      const int my_source = load_entry(m.tables[job.side], item, first + lane_id());
      const float my_weight = load_weight(p.weights, my_source);
      for (uint32_t left = __ballot_sync(kAllLanes, my_source != kNoSource); left;
           left &= left - 1) {
        const int lane = __ffs(left) - 1;
        piece.load(source_address(p, __shfl_sync(kAllLanes, my_source, lane)) + offset, bytes);
        const float weight = __shfl_sync(kAllLanes, my_weight, lane);
#pragma unroll
        for (int word = 0; word < kWords; ++word) sums[word].add(piece.words[word], weight);
      }
    }
#pragma unroll
    for (int word = 0; word < kWords; ++word) piece.words[word] = sums[word].pack();
    piece.store(p.to.of(item) + offset, bytes);
  }
  schedule.finish();
}

template <Type kType, int kBytes>
struct Family {
  static Kernel<Params> kernel() { return sum_vectorized_kernel<kType, kBytes>; }
};

}  // namespace

void sum_rows_vectorized(const SumParams& p, int alignment, const Launcher& launcher) {
  const int bytes = access_bytes(p.type, alignment);
  const Pieces pieces(p.row_bytes, 32 * kWords * bytes, 32 * bytes);
  launcher.launch_early(select_kernel<Family>(p.type, alignment),
                        Params{p, pieces, {pieces.count, 1, kWorkers}}, p.mover.most_items(),
                        kWorkers * 32 + 32);
}

void load_sum_vectorized(const Launcher& launcher) { load_kernels<Family>(launcher); }

}  // namespace hybrid_ep
