#include "device/routing.cuh"
#include "device/warp.cuh"
#include "kernels/plan_internode.h"

namespace hybrid_ep {
namespace {

constexpr int kThreads = 256;

// How many tokens precede a node's in a send or receive buffer, not counting this rank's own node.
template <typename Tokens>
__device__ int others_before(const PlanContext& c, int node, Tokens tokens) {
  int before = 0;
  for (int other = 0; other < node; ++other) before += other == c.node ? 0 : tokens(other);
  return before;
}

// Until a route has its prob index, that word holds ~expert, or 0 if there is no route.
__device__ int node_of_route(int prob_index, Divider by_node) {
  return prob_index < 0 ? by_node(~prob_index) : -1;
}

// Gives a token's routes to one node their row and prob indices, and writes them to the metadata.
__device__ void write_token_routes(const SplitParams& p, int token, int node, int row,
                                   int16_t* out) {
  const PlanContext& c = p.context;
  const int top_k = p.routing.top_k, local_experts = c.local_experts();
  const Divider by_node(local_experts * c.local_ranks), by_rank(local_experts);
  int column = 0;
  for (int route = token * top_k; route < (token + 1) * top_k; ++route) {
    const int prob_index = p.prob_indices[route];
    if (node_of_route(prob_index, by_node) != node) continue;
    const int rank = by_rank(~prob_index), local_rank = rank - node * c.local_ranks;
    out[column] =
        (local_rank * c.nodes + c.node) * local_experts + ~prob_index - rank * local_experts;
    if (column == 0) p.sources[route] = row;
    p.prob_indices[route] = row * top_k + column++;
  }
  for (; column < top_k; ++column) out[column] = -1;
}

// A block for each round, and a thread for each token.
__global__ void __launch_bounds__(kPlanThreads, 1) split_routes_kernel(const SplitParams p) {
  __shared__ int totals[kMaxNodes], first_rows[kMaxNodes], before[kPlanThreads / 32][kMaxNodes];
  __shared__ int max_routes, bad;
  const PlanContext& c = p.context;
  if (c.at<Control>(c.local_rank, 0)->failed) return;
  const int top_k = p.routing.top_k, my_node = threadIdx.x;
  const Divider by_node(c.local_experts() * c.local_ranks);
  for (int round = blockIdx.x; round < c.rounds; round += gridDim.x) {
    const int first = round * c.round_tokens, end = min(first + c.round_tokens, p.routing.tokens);
    if (my_node < c.nodes) totals[my_node] = 0;
    if (threadIdx.x == 0) max_routes = bad = 0;
    __syncthreads();

    for (int token = first + threadIdx.x; token < end; token += blockDim.x) {
      BitSet nodes;
      const auto keep = [&](int route, int expert, int routing_index) {
        p.routing_indices[token * top_k + route] = routing_index - first * p.routing.columns;
        p.prob_indices[token * top_k + route] = ~expert;
        if (nodes.add(by_node(expert))) atomicAdd(&totals[by_node(expert)], 1);
      };
      const int routes = read_token(p.routing, c.experts, token, &max_routes, &bad, keep);
      for (int route = 0; route < top_k; ++route) {
        p.sources[token * top_k + route] = kNoSource;
        if (route >= routes)
          p.routing_indices[token * top_k + route] = -1, p.prob_indices[token * top_k + route] = 0;
      }
    }
    __syncthreads();

    int numbered = 0;  // how many of `my_node`'s tokens have a number so far
    if (my_node < c.nodes) {
      const int rank = c.node * c.local_ranks + c.local_rank;
      p.metadata.header(my_node, round) = {required_size(p.routing, rank, max_routes, bad),
                                           totals[my_node]};
      // As `Rounds` in hybrid_ep/_core/layout.py: two receive buffers, then two send buffers.
      const int send_row = 2 * c.buffer_rows + others_before(c, my_node, [&](int n) {
                             return p.is_static ? c.round_tokens : totals[n];
                           });
      first_rows[my_node] = round % 2 * c.buffer_rows + (my_node == c.node ? 0 : send_row);
    }
    for (int batch = first; batch < end; batch += blockDim.x) {
      const int token = batch + threadIdx.x;
      BitSet nodes;
      for (int route = 0; token < end && route < top_k; ++route) {
        const int node = node_of_route(p.prob_indices[token * top_k + route], by_node);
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
        write_token_routes(p, token, node, first_rows[node] + number,
                           p.metadata.routes(node, c.rounds) + (first + number) * top_k);
      }
      __syncthreads();
    }
    __syncthreads();
  }
}

// A block for each round of each node's metadata.
__global__ void __launch_bounds__(kPlanThreads) join_routes_kernel(const JoinParams p) {
  __shared__ int sizes[kMaxNodes];
  const PlanContext& c = p.context;
  if (c.at<Control>(c.local_rank, 0)->failed) return;
  for (int part = blockIdx.x; part < c.rounds * c.nodes; part += gridDim.x) {
    const int round = part / c.nodes, node = part % c.nodes;
    // Until it is acknowledged, the metadata may hold anything. Publishing checks the ids.
    if (threadIdx.x < c.nodes) {
      sizes[threadIdx.x] =
          max(0, min(p.received.header(threadIdx.x, round).tokens, c.round_tokens));
    }
    __syncthreads();
    const auto size = [&](int of) { return p.host_counts ? sizes[of] : c.round_tokens; };
    const bool own = node == c.node;
    const int before = own ? 0 : size(c.node) + others_before(c, node, size);
    const int total = size(c.node) + others_before(c, c.nodes, size);
    // Each node's block also marks as unrouted as many tokens as that node is short of a round.
    const int part_index = own ? 0 : node + (node < c.node);
    const int first_cleared =
        p.host_counts ? total + part_index * c.round_tokens - before - sizes[node] : before;

    const int16_t* const from =
        p.received.routes(node, c.rounds) + round * c.round_tokens * p.top_k;
    int16_t* const to = p.routing + round * c.span() * p.top_k;
    for (int i = threadIdx.x; i < c.round_tokens * p.top_k; i += blockDim.x) {
      const bool routed = i < sizes[node] * p.top_k;
      to[(routed ? before : first_cleared) * p.top_k + i] = routed ? from[i] : -1;
    }
    if (threadIdx.x < 2) {
      const int at = (2 * round + threadIdx.x) * c.nodes + node;
      p.counts[at] = threadIdx.x ? sizes[node] : p.sent.header(node, round).tokens;
      if (p.host_counts) p.host_counts[at] = p.counts[at];
    }
    __syncthreads();
  }
}

// One block takes the largest required size, and the first bad id, of all the round headers.
__device__ void merge_required_sizes(const MarkParams& p, RequiredSize& result) {
  __shared__ int tokens, top_k, first_bad;
  const PlanContext& c = p.context;
  const auto required_at = [&](int i) {
    return p.received.header(i / c.rounds, i % c.rounds).required;
  };
  if (threadIdx.x == 0) tokens = top_k = 0, first_bad = INT_MAX;
  __syncthreads();
  for (int i = threadIdx.x; i < c.nodes * c.rounds; i += blockDim.x) {
    if (p.is_static && i / c.rounds != c.node) continue;
    const RequiredSize theirs = required_at(i);
    atomicMax(&tokens, theirs.tokens);
    atomicMax(&top_k, theirs.top_k);
    if (theirs.bad_rank != kNoRank) atomicMin(&first_bad, i);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  const RequiredSize worst = required_at(first_bad == INT_MAX ? c.node * c.rounds : first_bad);
  result = {tokens, top_k, worst.bad_rank, worst.bad_id};
}

// A thread for each round and destination finds the round's first record by binary search.
__global__ void __launch_bounds__(kThreads) mark_rounds_kernel(const MarkParams p) {
  const PlanContext& c = p.context;
  if (c.at<Control>(c.local_rank, 0)->failed) return;
  Summary& summary = *c.at<Summary>(c.local_rank, c.region.summary);
  for (int i = grid_thread_id(); i < c.local_ranks * (c.rounds + 1); i += grid_threads()) {
    const int local_rank = i / (c.rounds + 1),
              first_route = i % (c.rounds + 1) * c.span() * p.top_k;
    const Record* const records =
        c.at<Record>(c.local_rank, c.region.records) + summary.first_record[local_rank];
    const int count = summary.first_record[local_rank + 1] - summary.first_record[local_rank];
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = low + (high - low) / 2;
      if (records[middle].route < first_route) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    const int token_index =
        low < count ? static_cast<int>(records[low].token_index) : summary.tokens_sent[local_rank];
    c.at<Mark>(c.local_rank, c.region.marks)[i] = {low, token_index};
  }
  if (blockIdx.x == gridDim.x - 1) merge_required_sizes(p, summary.required);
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
  launcher.launch(mark_rounds_kernel, params, ceil_div(c.local_ranks * (c.rounds + 1), kThreads),
                  kThreads);
}

void load_plan_internode(const Launcher& launcher) {
  launcher.load(split_routes_kernel);
  launcher.load(join_routes_kernel);
  launcher.load(mark_rounds_kernel);
}

}  // namespace hybrid_ep
