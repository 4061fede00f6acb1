// Many rows into one, through registers: for sm_80, and for rows that bulk copies cannot take.
#include "device/mover.cuh"

namespace hybrid_ep {
namespace {

constexpr int kThreads = 768;
constexpr int kWords = 4;

template <Type kType, int kBytes>
__global__ void __launch_bounds__(kThreads, 1) sum_plain_kernel(const SumParams p) {
  using Part = Chunk<kBytes, kWords>;
  const Stopwatch stopwatch(p.guard.meter);
  if (poison_if_failed(p.guard)) return;
  clear_probs(p.probs);
  __syncthreads();
  sum_probs(p.probs, Crew::whole_block());

  const Table table = resolve(p.table);
  const Chunking chunking(p.row_bytes, Part::kMaxBytes, 32 * kBytes);
  for (uint32_t unit = grid_warp_id(); unit < chunking.units(table); unit += grid_warps()) {
    const Item item = load_item(table, chunking.item(unit));
    const int offset = chunking.offset(unit), bytes = chunking.bytes(unit);
    Vector<kType, kBytes> sums[kWords] = {};
    Part part;
    for (int first = 0; first < item.count; first += 32) {
      const int my_term = load_entry(table, item, first + lane_id());
      const float my_weight = load_weight(p.weights, my_term);
      for (uint32_t left = __ballot_sync(kAllLanes, my_term != kNoTerm); left; left &= left - 1) {
        const int lane = __ffs(left) - 1;
        part.load(term_address(p, __shfl_sync(kAllLanes, my_term, lane)) + offset, bytes);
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
  static Kernel<SumParams> kernel() { return sum_plain_kernel<kType, kBytes>; }
};

}  // namespace

void sum_rows_plain(const SumParams& p, int alignment, const Launcher& launcher) {
  launcher.launch(select_kernel<Family>(p.type, alignment), p, p.table.count, kThreads);
}

void load_sum_plain(const Launcher& launcher) { load_kernels<Family>(launcher); }

}  // namespace hybrid_ep
