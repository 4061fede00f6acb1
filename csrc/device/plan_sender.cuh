// The sender's half of planning: a stable counting sort of its routes, in two steps.
#pragma once

#include "device/routing.cuh"
#include "device/warp.cuh"
#include "kernels/plan.h"

namespace hybrid_ep {

// What `count_routes` tells `sort_routes` about a route.
struct alignas(4) Target {
  uint32_t expert : 14;
  uint32_t local_rank : 8;
  uint32_t slot : 8;   // if it leads: how many other ranks the token's earlier routes go to
  uint32_t leads : 1;  // it is the token's first route to that rank
  uint32_t live : 1;
};
static_assert(sizeof(Target) == sizeof(int));

// Where each count lies in a block's row of `block_counts`, and in its shared memory.
struct Columns {
  int routes;      // + local rank: routes to that rank. The routes to each expert come first.
  int tokens;      // + local rank: tokens to that rank
  int max_routes;  // the most routes of one token
  int bad;         // INT_MAX - the first routing index with a bad id, so that 0 means none
  int size;

  __host__ __device__ explicit Columns(const PlanContext& c)
      : routes(c.experts),
        tokens(routes + c.local_ranks),
        max_routes(tokens + c.local_ranks),
        bad(max_routes + 1),
        size(bad + 1) {}
};

// The slices that a block counts and sorts, and their tokens.
struct OwnSlices {
  Range slices;
  Range tokens;

  __device__ explicit OwnSlices(const PublishParams& p) : OwnSlices(p, blockIdx.x, gridDim.x) {}

  __device__ OwnSlices(const PublishParams& p, uint32_t block, uint32_t blocks)
      : slices{static_cast<int>(block * kSlices / blocks),
               static_cast<int>((block + 1) * kSlices / blocks)},
        tokens{min(slices.begin * p.slice_tokens(), p.routing.tokens),
               min(slices.end * p.slice_tokens(), p.routing.tokens)} {}
};

// Makes `Target`s of one token's routes, in their order, and counts them in shared memory.
struct TokenCounter {
  const PlanContext& c;
  const Columns& columns;
  const Divider& by_rank;
  int* const counts;
  BitSet destinations{};
  uint32_t slots = 0;

