// The destination's first planning step: one block reads the senders' counts and lays out rows.
#pragma once

#include "device/history.cuh"
#include "device/ptx.cuh"
#include "device/warp.cuh"
#include "kernels/plan.h"

namespace hybrid_ep {

// What `count_rows` leaves for `fill_tables`: in the window, or within one launch in shared memory.
struct Handover {
  Sizes* sizes;             // [1]
  PeerRoutes* peer_routes;  // [senders]
  int* first_rows;          // [local_ranks, nodes, local experts]
  Gap* gaps;                // [local experts]
};

// Senders are numbered from the next local rank on, so that no two ranks start on the same link.
__device__ inline int sender_local_rank(const PlanContext& c, int sender) {
  const int local_rank = c.local_rank + 1 + sender;
  return local_rank < c.local_ranks ? local_rank : local_rank - c.local_ranks;
}

struct Totals {
  // Over the senders' summaries.
  int tokens_wanted;
  int top_k_wanted;
  int bad_rank;
  int entries;
  int tokens_received;
  // Over the local experts.
  int num_rows;  // with padding, before a static plan's total capacity cuts it
  int padding;
  int dropped;  // routes that found no room

  __device__ int used(const RowLayout& row_layout) const {
    return row_layout.is_static() ? min(num_rows, row_layout.num_rows) : num_rows;
  }
};

__device__ inline void write_host_count(const HostCounts& host_counts, int word, uint32_t value) {
  store_relaxed(host_counts.words + word, uint64_t{host_counts.sequence} << 32 | value);
}

// A thread for each sender reads that sender's summary, and adds it to the totals.
__device__ inline PeerRoutes read_summary(const PlanContext& c, int sender, Totals& totals) {
  const int local_rank = sender_local_rank(c, sender);
  const Summary& summary = *c.at<Summary>(local_rank, c.region.summary);
  const int first = summary.first_record[c.local_rank];
  const PeerRoutes routes{first, summary.first_record[c.local_rank + 1] - first, summary.top_k,
                          summary.slice_tokens};
  const int tokens_received = summary.tokens_sent[c.local_rank];
  const RequiredSize required = summary.required;
  atomicMin(&totals.bad_rank, required.bad_rank);
  atomicMax(&totals.tokens_wanted, required.tokens);
  atomicMax(&totals.top_k_wanted, required.top_k);
  atomicAdd(&totals.entries, routes.records);
  atomicAdd(&totals.tokens_received, tokens_received);
  return routes;
}

// The whole block copies the forwarders' marks for this rank, and sums them to the rounds' bounds.
__device__ inline void read_marks(const PlanContext& c, const Bounds& bounds) {
  Mark* const seen = c.at<Mark>(c.local_rank, c.region.marks_seen);
  const int count = c.rounds + 1;
  for (int i = threadIdx.x; i < count * c.local_ranks; i += blockDim.x) {
    const int sender = i / count, round = i % count;
    const Mark* const theirs = c.at<Mark>(sender_local_rank(c, sender), c.region.marks);
    seen[round * c.local_ranks + sender] = theirs[c.local_rank * count + round];
  }
  __syncthreads();
  for (int round = threadIdx.x; round < count; round += blockDim.x) {
    const Mark* const marks = seen + round * c.local_ranks;
    int entry = 0, pull = 0;
    for (int sender = 0; sender < c.local_ranks; ++sender)
      entry += marks[sender].record, pull += marks[sender].token_index;
    bounds.entries[round] = entry;
    bounds.pulls[round] = pull;
    bounds.pushes[round] = pull - marks[c.local_ranks - 1].token_index;
  }
}

// A warp for each sender finds where its slices start among the tokens that it sends here. `starts`
// is [senders, kSlices + 1], in shared memory.
__device__ inline void read_slices(const PlanContext& c, int* starts) {
  // From the middle warp on, since those at both ends have other remote loads to make.
  for (int sender = (warp_id() + 16) % 32; sender < c.local_ranks; sender += 32) {
    const int* const theirs = c.at<int>(sender_local_rank(c, sender), c.region.by_slice);
    int* const mine = starts + sender * (kSlices + 1);
    mine[lane_id() + 1] = warp_prefix_sum(theirs[c.local_rank * kSlices + lane_id()]);
    if (lane_id() == 0) mine[0] = 0;
  }
}

// A thread for each local expert places its rows. `counts` is [senders, nodes, local experts].
__device__ inline void lay_out_experts(const CountParams& p, const int* counts, const Handover& out,
                                       Totals& totals) {
  __shared__ int warp_rows[32], warp_padding[32];
  const PlanContext& c = p.context;
  const RowLayout& row_layout = p.row_layout;
  const int local_experts = c.local_experts(), per_sender = c.nodes * local_experts;
  const int capacity = row_layout.is_static() ? row_layout.num_rows : INT_MAX;
  for (int first = 0, earlier_padding = 0; first < local_experts; first += blockDim.x) {
    const int expert = first + threadIdx.x;
    const bool warp_is_busy = expert - lane_id() < local_experts;
    int wanted = 0, real = 0, padded = 0, end = totals.num_rows, padding_before = earlier_padding;
    if (warp_is_busy) {
#pragma unroll 1
      for (int i = expert; expert < local_experts && i < c.experts; i += local_experts)
        wanted += counts[i];
      real = row_layout.expert_capacity < 0 ? wanted : min(wanted, row_layout.expert_capacity);
      padded = round_up(real, row_layout.pad_multiple);
      const int num_rows = warp_prefix_sum(padded), padding = warp_prefix_sum(padded - real);
      if (lane_id() == 31) warp_rows[warp_id()] = num_rows, warp_padding[warp_id()] = padding;
      end += num_rows, padding_before += padding - (padded - real);
    }
    __syncthreads();
    if (warp_is_busy) {
      const bool before = lane_id() < warp_id();
      end += __reduce_add_sync(kAllLanes, before ? warp_rows[lane_id()] : 0);
      padding_before += __reduce_add_sync(kAllLanes, before ? warp_padding[lane_id()] : 0);
    }
    if (expert < local_experts) {
      if (expert == local_experts - 1 || threadIdx.x == blockDim.x - 1) totals.num_rows = end;
      // The capacity is a multiple of the padding, so an expert that it cuts has none left.
      const int used = min(end, capacity), packed_start = min(end - padded, capacity);
      padded = used - packed_start, real = min(real, padded);
      const bool packed = row_layout.expert_capacity < 0;
      const int start = packed ? packed_start : expert * row_layout.expert_capacity;
      if (padded > real) atomicAdd(&totals.padding, padded - real);
      if (real < wanted) atomicAdd(&totals.dropped, wanted - real);
      if (p.host_counts.words) write_host_count(p.host_counts, kHostCountsWords + expert, padded);
      p.tokens_per_expert[expert] = real;
      p.padded_tokens_per_expert[expert] = padded;
      p.expert_offsets[expert] = packed ? used : start + row_layout.expert_capacity;
      out.gaps[expert] = {start + real, padded - real, padding_before, used};
      // An expert's rows are ordered by their tokens' rank in the group.
#pragma unroll 1
      for (int node = 0, row = start; node < c.nodes; ++node) {
#pragma unroll 1
        for (int i = node * local_experts + expert; i < c.experts; i += per_sender) {
          out.first_rows[i] = row;
          row += counts[i];
        }
      }
    }
    __syncthreads();
    earlier_padding = totals.padding;
  }
}

// Writes an exact plan's totals for the host, which is polling them.
__device__ inline void write_host_counts(const CountParams& p, const Totals& totals) {
  const PlanContext& c = p.context;
  const bool bad = totals.bad_rank != kNoRank;
  const int64_t bad_id =
      bad ? c.at<Summary>(totals.bad_rank % c.local_ranks, c.region.summary)->required.bad_id : 0;
  // Orders the rounds' sizes, which an earlier kernel wrote for the host, before these words.
  if (c.rounds) __threadfence_system();
  write_host_count(p.host_counts, kTokensWanted, totals.tokens_wanted);
  write_host_count(p.host_counts, kTopKWanted, totals.top_k_wanted);
  write_host_count(p.host_counts, kBadRank, bad ? totals.bad_rank : -1);
  write_host_count(p.host_counts, kBadIdLow, bad_id);
  write_host_count(p.host_counts, kBadIdHigh, bad_id >> 32);
  write_host_count(p.host_counts, kNumRows, totals.num_rows);
  write_host_count(p.host_counts, kTokensReceived, totals.tokens_received);
}

// A static plan has no waiting host, so it records only whether anything was dropped, and why.
__device__ inline void write_overflow(const CountParams& p, const Totals& totals) {
  const PlanContext& c = p.context;
  const RequiredSize own = c.at<Summary>(c.local_rank, c.region.summary)->required;
  if (own.bad_rank != kNoRank) p.misrouting->bad_id = own.bad_id;
  if (own.top_k > c.top_k) p.misrouting->top_k = own.top_k;
  *p.overflowed = totals.dropped || own.bad_rank != kNoRank || own.top_k > c.top_k;
}

// Runs in one block. `counts` is shared memory, with an element for each expert of the group. The
// remote loads of `meanwhile()` overlap its own.
template <typename Meanwhile>
__device__ const Totals& count_rows(const CountParams& p, int* counts, const Handover& out,
                                    Meanwhile meanwhile) {
  __shared__ Totals totals;
  const PlanContext& c = p.context;
  if (threadIdx.x == 0) totals = {0, 0, kNoRank};
  __syncthreads();

  // The last warps read the summaries, so that these remote loads overlap those of the counts.
  const int sender = blockDim.x - 1 - threadIdx.x;
  if (sender < c.local_ranks) out.peer_routes[sender] = read_summary(c, sender, totals);
  const int per_sender = c.experts / c.local_ranks;
#pragma unroll 2
  for (int i = threadIdx.x; i < c.experts; i += blockDim.x) {
    const int* const theirs = c.at<int>(i / per_sender, c.region.expert_counts);
    counts[i] = theirs[c.local_rank * per_sender + i % per_sender];
  }
  meanwhile();
  __syncthreads();
  lay_out_experts(p, counts, out, totals);

  if (threadIdx.x == 0) {
    if (!p.row_layout.is_static()) write_host_counts(p, totals);
    *out.sizes = {totals.used(p.row_layout), totals.entries, totals.tokens_received,
                  totals.padding};
  }
  return totals;
}

// What only later kernels and the statistics need. One thread writes it, of a warp that a small
// batch leaves idle.
__device__ inline void record_plan(const CountParams& p, const Totals& totals) {
  if (threadIdx.x != kPlanThreads - 3 * 32) return;
  const PlanContext& c = p.context;
  const bool is_static = p.row_layout.is_static();
  const int used = totals.used(p.row_layout);
  if (is_static) write_overflow(p, totals);
  *p.identity = c.alone() ? 0 : c.at<Control>(c.local_rank, 0)->epoch;
  const Bounds& bounds = p.bounds;
  if (!c.rounds) bounds.entries[0] = 0, bounds.entries[1] = totals.entries;
  *bounds.most_tokens = totals.tokens_wanted;
  const int first_unused = totals.entries + totals.padding;
  bounds.idle[0] = totals.entries;
  bounds.idle[1] = first_unused;
  bounds.idle[2] = first_unused + (is_static ? p.row_layout.num_rows - used : 0);
  bounds.idle[3] = used - totals.padding;
  atomicAdd(&c.counters->calls, Counter{1});
  if (totals.dropped) atomicAdd(&c.counters->rows_dropped, static_cast<Counter>(totals.dropped));
  if (p.history) record_call(*p.history, *c.counters);
}

// Replaces `count_rows` after a failure, since a static plan's caller goes on to use the counts.
__device__ inline void count_nothing(const CountParams& p) {
  for (int i = threadIdx.x; i < p.context.local_experts(); i += blockDim.x) {
    p.tokens_per_expert[i] = p.padded_tokens_per_expert[i] = p.expert_offsets[i] = 0;
  }
  if (threadIdx.x != 0) return;
  p.bounds.idle[3] = 0;
  if (p.overflowed) *p.overflowed = false;
}

}  // namespace hybrid_ep
