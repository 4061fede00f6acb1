// The planning kernels. A large batch has a kernel for each step. A small batch fuses the steps,
// because its time is all launch overhead and memory latency.
//
// In one node they are the barrier too. A rank writes nothing that a peer may touch until all have
// arrived. It then signals its counts, which are all that the host waits for, and later its
// records.
#include "device/barrier.cuh"
#include "device/plan_balance.cuh"
#include "device/plan_tables.cuh"

namespace hybrid_ep {
namespace {

// The limits of the fused kernel, which runs as one block.
constexpr int kSmallRoutes = 2 * kPlanThreads;
constexpr int kSmallExperts = 1024;
constexpr int kSmallRows = 16 * kPlanThreads;

// What a plan signals, in place of a mover's chunks.
enum Published : int { kCounts, kRecords, kRoutedCounts };

// The block's last warp takes a step of the barrier. False, in every thread, after a failure: then
// the planning region may hold rows that a late peer is still reading.
template <typename Step>
__device__ bool block_passes(const PlanContext& c, Step step) {
  return __syncthreads_and(!is_last_warp() || (c.meets ? step() : !has_failed(c)));
}

// Signals what the block, or an earlier kernel, has written, and waits for the same of every peer.
__device__ bool exchange(const PlanContext& c, uint64_t epoch, Published first, Published last) {
  __syncthreads();
  return block_passes(c, [&] {
    signal_chunks(c, epoch, first, last);
    return await_chunk(c, epoch, last);
  });
}

// Between nodes, a peer that has failed goes on receiving rows, on top of what it has published.
__device__ bool peers_are_intact(const PlanContext& c) {
  bool is_intact = true;
  if (is_last_warp()) {
    // Orders the reads so far before those of the flags.
    fence_system();
    is_intact = !__any_sync(kAllLanes, has_failed(c)) && !refuse_invalidated(c);
  }
  return __syncthreads_and(is_intact);
}

__device__ Handover handover_in_window(const PlanContext& c) {
  return {c.at<Sizes>(c.local_rank, c.region.sizes),
          c.at<PeerRoutes>(c.local_rank, c.region.peer_routes),
          c.at<int>(c.local_rank, c.region.first_rows), c.at<Gap>(c.local_rank, c.region.gaps)};
}

template <typename Count>
__device__ void count_own_slices(const PlanContext& c, Count count) {
  extern __shared__ int counts[];
  wait_for_previous_kernel();
  if (!c.rounds) let_next_kernel_start();
  if (has_failed(c)) return;
  count(counts);
  const int size = Columns(c).size;
  int* const mine = c.at<int>(c.local_rank, c.region.block_counts) + blockIdx.x * size;
  for (int i = threadIdx.x; i < size; i += blockDim.x) mine[i] = counts[i];
}

__global__ void __launch_bounds__(kPlanThreads, 1)
    count_routes_kernel(const __grid_constant__ PublishParams p) {
  auto* const targets = reinterpret_cast<Target*>(p.sources);
  count_own_slices(p.context, [&](int* counts) { count_routes(p, counts, targets); });
}

struct RecountParams {
  PublishParams publish;
  Replicas replicas;
  const int* checked;
};

__global__ void __launch_bounds__(kPlanThreads, 1)
    recount_routes_kernel(const __grid_constant__ RecountParams p) {
  count_own_slices(p.publish.context,
                   [&](int* counts) { recount_routes(p.publish, p.replicas, counts, p.checked); });
}

struct ChooseParams {
  BalanceParams balance;
  int blocks;  // the grid size of `count_routes_kernel`
};

// Between nodes the ranks have met already, so there the meeting itself publishes the counts.
__global__ void __launch_bounds__(kPlanThreads, 1)
    balance_kernel(const __grid_constant__ ChooseParams params) {
  extern __shared__ int words[];
  __shared__ int first_record[kMaxNodeSize + 1], count;
  const BalanceParams& p = params.balance;
  const int blocks = params.blocks;
  const PlanContext& c = p.publish.context;
  const BalanceScratch scratch(c, words);
  wait_for_previous_kernel();
  const uint64_t epoch = c.meets && !c.rounds && is_last_warp() ? arrive(c) : 0;
  list_own_experts(p);
  start_counters(c, blocks, blocks, scratch.all, first_record);
  const auto may_write = [&] {
    return c.rounds ? !has_failed(c) : epoch && await_arrivals(c, epoch);
  };
  if (!block_passes(c, may_write)) return;
  int* const published = c.at<int>(c.local_rank, c.region.routed_counts);
  for (int i = threadIdx.x; i < Columns(c).size; i += blockDim.x) published[i] = scratch.all[i];
  if (c.rounds) {
    __syncthreads();
    if (!block_passes(c, [&] { return meet_node(c), !has_failed(c); })) return;
  } else if (!exchange(c, epoch, kRoutedCounts, kRoutedCounts)) {
    return;
  }
  let_next_kernel_start();

  gather_counts(c, scratch);
  if (c.rounds && !peers_are_intact(c)) return;
  if (warp_id() == 0) {
    const int chosen = choose_replicas(p, scratch);
    if (lane_id() == 0) count = chosen;
  }
  __syncthreads();
  list_replicas(p, scratch, count, blocks);
}

struct CountRowsParams {
  PublishParams publish;
  CountParams count;
  int blocks;    // the grid size of `count_routes_kernel`
  bool has_met;  // in `balance_kernel`
};

// It comes before the sort, so that the sort overlaps the host's work between the counts and the
// dispatch. After a failure it writes no host-visible counts: the host polls `Status` too.
__global__ void __launch_bounds__(kPlanThreads, 1)
    count_rows_kernel(const __grid_constant__ CountRowsParams p) {
  extern __shared__ int counts[];
  __shared__ int first_record[kMaxNodeSize + 1];
  const PlanContext& c = p.count.context;
  wait_for_previous_kernel();
  uint64_t epoch = 0;
  if (c.meets && is_last_warp()) epoch = p.has_met ? own_control(c).epoch : arrive(c);
  start_counters(c, p.blocks, p.blocks, counts, first_record);
  const auto may_write = [&] {
    return p.has_met ? !has_failed(c) : epoch && await_arrivals(c, epoch);
  };
  if (!block_passes(c, may_write)) return count_nothing(p.count);
  write_summary(p.publish, counts, first_record);
  if (!exchange(c, epoch, kCounts, kCounts)) return count_nothing(p.count);
  let_next_kernel_start();
  record_plan(p.count, count_rows(p.count, counts, handover_in_window(c), [] {}));
}

__global__ void __launch_bounds__(kPlanThreads, 1)
    count_forwarded_rows_kernel(const __grid_constant__ CountParams p) {
  extern __shared__ int counts[];
  const PlanContext& c = p.context;
  wait_for_previous_kernel();
  if (!peers_are_intact(c)) return count_nothing(p);
  record_plan(p, count_rows(p, counts, handover_in_window(c), [&] { read_marks(c, p.bounds); }));
}

__global__ void __launch_bounds__(kPlanThreads, 1)
    sort_routes_kernel(const __grid_constant__ PublishParams p) {
  extern __shared__ int next[];
  __shared__ int first_record[kMaxNodeSize + 1];
  const PlanContext& c = p.context;
  wait_for_previous_kernel();
  if (has_failed(c)) return;
  start_counters(c, blockIdx.x, gridDim.x, next, first_record);
  sort_routes(p, next, first_record, reinterpret_cast<Target*>(p.sources), next + Columns(c).size);
  if (c.rounds && blockIdx.x == gridDim.x - 1) write_summary(p, next, first_record);
}

// Every block signals, since any one of them may be the only one that is resident.
__global__ void __launch_bounds__(kPlanThreads, 1)
    fill_tables_kernel(const __grid_constant__ FillParams p) {
  extern __shared__ int starts[];
  wait_for_previous_kernel();
  const uint64_t epoch = own_control(p.context).epoch;
  if (__syncthreads_or(has_failed(p.context))) return;
  if (!exchange(p.context, epoch, kRecords, kRecords)) return;
  read_slices(p.context, starts);
  fill_tables</*kRounds=*/false>(p, handover_in_window(p.context), starts);
}

// It needs more registers than a full block allows.
__global__ void __launch_bounds__(kPlanThreads / 2)
    fill_rounds_kernel(const __grid_constant__ FillParams p) {
  wait_for_previous_kernel();
  if (!peers_are_intact(p.context)) return;
  fill_tables</*kRounds=*/true>(p, handover_in_window(p.context), {});
}

__host__ __device__ int slices_words(const PlanContext& c) { return c.local_ranks * (kSlices + 1); }

// Where the fused kernel keeps things in its shared memory, in words.
struct SmallLayout {
  int scratch;  // the targets, and then the gaps; the counts come first
  int first_rows;
  int slices;
  int end;

