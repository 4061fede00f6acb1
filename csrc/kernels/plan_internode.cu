#include "device/routing.cuh"
#include "device/warp.cuh"
#include "kernels/barrier.h"
#include "kernels/plan_internode.h"

namespace hybrid_ep {
namespace {

constexpr int kThreads = 256;

// The tokens before a node's in the order of a bank, this rank's own node left out.
template <typename Tokens>
__device__ int others_before(const PlanContext& c, int node, Tokens tokens) {
  int before = 0;
  for (int other = 0; other < node; ++other) before += other == c.node ? 0 : tokens(other);
  return before;
}

// Until a route has its spot, that word holds ~expert; for no route, 0.
__device__ int node_of_spot(int spot, Divider by_node) { return spot < 0 ? by_node(~spot) : -1; }

// Gives a token's routes to one node their row and spots, and writes them in the letter.
__device__ void address_token(const SplitParams& p, int token, int node, int row, int16_t* out) {
  const PlanContext& c = p.context;
  const int width = p.routing.width, local_experts = c.local_experts();
  const Divider by_node(local_experts * c.ranks), by_rank(local_experts);
  int column = 0;
  for (int route = token * width; route < (token + 1) * width; ++route) {
    const int spot = p.spots[route];
    if (node_of_spot(spot, by_node) != node) continue;
    const int rank = by_rank(~spot), position = rank - node * c.ranks;
    out[column] = (position * c.nodes + c.node) * local_experts + ~spot - rank * local_experts;
    if (column == 0) p.terms[route] = row;
    p.spots[route] = row * width + column++;
  }
  for (; column < width; ++column) out[column] = -1;
}

// A block for each round, and a thread for each token.
__global__ void __launch_bounds__(kPlanThreads, 1) split_routes_kernel(const SplitParams p) {
  __shared__ int totals[kMaxNodes], first_rows[kMaxNodes], before[kPlanThreads / 32][kMaxNodes];
  __shared__ int widest, bad;
  const PlanContext& c = p.context;
  const int width = p.routing.width, my_node = threadIdx.x;
  const Divider by_node(c.local_experts() * c.ranks);
  for (int round = blockIdx.x; round < c.rounds; round += gridDim.x) {
    const int first = round * c.round_tokens, end = min(first + c.round_tokens, p.routing.tokens);
    if (my_node < c.nodes) totals[my_node] = 0;
    if (threadIdx.x == 0) widest = bad = 0;
    __syncthreads();

    for (int token = first + threadIdx.x; token < end; token += blockDim.x) {
      BitSet nodes;
      const auto keep = [&](int route, int expert, int cell) {
        p.cells[token * width + route] = cell - first * p.routing.columns;
        p.spots[token * width + route] = ~expert;
        if (nodes.add(by_node(expert))) atomicAdd(&totals[by_node(expert)], 1);
      };
      const int routes = read_token(p.routing, c.experts, token, &widest, &bad, keep);
      for (int route = 0; route < width; ++route) {
        p.terms[token * width + route] = kNoTerm;
        if (route >= routes)
          p.cells[token * width + route] = -1, p.spots[token * width + route] = 0;
      }
    }
    __syncthreads();

    int numbered = 0;  // of `my_node`'s tokens
    if (my_node < c.nodes) {
      const int rank = c.node * c.ranks + c.rank;
      p.letters.parcel(my_node, round) = {demand_of(p.routing, rank, widest, bad), totals[my_node]};
      // As `Banks` in hybrid_ep/_layout.py.
      const int packed = 2 * c.bank_rows + others_before(c, my_node, [&](int n) {
                           return p.is_static ? c.round_tokens : totals[n];
                         });
      first_rows[my_node] = round % 2 * c.bank_rows + (my_node == c.node ? 0 : packed);
    }
    for (int batch = first; batch < end; batch += blockDim.x) {
      const int token = batch + threadIdx.x;
      BitSet nodes;
      for (int route = 0; token < end && route < width; ++route) {
        const int node = node_of_spot(p.spots[token * width + route], by_node);
        if (node >= 0) nodes.add(node);
      }
      for (int node = 0; node < c.nodes; ++node) {
        const uint32_t lanes = __ballot_sync(kAllLanes, nodes.has(node));
        if (lane_id() == 0) before[warp_id()][node] = __popc(lanes);
      }
      __syncthreads();
      for (int warp = 0; my_node < c.nodes && warp < blockDim.x / 32; ++warp) {
        const int count = before[warp][my_node];
        before[warp][my_node] = numbered;
        numbered += count;
      }
      __syncthreads();
      for (int node = 0; node < c.nodes; ++node) {
        const uint32_t lanes = __ballot_sync(kAllLanes, nodes.has(node));
        if (!nodes.has(node)) continue;
        const int number = before[warp_id()][node] + __popc(lanes & lanes_below());
        address_token(p, token, node, first_rows[node] + number,
                      p.letters.routes(node, c.rounds) + (first + number) * width);
      }
      __syncthreads();
    }
    __syncthreads();
  }
}

// A block for each round of each letter.
__global__ void __launch_bounds__(kPlanThreads) join_routes_kernel(const JoinParams p) {
  __shared__ int sizes[kMaxNodes];
  const PlanContext& c = p.context;
  // After a failure the letters hold anything.
  if (c.at<Control>(c.rank, 0)->failed) return;
  for (int part = blockIdx.x; part < c.rounds * c.nodes; part += gridDim.x) {
    const int round = part / c.nodes, node = part % c.nodes;
    if (threadIdx.x < c.nodes) sizes[threadIdx.x] = p.received.parcel(threadIdx.x, round).tokens;
    __syncthreads();
    const auto size = [&](int of) { return p.sizes ? sizes[of] : c.round_tokens; };
    const bool own = node == c.node;
    const int before = own ? 0 : size(c.node) + others_before(c, node, size);
    const int total = size(c.node) + others_before(c, c.nodes, size);
    // Each letter also clears as many tokens as it is short of.
    const int turn = own ? 0 : node + (node < c.node);
    const int first_cleared =
        p.sizes ? total + turn * c.round_tokens - before - sizes[node] : before;

    const int16_t* const from =
        p.received.routes(node, c.rounds) + round * c.round_tokens * p.width;
    int16_t* const to = p.routing + round * c.span() * p.width;
    for (int i = threadIdx.x; i < c.round_tokens * p.width; i += blockDim.x) {
      const bool routed = i < sizes[node] * p.width;
      to[(routed ? before : first_cleared) * p.width + i] = routed ? from[i] : -1;
    }
    if (threadIdx.x == 0 && p.sizes) {
      p.sizes[2 * round * c.nodes + node] = p.sent.parcel(node, round).tokens;
      p.sizes[(2 * round + 1) * c.nodes + node] = sizes[node];
    }
    __syncthreads();
  }
}

// By one block.
__device__ void merge_demands(const MarkParams& p, Demand& result) {
  __shared__ int tokens, width, first_bad;
  const PlanContext& c = p.context;
  const auto demand = [&](int i) { return p.received.parcel(i / c.rounds, i % c.rounds).demand; };
  if (threadIdx.x == 0) tokens = width = 0, first_bad = INT_MAX;
  __syncthreads();
  for (int i = threadIdx.x; i < c.nodes * c.rounds; i += blockDim.x) {
    if (p.is_static && i / c.rounds != c.node) continue;
    const Demand theirs = demand(i);
    atomicMax(&tokens, theirs.tokens);
    atomicMax(&width, theirs.width);
    if (theirs.bad_rank != kNoRank) atomicMin(&first_bad, i);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  const Demand worst = demand(first_bad == INT_MAX ? c.node * c.rounds : first_bad);
  result = {tokens, width, worst.bad_rank, worst.bad_id};
}

// A thread for each start of a round in each destination's records.
__global__ void __launch_bounds__(kThreads) mark_rounds_kernel(const MarkParams p) {
  const PlanContext& c = p.context;
  if (c.at<Control>(c.rank, 0)->failed) return;
  Summary& summary = *c.at<Summary>(c.rank, c.region.summary);
  for (int i = grid_thread_id(); i < c.ranks * (c.rounds + 1); i += grid_threads()) {
    const int rank = i / (c.rounds + 1), first_route = i % (c.rounds + 1) * c.span() * p.width;
    const Record* const records =
        c.at<Record>(c.rank, c.region.records) + summary.first_record[rank];
    const int count = summary.first_record[rank + 1] - summary.first_record[rank];
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = low + (high - low) / 2;
      if (records[middle].route < first_route) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    const int visit = low < count ? static_cast<int>(records[low].visit) : summary.visits[rank];
    c.at<Mark>(c.rank, c.region.marks)[i] = {low, visit};
  }
  if (blockIdx.x == gridDim.x - 1) merge_demands(p, summary.demand);
}

}  // namespace

void split_routes(const SplitParams& params, const Launcher& launcher) {
  const PlanContext& c = params.context;
  const int threads = std::clamp(round_up(c.round_tokens, 32), kMaxNodes, kPlanThreads);
  launcher.launch(split_routes_kernel, params, c.rounds, threads);
}

void join_routes(const JoinParams& params, const Launcher& launcher) {
  const PlanContext& c = params.context;
  launcher.launch(join_routes_kernel, params, c.rounds * c.nodes, kPlanThreads);
}

void mark_rounds(const MarkParams& params, const Launcher& launcher) {
  const PlanContext& c = params.context;
  launcher.launch(mark_rounds_kernel, params, ceil_div(c.ranks * (c.rounds + 1), kThreads),
                  kThreads);
}

void load_plan_rail(const Launcher& launcher) {
  launcher.load(split_routes_kernel);
  launcher.load(join_routes_kernel);
  launcher.load(mark_rounds_kernel);
}

}  // namespace hybrid_ep