  __device__ Target add(uint32_t expert) {
    const uint32_t local_rank = by_rank(expert);
    const bool leads = destinations.add(local_rank);
    const Target target{expert, local_rank, slots, leads, true};
    slots += leads && local_rank != c.local_rank;
    atomicAdd(&counts[expert], 1);
    atomicAdd(&counts[columns.routes + local_rank], 1);
    if (leads) atomicAdd(&counts[columns.tokens + local_rank], 1);
    return target;
  }
};

// Calls `visit(token, counter)` with a thread for each of the block's tokens.
template <typename Visit>
__device__ void count_tokens(const PublishParams& p, int* counts, Visit visit) {
  const PlanContext& c = p.context;
  const Columns columns(c);
  for (int i = threadIdx.x; i < columns.size; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  const Divider by_rank(c.experts / c.local_ranks);
  const Range share = OwnSlices(p).tokens;
  for (int token = share.begin + threadIdx.x; token < share.end; token += blockDim.x) {
    visit(token, TokenCounter{c, columns, by_rank, counts});
  }
  __syncthreads();
}

// Checks the routing, and counts its routes. `counts` is in shared memory.
__device__ inline void count_routes(const PublishParams& p, int* counts, Target* targets) {
  const Columns columns(p.context);
  count_tokens(p, counts, [&](int token, TokenCounter counter) {
    const int first_route = token * p.routing.top_k;
    const auto keep = [&](int route, int expert, int routing_index) {
      targets[first_route + route] = counter.add(expert);
      p.routing_indices[first_route + route] = routing_index;
    };
    int routes = read_token(p.routing, p.context.experts, token, &counts[columns.max_routes],
                            &counts[columns.bad], keep);
    for (; routes < p.routing.top_k; ++routes) {
      targets[first_route + routes] = {};
      p.routing_indices[first_route + routes] = -1;
    }
  });
}

// The whole block finds where each destination's records start.
__device__ inline void find_first_records(const PlanContext& c, const int* routes_to,
                                          int* first_record) {
  if (threadIdx.x <= c.local_ranks) {
    int before = 0;
#pragma unroll 1
    for (int local_rank = 0; local_rank < threadIdx.x; ++local_rank)
      before += routes_to[local_rank];
    first_record[threadIdx.x] = before;
  }
  __syncthreads();
}

// Sets `next` to the counts of the first `earlier` blocks, and finds each destination's start.
__device__ inline void start_counters(const PlanContext& c, int earlier, int blocks, int* next,
                                      int* first_record) {
  const int* const block_counts = c.at<int>(c.local_rank, c.region.block_counts);
  __shared__ int routes_to[kMaxNodeSize];
  const Columns columns(c);
  for (int i = threadIdx.x; i < columns.size; i += blockDim.x) next[i] = 0;
  if (threadIdx.x < kMaxNodeSize) routes_to[threadIdx.x] = 0;
  __syncthreads();
  const int num_counts = blocks * columns.size;
  constexpr int kInFlight = 4;
  for (int first = threadIdx.x; first < num_counts; first += kInFlight * kPlanThreads) {
    int loaded[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int i = first + k * kPlanThreads;
      loaded[k] = i < num_counts ? block_counts[i] : 0;
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (!loaded[k]) continue;
      const int i = first + k * kPlanThreads, block = i / columns.size, column = i % columns.size;
      if (column >= columns.max_routes) {
        atomicMax(&next[column], loaded[k]);
        continue;
      }
      if (block < earlier) atomicAdd(&next[column], loaded[k]);
      if (column >= columns.routes && column < columns.tokens) {
        atomicAdd(&routes_to[column - columns.routes], loaded[k]);
      }
    }
  }
  __syncthreads();
  find_first_records(c, routes_to, first_record);
}

// Publishes the summary and the expert counts. The block's counters must have reached the totals.
__device__ inline void write_summary(const PublishParams& p, const int* totals,
                                     const int* first_record) {
  const PlanContext& c = p.context;
  const Columns columns(c);
  Summary& summary = *c.at<Summary>(c.local_rank, c.region.summary);
  int* const expert_counts = c.at<int>(c.local_rank, c.region.expert_counts);
  for (int i = threadIdx.x; i < c.experts; i += blockDim.x) expert_counts[i] = totals[i];
  if (threadIdx.x <= c.local_ranks) summary.first_record[threadIdx.x] = first_record[threadIdx.x];
  if (threadIdx.x < c.local_ranks)
    summary.tokens_sent[threadIdx.x] = totals[columns.tokens + threadIdx.x];
  if (threadIdx.x == 0) {
    summary.required =
        required_size(p.routing, c.local_rank, totals[columns.max_routes], totals[columns.bad]);
    summary.top_k = p.routing.top_k;
    summary.slice_tokens = p.slice_tokens();
  }
}

// The lanes of `among` whose key, one of `keys`, equals this lane's.
__device__ inline uint32_t lanes_with_same(int key, int keys, uint32_t among) {
  for (int bit = 1; bit < keys; bit *= 2) {
    const uint32_t set = __ballot_sync(kAllLanes, key & bit);
    among &= key & bit ? set : ~set;
  }
  return among;
}

// How many threads of each warp have one key. It gives a thread its index among all such threads.
struct WarpCounts {
  static_assert(kPlanThreads == 32 * 32);
  uint4 low, high;  // a byte for each warp

  // `lanes` are those of this warp with the key.
  __device__ void enter(uint32_t lanes) {
    if (!(lanes & lanes_below())) reinterpret_cast<uint8_t*>(this)[warp_id()] = __popc(lanes);
  }

  __device__ int number(uint32_t lanes) const {
    return sum(warp_id()) + __popc(lanes & lanes_below());
  }

  __device__ int sum(int warps = 32) const {
    const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    uint32_t total = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t ones = __funnelshift_lc(0x01010101u, 0u, max(0, warps - 4 * i) * 8);
      total = __dp4a(words[i], ones, total);
    }
    return total;
  }
};

// A thread for each route numbers it within its expert and its destination, and writes its record.
// `next` has the block's first numbers, and `by_slice` is scratch; both are in shared memory.
// `targets` may lie in `p.sources`.
__device__ inline void sort_routes(const PublishParams& p, int* next, const int* first_record,
                                   const Target* targets, int* by_slice) {
  __shared__ WarpCounts expert_counts[kPlanThreads], route_counts[kMaxNodeSize],
      token_counts[kMaxNodeSize];
  const PlanContext& c = p.context;
  const Columns columns(c);
  Record* const records = c.at<Record>(c.local_rank, c.region.records);
  const auto [slices, share] = OwnSlices(p);
  for (int i = threadIdx.x; i < kSlices * c.local_ranks; i += blockDim.x) by_slice[i] = 0;
  const int top_k = p.routing.top_k;
  const int end = share.end * top_k, local_experts = c.experts / c.local_ranks;
  for (int first = share.begin * top_k; first < end; first += kPlanThreads) {
    const int route = first + threadIdx.x, token = route / top_k;
    const Target target = route < end ? targets[route] : Target{};
    const bool live = target.live, leads = target.leads;
    const int local_rank = target.local_rank, expert = target.expert;

    const uint32_t same_rank =
        lanes_with_same(local_rank, c.local_ranks, __ballot_sync(kAllLanes, live));
    const uint32_t same_rank_leads = same_rank & __ballot_sync(kAllLanes, leads);
    const int local_expert = expert - local_rank * local_experts;
    const uint32_t same_expert = lanes_with_same(local_expert, local_experts, same_rank);

    // The token's routes from this one on lie in the lanes above, and then beyond this warp.
    const int left = (token + 1) * top_k - route;
    int fanout = __popc(same_rank >> lane_id() & __funnelshift_lc(~0u, 0u, left));
#pragma unroll 1
    for (int ahead = 32 - lane_id(); leads && ahead < left; ++ahead) {
      const Target other = targets[route + ahead];
      fanout += other.live && other.local_rank == local_rank;
    }

    // Where this batch's numbers start.
    int place = live ? next[expert] : 0;
    int record_index = live ? next[columns.routes + local_rank] : 0;
    int token_index = live ? next[columns.tokens + local_rank] : 0;
    expert_counts[threadIdx.x] = {};
    if (threadIdx.x < c.local_ranks) route_counts[threadIdx.x] = token_counts[threadIdx.x] = {};
    __syncthreads();
    // Shared memory cannot hold a WarpCounts for every expert, so an expert's threads elect one
    // thread and use that thread's. They vote in the expert's counter, which they have read.
    if (live && !(same_expert & lanes_below()))
      atomicMin(&next[expert], ~static_cast<int>(threadIdx.x));
    if (live) route_counts[local_rank].enter(same_rank);
    if (leads) token_counts[local_rank].enter(same_rank_leads);
    if (leads) atomicAdd(&by_slice[token / p.slice_tokens() * c.local_ranks + local_rank], 1);
    __syncthreads();
    const int elected = live ? ~next[expert] : -1;
    if (live) expert_counts[elected].enter(same_expert);
    __syncthreads();
    if (elected == threadIdx.x) next[expert] = place + expert_counts[elected].sum();
    if (threadIdx.x < c.local_ranks) {
      next[columns.routes + threadIdx.x] += route_counts[threadIdx.x].sum();
      next[columns.tokens + threadIdx.x] += token_counts[threadIdx.x].sum();
    }
    if (live) {
      place += expert_counts[elected].number(same_expert);
      record_index += route_counts[local_rank].number(same_rank);
      token_index += token_counts[local_rank].number(same_rank_leads);
    }
    __syncthreads();

    const int slot = target.slot;
    if (route < end) {
      p.sources[route] =
          leads && local_rank != c.local_rank ? ~(token * c.slots_per_token + slot) : kNoSource;
    }
    if (live) {
      records[first_record[local_rank] + record_index] = {
          route,
          place,
          static_cast<uint32_t>(token_index),
          static_cast<uint32_t>(slot),
          static_cast<uint16_t>(local_expert),
          static_cast<uint16_t>(leads ? fanout : 0)};
    }
  }
  for (int i = threadIdx.x; i < kSlices * c.local_ranks; i += blockDim.x) {
    const int slice = i / c.local_ranks, local_rank = i % c.local_ranks;
    if (slice < slices.begin || slice >= slices.end) continue;
    c.at<int>(c.local_rank, c.region.by_slice)[local_rank * kSlices + slice] = by_slice[i];
  }
}

}  // namespace hybrid_ep