  __host__ __device__ explicit SmallLayout(const PlanContext& c)
      : scratch(Columns(c).size),
        first_rows(scratch + max(kSmallRoutes, c.local_experts() * int{sizeof(Gap) / sizeof(int)})),
        slices(first_rows + c.experts),
        end(slices + slices_words(c)) {}
};

struct SmallParams {
  PlanParams plan;
  bool fills;  // not if much may come here, although this rank sends little
};

__global__ void __launch_bounds__(kPlanThreads, 1)
    plan_small_kernel(const __grid_constant__ SmallParams params) {
  extern __shared__ int counts[];
  __shared__ int first_record[kMaxNodeSize + 1];
  __shared__ Sizes sizes;
  __shared__ PeerRoutes peer_routes[kMaxNodeSize];
  const auto& [publish, count, fill] = params.plan;
  const PlanContext& c = count.context;
  const Columns columns(c);
  const SmallLayout at(c);
  auto* const targets = reinterpret_cast<Target*>(counts + at.scratch);
  int* const slices = counts + at.slices;
  wait_for_previous_kernel();
  const uint64_t epoch = c.meets && is_last_warp() ? arrive(c) : 0;

  count_routes(publish, counts, targets);
  find_first_records(c, counts + columns.routes, first_record);
  // With no earlier block, every counter starts at zero.
  for (int i = threadIdx.x; i < columns.max_routes; i += blockDim.x) counts[i] = 0;
  if (!block_passes(c, [&] { return epoch && await_arrivals(c, epoch); })) {
    return count_nothing(count);
  }
  sort_routes(publish, counts, first_record, targets, slices);
  write_summary(publish, counts, first_record);
  if (!exchange(c, epoch, kCounts, kRecords)) return count_nothing(count);
  let_next_kernel_start();

  // An exact plan may have to be filled again.
  const Handover handover = params.fills && count.row_layout.is_static()
                                ? Handover{&sizes, peer_routes, counts + at.first_rows,
                                           reinterpret_cast<Gap*>(counts + at.scratch)}
                                : handover_in_window(c);
  const Totals& totals = count_rows(count, counts, handover, [&] { read_slices(c, slices); });
  __syncthreads();
  if (params.fills) fill_tables</*kRounds=*/false>(fill, handover, slices);
  record_plan(count, totals);
}

// Counting and sorting must use the same grid: a block's counts are for its own slices.
int sort_blocks(const Routing& routing, const Launcher& launcher) {
  return launcher.grid(std::min(kSlices, ceil_div(routing.tokens * routing.top_k, kPlanThreads)));
}

int counts_bytes(const PlanContext& c) { return Columns(c).size * sizeof(int); }

void count_routes(const PublishParams& p, const Launcher& launcher) {
  launcher.launch_early(count_routes_kernel, p, sort_blocks(p.routing, launcher), kPlanThreads,
                        counts_bytes(p.context));
}

void sort_routes(const PublishParams& p, const Launcher& launcher) {
  launcher.launch_early(sort_routes_kernel, p, sort_blocks(p.routing, launcher), kPlanThreads,
                        counts_bytes(p.context) + slices_words(p.context) * sizeof(int));
}

}  // namespace

void balance_routes(const BalanceParams& p, const Launcher& launcher) {
  const int blocks = sort_blocks(p.publish.routing, launcher), spare = p.replicas.spare_experts;
  count_routes(p.publish, launcher);
  launcher.launch_early(balance_kernel, ChooseParams{p, blocks}, 1, kPlanThreads,
                        BalanceScratch::bytes(p.publish.context, spare));
  RecountParams recount{p.publish, p.replicas, nullptr};
  PlanContext& c = recount.publish.context;
  recount.checked = c.at<int>(c.local_rank, c.region.routed_counts) + Columns(c).max_routes;
  c.experts += c.nodes * c.local_ranks * spare;
  launcher.launch_early(recount_routes_kernel, recount, blocks, kPlanThreads, counts_bytes(c));
}

void plan_in_node(const PlanParams& params, bool is_balanced, const Launcher& launcher) {
  const auto& [publish, count, fill] = params;
  const PlanContext& c = count.context;
  const int routes = publish.routing.tokens * publish.routing.top_k;
  if (routes <= kSmallRoutes && c.experts <= kSmallExperts && !is_balanced) {
    // A static plan has space for every route of the group, and an even routing brings its share.
    const int num_rows = count.row_layout.num_rows;
    const bool fills = count.row_layout.is_static()
                           ? (fill.space_for_rows - num_rows) / c.local_ranks <= kSmallRoutes &&
                                 num_rows <= kSmallRows
                           : fill.space_for_rows <= 2 * kSmallRoutes;
    launcher.launch_early(plan_small_kernel, SmallParams{params, fills}, 1, kPlanThreads,
                          SmallLayout(c).end * sizeof(int));
    if (fills) return;
  } else {
    if (!is_balanced) count_routes(publish, launcher);
    const CountRowsParams rows{publish, count, sort_blocks(publish.routing, launcher), is_balanced};
    launcher.launch_early(count_rows_kernel, rows, 1, kPlanThreads, counts_bytes(c));
    sort_routes(publish, launcher);
  }
  fill_tables(fill, launcher);
}

void publish_routes(const PublishParams& params, bool is_balanced, const Launcher& launcher) {
  if (!is_balanced) count_routes(params, launcher);
  sort_routes(params, launcher);
}

void complete_plan(const PlanParams& params, const Launcher& launcher) {
  launcher.launch_early(count_forwarded_rows_kernel, params.count, 1, kPlanThreads,
                        counts_bytes(params.count.context));
  fill_tables(params.fill, launcher);
}

void fill_tables(const FillParams& params, const Launcher& launcher) {
  const PlanContext& c = params.context;
  const int threads = c.rounds ? kPlanThreads / 2 : kPlanThreads;
  launcher.launch_early(c.rounds ? fill_rounds_kernel : fill_tables_kernel, params,
                        ceil_div(params.space_for_rows, threads), threads,
                        slices_words(c) * sizeof(int));
}

void load_plan(const Launcher& launcher) {
  for (auto kernel : {count_routes_kernel, sort_routes_kernel}) launcher.load(kernel);
  launcher.load(balance_kernel);
  launcher.load(recount_routes_kernel);
  for (auto kernel : {fill_tables_kernel, fill_rounds_kernel}) launcher.load(kernel);
  launcher.load(count_rows_kernel);
  launcher.load(count_forwarded_rows_kernel);
  launcher.load(plan_small_kernel);
}

}  // namespace hybrid_ep
