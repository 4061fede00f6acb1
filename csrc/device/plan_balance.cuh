// Balancing, which comes before the rest of a balanced plan. Every rank of the node reads the same
// counts and chooses the same replicas. An expert's owner keeps its first rows, and each replica
// takes a run of the rest. Each sender then finds where those runs begin among its own routes, so
// that `recount_routes` can give every route its block. hybrid_ep/_cpu/balance.py makes the same
// choice.
#pragma once

#include "device/plan_sender.cuh"

namespace hybrid_ep {

// A replica, as it was chosen.
struct Choice {
  int first;        // of its expert's rows
  uint16_t expert;  // among the node's
  uint16_t slot;    // likewise: local rank * spare experts + its slot there
};

// The block's shared memory. The first two number the experts as a routing does: between nodes,
// apart for each source node.
struct BalanceScratch {
  int* all;         // [experts]: the node's routes. Before that, this rank's `Columns`.
  int* before;      // [experts]: those of lower local ranks
  int* kept;        // [the node's experts]: the rows that stay with the owner
  Choice* choices;  // [the node's slots]

  __device__ BalanceScratch(const PlanContext& c, int* words)
      : all(words),
        before(all + Columns(c).size),
        kept(before + c.experts),
        choices(reinterpret_cast<Choice*>(kept + c.experts / c.nodes)) {}

