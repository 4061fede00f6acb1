// The planning kernels. A large batch has a kernel for each step. A small batch fuses the steps,
// because its time is all launch overhead and memory latency.
#include "device/plan_sender.cuh"
#include "device/plan_tables.cuh"

namespace hybrid_ep {
namespace {

constexpr int kCountThreads = 256;
static_assert(kCountThreads >= kMaxNodeSize);

// The limits of the fused kernels, which run as one block.
constexpr int kSmallRoutes = 2 * kPlanThreads;
constexpr int kSmallExperts = 1024;
constexpr int kSmallRows = 16 * kPlanThreads;

// After a failure, the planning region may hold rows that a late peer is still reading.
__device__ bool has_failed(const PlanContext& c) {
  return !c.alone() && c.at<Control>(c.local_rank, 0)->failed;
}

__device__ Handover handover_in_window(const PlanContext& c) {
  return {c.at<Sizes>(c.local_rank, c.region.sizes),
          c.at<PeerRoutes>(c.local_rank, c.region.peer_routes),
          c.at<int>(c.local_rank, c.region.first_rows), c.at<Gap>(c.local_rank, c.region.gaps)};
}

__global__ void __launch_bounds__(kPlanThreads, 1) count_routes_kernel(const PublishParams p) {
  extern __shared__ int counts[];
  const PlanContext& c = p.context;
  let_next_kernel_start();
  if (has_failed(c)) return;
  count_routes(p, counts, c.at<Target>(c.local_rank, c.region.targets));
  const int size = Columns(c).size;
  int* const mine = c.at<int>(c.local_rank, c.region.block_counts) + blockIdx.x * size;
  for (int i = threadIdx.x; i < size; i += blockDim.x) mine[i] = counts[i];
}

__global__ void __launch_bounds__(kPlanThreads, 1) sort_routes_kernel(const PublishParams p) {
  extern __shared__ int next[];
  const PlanContext& c = p.context;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (has_failed(c)) return;
  __shared__ int first_record[kMaxNodeSize + 1];
  start_counters(c, blockIdx.x, gridDim.x, next, first_record);
  sort_routes(p, next, first_record, c.at<Target>(c.local_rank, c.region.targets));
}

__global__ void __launch_bounds__(kCountThreads) count_rows_kernel(const CountParams p) {
  extern __shared__ int counts[];
  wait_for_previous_kernel();
  // Writes no host-visible counts on a failure: the waiting host polls `Status` too.
  if (has_failed(p.context)) return count_nothing(p);
  count_rows(p, counts, handover_in_window(p.context));
}

// A group of one rank has no barrier between the steps, so it counts its rows before it sorts its
// routes. The sort then overlaps the host's work between reading the counts and the dispatch.
struct CountAloneParams {
  SizingParams sizing;
  int blocks;  // the grid size of `count_routes_kernel`
};

__global__ void __launch_bounds__(kPlanThreads, 1) count_alone_kernel(const CountAloneParams p) {
  extern __shared__ int counts[];
  __shared__ int first_record[kMaxNodeSize + 1];
  const PlanContext& c = p.sizing.count.context;
  wait_for_previous_kernel();
  let_next_kernel_start();
  start_counters(c, p.blocks, p.blocks, counts, first_record);
  write_summary(p.sizing.publish, counts, first_record);
  count_rows(p.sizing.count, counts, handover_in_window(c));
}

// The internode form needs more registers than a full block allows, so it has half the threads.
template <bool kRounds>
__global__ void __launch_bounds__(kRounds ? kPlanThreads / 2 : kPlanThreads)
    fill_tables_kernel(const FillParams p) {
  if (!has_failed(p.context)) fill_tables<kRounds>(p, handover_in_window(p.context));
}

// Both of the sender's steps in one block, with their intermediate results in shared memory.
__device__ void publish_small(const PublishParams& p) {
  extern __shared__ int counts[];
  __shared__ int first_record[kMaxNodeSize + 1];
  const Columns columns(p.context);
  auto* const targets = reinterpret_cast<Target*>(counts + columns.size);
  count_routes(p, counts, targets);
  find_first_records(p.context, counts + columns.routes, first_record);
  // With no earlier block, every counter starts at zero.
  for (int i = threadIdx.x; i < columns.max_routes; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  sort_routes(p, counts, first_record, targets);
}

// Both of the destination's steps in one block, in the same way.
__device__ void complete_small(const CountParams& count, const FillParams& fill) {
  __shared__ Sizes sizes;
  __shared__ PeerRoutes peer_routes[kMaxNodeSize];
  extern __shared__ int counts[];
  int* const first_rows = counts + count.context.experts;
  const Handover handover{&sizes, peer_routes, first_rows,
                          reinterpret_cast<Gap*>(first_rows + count.context.experts)};
  count_rows(count, counts, handover);
  __syncthreads();
  fill_tables<false>(fill, handover);
}

// The dynamic shared memory that suffices for either `publish_small` or `complete_small`.
__host__ __device__ int small_shared_bytes(const PlanContext& c) {
  const int scratch = max(kSmallRoutes * int{sizeof(int)}, c.local_experts() * int{sizeof(Gap)});
  return round_up<int>(2 * Columns(c).size * sizeof(int) + scratch, 16);
}

__global__ void __launch_bounds__(kPlanThreads, 1) publish_small_kernel(const PublishParams p) {
  if (!has_failed(p.context)) publish_small(p);
}

__global__ void __launch_bounds__(kPlanThreads, 1) complete_small_kernel(const CompleteParams p) {
  if (has_failed(p.sizing.count.context)) return count_nothing(p.sizing.count);
  complete_small(p.sizing.count, p.fill);
}

// A group of one rank has nobody to publish to, so shared memory stands in for its window too.
__global__ void __launch_bounds__(kPlanThreads, 1) plan_small_kernel(CompleteParams p) {
  extern __shared__ __align__(16) char shared[];
  let_next_kernel_start();
  auto& [publish, count] = p.sizing;
  PlanContext context = publish.context;
  context.windows = shared + small_shared_bytes(context) - context.region.summary;
  context.local_rank = context.node = context.rounds = 0;
  context.local_ranks = context.nodes = 1;
  publish.context = count.context = p.fill.context = context;
  publish_small(publish);
  __syncthreads();
  complete_small(count, p.fill);
}

bool is_small(const PlanContext& c, int routes, const Launcher& launcher) {
  // `plan_small_kernel` needs 109 KB of shared memory at both limits, and some GPUs have 99 KB.
  const int experts = launcher.shared_bytes < 112 * 1024 ? kSmallExperts / 2 : kSmallExperts;
  return routes <= kSmallRoutes && c.experts <= experts;
}

bool is_small(const PublishParams& p, const Launcher& launcher) {
  return is_small(p.context, p.routing.tokens * p.routing.top_k, launcher);
}

// Counting and sorting must use the same grid: a block's counts are for its own share of tokens.
int sort_blocks(const Routing& routing, const Launcher& launcher) {
  return launcher.grid(
      std::min(kMaxSortBlocks, ceil_div(routing.tokens * routing.top_k, kPlanThreads)));
}

int counts_bytes(const PlanContext& c) { return Columns(c).size * sizeof(int); }

}  // namespace

void publish_routes(const PublishParams& params, const Launcher& launcher) {
  const PlanContext& c = params.context;
  if (is_small(params, launcher)) {
    return launcher.launch(publish_small_kernel, params, 1, kPlanThreads, small_shared_bytes(c));
  }
  const int blocks = sort_blocks(params.routing, launcher);
  launcher.launch(count_routes_kernel, params, blocks, kPlanThreads, counts_bytes(c));
  launcher.launch(sort_routes_kernel, params, blocks, kPlanThreads, counts_bytes(c));
}

void count_rows(const SizingParams& params, const Launcher& launcher) {
  const PlanContext& c = params.count.context;
  if (c.alone() && !is_small(params.publish, launcher)) {
    const int blocks = sort_blocks(params.publish.routing, launcher), bytes = counts_bytes(c);
    launcher.launch(count_routes_kernel, params.publish, blocks, kPlanThreads, bytes);
    launcher.launch(count_alone_kernel, {params, blocks}, 1, kPlanThreads, bytes, launcher.pdl);
    launcher.launch(sort_routes_kernel, params.publish, blocks, kPlanThreads, bytes, launcher.pdl);
    return;
  }
  if (c.alone()) publish_routes(params.publish, launcher);
  launcher.launch(count_rows_kernel, params.count, 1, kCountThreads, counts_bytes(c), launcher.pdl);
}

void fill_tables(const FillParams& params, const Launcher& launcher) {
  const auto kernel = params.context.rounds ? fill_tables_kernel<true> : fill_tables_kernel<false>;
  const int threads = params.context.rounds ? kPlanThreads / 2 : kPlanThreads;
  launcher.launch(kernel, params, ceil_div(params.space_for_rows, threads), threads);
}

void complete_plan(const CompleteParams& params, const Launcher& launcher) {
  const auto& [publish, count] = params.sizing;
  const PlanContext& c = count.context;
  // The routes that a rank receives if the routing is even.
  const int routes = c.alone() ? publish.routing.tokens * publish.routing.top_k
                               : params.fill.space_for_tokens / c.local_ranks * c.top_k;
  if (c.rounds || !is_small(c, routes, launcher) || count.row_layout.num_rows > kSmallRows) {
    count_rows(params.sizing, launcher);
    fill_tables(params.fill, launcher);
  } else if (c.alone()) {
    const int published = c.region.records - c.region.summary + routes * sizeof(Record);
    launcher.launch(plan_small_kernel, params, 1, kPlanThreads, small_shared_bytes(c) + published);
  } else {
    launcher.launch(complete_small_kernel, params, 1, kPlanThreads, small_shared_bytes(c));
  }
}

void load_plan(const Launcher& launcher) {
  for (auto kernel : {count_routes_kernel, sort_routes_kernel, publish_small_kernel}) {
    launcher.load(kernel);
  }
  launcher.load(count_rows_kernel);
  launcher.load(count_alone_kernel);
  for (auto kernel : {fill_tables_kernel<false>, fill_tables_kernel<true>}) launcher.load(kernel);
  for (auto kernel : {complete_small_kernel, plan_small_kernel}) launcher.load(kernel);
}

}  // namespace hybrid_ep
