// Sums many rows to one with vectorised loads and stores: for sm_80, and for rows TMA cannot take.
#include "device/mover.cuh"

namespace hybrid_ep {
namespace {

constexpr int kThreads = 768;
constexpr int kWords = 4;

template <Type kType, int kBytes>
__global__ void __launch_bounds__(kThreads, 1) sum_vectorized_kernel(const SumParams p) {
  using Part = Chunk<kBytes, kWords>;
  const Stopwatch stopwatch(p.check.update);
  if (poison_if_failed(p.check)) return;
  clear_probs(p.probs);
  __syncthreads();
  sum_probs(p.probs, ThreadGroup::whole_block());

  const Table table = resolve(p.table);
  const Chunking chunking(p.row_bytes, Part::kMaxBytes, 32 * kBytes);
  for (uint32_t unit = grid_warp_id(); unit < chunking.units(table); unit += grid_warps()) {
    const Item item = load_item(table, chunking.item(unit));
    const int offset = chunking.offset(unit), bytes = chunking.bytes(unit);
    Vector<kType, kBytes> sums[kWords] = {};
    Part part;
    for (int first = 0; first < item.count; first += 32) {
      const int my_source = load_entry(table, item, first + lane_id());
      const float my_weight = load_weight(p.weights, my_source);
      for (uint32_t left = __ballot_sync(kAllLanes, my_source != kNoSource); left;
           left &= left - 1) {
        const int lane = __ffs(left) - 1;
        part.load(source_address(p, __shfl_sync(kAllLanes, my_source, lane)) + offset, bytes);
        const float weight = __shfl_sync(kAllLanes, my_weight, lane);
#pragma unroll
        for (int word = 0; word < kWords; ++word) sums[word].add(part.words[word], weight);
      }
    }
#pragma unroll
    for (int word = 0; word < kWords; ++word) part.words[word] = sums[word].pack();
    part.store(p.to.of(item) + offset, bytes);
  }
}

template <Type kType, int kBytes>
struct Family {
  static Kernel<SumParams> kernel() { return sum_vectorized_kernel<kType, kBytes>; }
};

}  // namespace

void sum_rows_vectorized(const SumParams& p, int alignment, const Launcher& launcher) {
  launcher.launch(select_kernel<Family>(p.type, alignment), p, p.table.count, kThreads);
}

void load_sum_vectorized(const Launcher& launcher) { load_kernels<Family>(launcher); }

}  // namespace hybrid_ep