  static int bytes(const PlanContext& c, int spare_experts) {
    return (Columns(c).size + c.experts + c.experts / c.nodes) * sizeof(int) +
           c.local_ranks * spare_experts * sizeof(Choice);
  }
};

// What a plan with no replicas shows. It stands if the plan fails.
__device__ inline void list_own_experts(const BalanceParams& p) {
  const PlanContext& c = p.publish.context;
  const int own = c.local_experts(), first = (c.node * c.local_ranks + c.local_rank) * own;
  for (int i = threadIdx.x; i < own + p.replicas.spare_experts; i += blockDim.x) {
    p.expert_ids[i] = i < own ? first + i : -1;
    if (i >= own) p.replicas.borrowed[i - own] = -1;
  }
}

// The whole block adds up what the node's ranks have published.
__device__ inline void gather_counts(const PlanContext& c, const BalanceScratch& s) {
  const int own = c.local_experts();
  for (int i = threadIdx.x; i < c.experts; i += blockDim.x) s.all[i] = s.before[i] = 0;
  for (int i = threadIdx.x; i < c.experts / c.nodes; i += blockDim.x) s.kept[i] = 0;
  __syncthreads();
  constexpr int kInFlight = 4;
  const int num_counts = c.local_ranks * c.experts;
  for (int first = threadIdx.x; first < num_counts; first += kInFlight * kPlanThreads) {
    int loaded[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int i = first + k * kPlanThreads;
      loaded[k] =
          i < num_counts ? c.at<int>(i / c.experts, c.region.routed_counts)[i % c.experts] : 0;
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (!loaded[k]) continue;
      const int i = first + k * kPlanThreads, expert = i % c.experts;
      atomicAdd(&s.all[expert], loaded[k]);
      if (i / c.experts < c.local_rank) atomicAdd(&s.before[expert], loaded[k]);
      atomicAdd(&s.kept[expert / (c.nodes * own) * own + expert % own], loaded[k]);
    }
  }
  __syncthreads();
}

struct Largest {
  int value;
  int index;  // the lowest that has it
};

// A whole warp finds the largest of `value_of(i)` for i below `count`.
template <typename ValueOf>
__device__ Largest find_largest(int count, ValueOf value_of) {
  Largest mine{INT_MIN, INT_MAX};
#pragma unroll 1
  for (int i = lane_id(); i < count; i += 32) {
    if (const int value = value_of(i); value > mine.value) mine = {value, i};
  }
  const int value = __reduce_max_sync(kAllLanes, mine.value);
  return {value, __reduce_min_sync(kAllLanes, mine.value == value ? mine.index : INT_MAX)};
}

// One warp chooses the replicas, and returns their number.
//
// The fullest rank's largest expert fills the emptiest rank that has a free slot up to the mean,
// even if that leaves the donor below it. A donor has at least `least` rows over the mean, and a
// receiver ends with fewer. So the fullest rank never gains, and a donor has only its own rows.
//
// With a slot for each of a donor's experts, a pair stays together until the receiver is full. Each
// pair then settles one rank for good, so in the end no rank is over the mean.
__device__ inline int choose_replicas(const BalanceParams& p, const BalanceScratch& s) {
  __shared__ int loads[kMaxNodeSize];
  __shared__ uint16_t used[kMaxNodeSize];
  const PlanContext& c = p.publish.context;
  const int ranks = c.local_ranks, own = c.local_experts(), slots = p.replicas.spare_experts;
  int total = 0;
#pragma unroll 1
  for (int rank = 0; rank < ranks; ++rank) {
    int load = 0;
#pragma unroll 1
    for (int i = lane_id(); i < own; i += 32) load += s.kept[rank * own + i];
    total += load = __reduce_add_sync(kAllLanes, load);
    if (lane_id() == 0) loads[rank] = load, used[rank] = 0;
    if (lane_id() == 0 && rank == c.local_rank) *p.replicas.routed_rows = load;
  }
  __syncwarp();

  const int mean = ceil_div(total, ranks), least = max(1, p.min_replica_rows);
  const bool keeps_pairs = slots >= own && least == 1;
  for (int count = 0, donor = 0, receiver = 0, room = 0;; ++count) {
    if (!keeps_pairs || room <= 0) {
      const Largest fullest = find_largest(ranks, [&](int rank) { return loads[rank]; });
      const Largest emptiest = find_largest(
          ranks, [&](int rank) { return used[rank] < slots ? mean - loads[rank] : 0; });
      donor = fullest.index, receiver = emptiest.index, room = emptiest.value;
      if (room <= 0 || fullest.value - mean < least) return count;
    }
    const Largest largest = find_largest(own, [&](int i) { return s.kept[donor * own + i]; });
    const int rows = min(largest.value, max(room, least)), expert = donor * own + largest.index;
    if (rows < least) return count;
    room -= rows;
    // Every lane has read the counts by now.
    __syncwarp();
    if (lane_id() == 0) {
      s.kept[expert] -= rows, loads[donor] -= rows, loads[receiver] += rows;
      s.choices[count] = {s.kept[expert], static_cast<uint16_t>(expert),
                          static_cast<uint16_t>(receiver * slots + used[receiver]++)};
    }
    __syncwarp();
  }
}

// A whole warp finds this rank's route to an expert that has `earlier` such routes before it, or
// INT_MAX if there is none. `blocks` have counted the routes, and left their `Target`s.
__device__ inline int find_route(const PublishParams& p, int blocks, int expert, int earlier) {
  static_assert(kSlices == 32);
  const PlanContext& c = p.context;
  const int* const counts = c.at<int>(c.local_rank, c.region.block_counts) + expert;
  const int count = lane_id() < blocks ? counts[lane_id() * Columns(c).size] : 0;
  const int through = warp_prefix_sum(count);
  const int block = __popc(__ballot_sync(kAllLanes, through <= earlier));
  if (block == 32) return INT_MAX;
  earlier -= __shfl_sync(kAllLanes, through - count, block);

  const auto* const targets = reinterpret_cast<const Target*>(p.sources);
  const Range tokens = OwnSlices(p, block, blocks).tokens;
  const int end = tokens.end * p.routing.top_k;
#pragma unroll 1
  for (int first = tokens.begin * p.routing.top_k; first < end; first += 32 * 32) {
    uint32_t own = 0;
#pragma unroll 16
    for (int k = 0; k < 32; ++k) {
      const int route = first + 32 * k + lane_id();
      const Target target = targets[min(route, end - 1)];
      own |= uint32_t{route < end && target.live && target.expert == expert} << k;
    }
    // Lane k gets a bit for each match in the k-th run of 32 routes.
    uint32_t run = 0;
#pragma unroll 8
    for (int k = 0; k < 32; ++k) {
      const uint32_t lanes = __ballot_sync(kAllLanes, own >> k & 1);
      if (lane_id() == k) run = lanes;
    }
    const int ends = warp_prefix_sum(__popc(run));
    const int k = __popc(__ballot_sync(kAllLanes, ends <= earlier));
    earlier -= __shfl_sync(kAllLanes, k == 32 ? ends : ends - __popc(run), min(k, 31));
    if (k == 32) continue;
    const uint32_t through_lane = lanes_below() << 1 | 1;
    const int matches = __popc(__shfl_sync(kAllLanes, run, k) & through_lane);
    return first + 32 * k + __popc(__ballot_sync(kAllLanes, matches <= earlier));
  }
  return INT_MAX;
}

// The whole block lists the replicas by expert and first row, with a warp for each.
__device__ inline void list_replicas(const BalanceParams& p, const BalanceScratch& s, int count,
                                     int blocks) {
  const PlanContext& c = p.publish.context;
  const Replicas& out = p.replicas;
  const int own = c.local_experts(), node_experts = c.local_ranks * own;
  // From the last thread on, since the first warps have the replicas.
  for (int expert = blockDim.x - 1 - threadIdx.x; expert <= node_experts; expert += blockDim.x) {
    int earlier = 0;
    for (int i = 0; i < count; ++i) earlier += s.choices[i].expert < expert;
    out.first[expert] = earlier;
  }
#pragma unroll 1
  for (int i = warp_id(); i < count; i += kPlanThreads / 32) {
    const Choice choice = s.choices[i];
    int earlier = 0;
#pragma unroll 1
    for (int j = lane_id(); j < count; j += 32) {
      const Choice other = s.choices[j];
      earlier += other.expert == choice.expert ? j > i : other.expert < choice.expert;
    }
    earlier = __reduce_add_sync(kAllLanes, earlier);

    // Rows are ordered by source node, then by sender. So the first is some node's, from one
    // sender.
    int node = 0, expert = choice.expert / own * c.nodes * own + choice.expert % own;
    int row = choice.first;
    for (; node + 1 < c.nodes && row >= s.all[expert]; ++node, expert += own) row -= s.all[expert];
    row -= s.before[expert];
    const int route = row > 0 ? find_route(p.publish, blocks, expert, row) : 0;
    if (lane_id() != 0) continue;
    const int local_rank = choice.slot / out.spare_experts, slot = choice.slot % out.spare_experts;
    out.list[earlier] = {choice.expert % own, static_cast<int16_t>(local_rank),
                         static_cast<int16_t>(slot), node, route};
    if (local_rank != c.local_rank) continue;
    out.borrowed[slot] = choice.expert % own;
    p.expert_ids[own + slot] = c.node * node_experts + choice.expert;
  }
}

// Numbers a route's block of rows: at its expert's owner, or at a replica.
struct Balanced {
  const Replicas& replicas;
  const int nodes, blocks, own;
  const Divider by_own, by_nodes;

