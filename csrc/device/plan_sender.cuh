// The source's half of planning: a stable counting sort of its routes, in two steps.
#pragma once

#include "device/routing.cuh"
#include "device/warp.cuh"
#include "kernels/plan.h"

namespace hybrid_ep {

// What the first step tells the second about a route.
struct alignas(4) Target {
  uint32_t expert : 14;
  uint32_t rank : 8;
  uint32_t slot : 8;   // if it leads: how many other ranks the token's earlier routes go to
  uint32_t leads : 1;  // it is the token's first route to that rank
  uint32_t live : 1;
};
static_assert(sizeof(Target) == sizeof(int));

// Where each count lies in a block's row of `block_counts`, and in its shared memory.
struct Columns {
  int routes;  // + rank: routes to that rank. Before these, routes to each expert.
  int visits;  // + rank: tokens to that rank
  int widest;  // the most routes of one token
  int bad;     // INT_MAX - the first cell with an id out of range, so that 0 is "none"
  int size;

  __host__ __device__ explicit Columns(const PlanContext& c)
      : routes(c.experts),
        visits(routes + c.ranks),
        widest(visits + c.ranks),
        bad(widest + 1),
        size(bad + 1) {}
};

// A thread for each token: checks its routes, writes them in one form, and counts them.
// `counts` is in shared memory.
__device__ inline void count_routes(const PublishParams& p, int* counts, Target* targets) {
  const PlanContext& c = p.context;
  const Columns columns(c);
  for (int i = threadIdx.x; i < columns.size; i += blockDim.x) counts[i] = 0;
  __syncthreads();

  const Divider by_rank(c.experts / c.ranks);
  const BlockShare share(p.routing.tokens);
  for (int token = share.begin + threadIdx.x; token < share.end; token += blockDim.x) {
    const int first_route = token * p.routing.width;
    BitSet visited;
    uint32_t slots = 0;
    const auto keep = [&](int route, uint32_t expert, int cell) {
      const uint32_t rank = by_rank(expert);
      const bool leads = visited.add(rank);
      targets[first_route + route] = {expert, rank, slots, leads, true};
      slots += leads && rank != c.rank;
      p.cells[first_route + route] = cell;
      atomicAdd(&counts[expert], 1);
      atomicAdd(&counts[columns.routes + rank], 1);
      if (leads) atomicAdd(&counts[columns.visits + rank], 1);
    };
    int routes = read_token(p.routing, c.experts, token, &counts[columns.widest],
                            &counts[columns.bad], keep);
    for (; routes < p.routing.width; ++routes) {
      targets[first_route + routes] = {};
      p.cells[first_route + routes] = -1;
    }
  }
  __syncthreads();
}

// By the whole block: where each destination's records start.
__device__ inline void find_first_records(const PlanContext& c, const int* routes_to,
                                          int* first_record) {
  if (threadIdx.x <= c.ranks) {
    int before = 0;
#pragma unroll 1
    for (int rank = 0; rank < threadIdx.x; ++rank) before += routes_to[rank];
    first_record[threadIdx.x] = before;
  }
  __syncthreads();
}

// Sets `next` to what the first `earlier` of so many blocks counted, and finds the first records.
__device__ inline void start_counters(const PlanContext& c, int earlier, int blocks, int* next,
                                      int* first_record) {
  const int* const block_counts = c.at<int>(c.rank, c.region.block_counts);
  __shared__ int routes_to[kMaxNodeSize];
  const Columns columns(c);
  for (int i = threadIdx.x; i < columns.size; i += blockDim.x) next[i] = 0;
  if (threadIdx.x < kMaxNodeSize) routes_to[threadIdx.x] = 0;
  __syncthreads();
  const int cells = blocks * columns.size;
  constexpr int kInFlight = 4;
  for (int first = threadIdx.x; first < cells; first += kInFlight * kPlanThreads) {
    int loaded[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int i = first + k * kPlanThreads;
      loaded[k] = i < cells ? block_counts[i] : 0;
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (!loaded[k]) continue;
      const int i = first + k * kPlanThreads, block = i / columns.size, column = i % columns.size;
      if (column >= columns.widest) {
        atomicMax(&next[column], loaded[k]);
        continue;
      }
      if (block < earlier) atomicAdd(&next[column], loaded[k]);
      if (column >= columns.routes && column < columns.visits) {
        atomicAdd(&routes_to[column - columns.routes], loaded[k]);
      }
    }
  }
  __syncthreads();
  find_first_records(c, routes_to, first_record);
}

// By a block whose counters have reached the totals.
__device__ inline void write_summary(const PublishParams& p, const int* totals,
                                     const int* first_record) {
  const PlanContext& c = p.context;
  const Columns columns(c);
  Summary& summary = *c.at<Summary>(c.rank, c.region.summary);
  int* const expert_counts = c.at<int>(c.rank, c.region.expert_counts);
  for (int i = threadIdx.x; i < c.experts; i += blockDim.x) expert_counts[i] = totals[i];
  if (threadIdx.x <= c.ranks) summary.first_record[threadIdx.x] = first_record[threadIdx.x];
  if (threadIdx.x < c.ranks) summary.visits[threadIdx.x] = totals[columns.visits + threadIdx.x];
  if (threadIdx.x == 0) {
    summary.demand = demand_of(p.routing, c.rank, totals[columns.widest], totals[columns.bad]);
    summary.width = p.routing.width;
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

// How many threads of each warp have one key. From it a thread gets its number among them all.
struct Tally {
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

// A thread for each route: numbers it within its expert and its destination, and writes its record.
// `next` has the block's first numbers, in shared memory.
__device__ inline void sort_routes(const PublishParams& p, int* next, const int* first_record,
                                   const Target* targets) {
  __shared__ Tally expert_tallies[kPlanThreads], route_tallies[kMaxNodeSize],
      visit_tallies[kMaxNodeSize];
  const PlanContext& c = p.context;
  const Columns columns(c);
  Record* const records = c.at<Record>(c.rank, c.region.records);
  const BlockShare share(p.routing.tokens);
  const int width = p.routing.width;
  const int end = share.end * width, local_experts = c.experts / c.ranks;
  for (int first = share.begin * width; first < end; first += kPlanThreads) {
    const int route = first + threadIdx.x, token = route / width;
    const Target target = route < end ? targets[route] : Target{};
    const bool live = target.live, leads = target.leads;
    const int rank = target.rank, expert = target.expert;

    const uint32_t same_rank = lanes_with_same(rank, c.ranks, __ballot_sync(kAllLanes, live));
    const uint32_t same_rank_leads = same_rank & __ballot_sync(kAllLanes, leads);
    const int local_expert = expert - rank * local_experts;
    const uint32_t same_expert = lanes_with_same(local_expert, local_experts, same_rank);

    // The token's routes from this one on lie in the lanes above, and then beyond this warp.
    const int left = (token + 1) * width - route;
    int fanout = __popc(same_rank >> lane_id() & __funnelshift_lc(~0u, 0u, left));
#pragma unroll 1
    for (int ahead = 32 - lane_id(); leads && ahead < left; ++ahead) {
      const Target other = targets[route + ahead];
      fanout += other.live && other.rank == rank;
    }

    // Where this batch's numbers start.
    int place = live ? next[expert] : 0;
    int position = live ? next[columns.routes + rank] : 0;
    int visit = live ? next[columns.visits + rank] : 0;
    expert_tallies[threadIdx.x] = {};
    if (threadIdx.x < c.ranks) route_tallies[threadIdx.x] = visit_tallies[threadIdx.x] = {};
    __syncthreads();
    // There is no room for a tally for every expert, so an expert's threads elect one of their own
    // and use its. The expert's counter, already read, is the ballot box.
    if (live && !(same_expert & lanes_below()))
      atomicMin(&next[expert], ~static_cast<int>(threadIdx.x));
    if (live) route_tallies[rank].enter(same_rank);
    if (leads) visit_tallies[rank].enter(same_rank_leads);
    __syncthreads();
    const int elected = live ? ~next[expert] : -1;
    if (live) expert_tallies[elected].enter(same_expert);
    __syncthreads();
    if (elected == threadIdx.x) next[expert] = place + expert_tallies[elected].sum();
    if (threadIdx.x < c.ranks) {
      next[columns.routes + threadIdx.x] += route_tallies[threadIdx.x].sum();
      next[columns.visits + threadIdx.x] += visit_tallies[threadIdx.x].sum();
    }
    if (live) {
      place += expert_tallies[elected].number(same_expert);
      position += route_tallies[rank].number(same_rank);
      visit += visit_tallies[rank].number(same_rank_leads);
    }
    __syncthreads();

    const int slot = target.slot;
    if (route < end) {
      p.terms[route] = leads && rank != c.rank ? ~(token * c.slots_per_token + slot) : kNoTerm;
    }
    if (live) {
      records[first_record[rank] + position] = {route,
                                                place,
                                                static_cast<uint32_t>(visit),
                                                static_cast<uint32_t>(slot),
                                                static_cast<uint16_t>(local_expert),
                                                static_cast<uint16_t>(leads ? fanout : 0)};
    }
  }
  if (blockIdx.x == gridDim.x - 1) write_summary(p, next, first_record);
}

}  // namespace hybrid_ep