  __device__ Balanced(const PlanContext& c, const Replicas& replicas)
      : replicas(replicas),
        nodes(c.nodes),
        blocks(c.local_experts()),
        own(blocks - replicas.spare_experts),
        by_own(own),
        by_nodes(nodes) {}

  __device__ int operator()(int expert, int route) const {
    const int part = by_own(expert);
    int local_rank = by_nodes(part), block = expert - part * own;
    const int node = part - local_rank * nodes;
    const int* const first = replicas.first + local_rank * own + block;
#pragma unroll 1
    for (int i = first[0], end = first[1]; i < end; ++i) {
      const Replica replica = replicas.list[i];
      if (node < replica.node || (node == replica.node && route < replica.route)) break;
      local_rank = replica.local_rank, block = own + replica.slot;
    }
    return (local_rank * nodes + node) * blocks + block;
  }
};

// Turns the `Target`s that `count_routes` has left from experts into blocks, and counts those.
// `checked` has what it found of the routing: its `max_routes` and its `bad`.
__device__ inline void recount_routes(const PublishParams& p, const Replicas& replicas, int* counts,
                                      const int* checked) {
  const int found = threadIdx.x < 2 ? checked[threadIdx.x] : 0;
  const Balanced block_of(p.context, replicas);
  auto* const targets = reinterpret_cast<Target*>(p.sources);
  count_tokens(p, counts, [&](int token, TokenCounter counter) {
    const int end = (token + 1) * p.routing.top_k;
#pragma unroll 1
    for (int route = token * p.routing.top_k; route < end; ++route) {
      const Target target = targets[route];
      if (target.live) targets[route] = counter.add(block_of(target.expert, route));
    }
  });
  if (threadIdx.x < 2) counts[Columns(p.context).max_routes + threadIdx.x] = found;
  __syncthreads();
}

}  // namespace hybrid_ep
