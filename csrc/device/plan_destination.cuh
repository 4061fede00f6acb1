// The destination's first step in planning: one block reads the sources' counts, and lays out the
// rows.
#pragma once

#include "device/ptx.cuh"
#include "device/warp.cuh"
#include "kernels/barrier.h"
#include "kernels/plan.h"

namespace hybrid_ep {

// What `count_rows` leaves for `fill_tables`: in the window, or within one launch in shared memory.
struct Handover {
  Sizes* sizes;
  Source* sources;
  int* first_rows;
  Gap* gaps;
};

// Sources in the order of `Source`: rotated, so that no two ranks start on the same link.
__device__ inline int source_rank(const PlanContext& c, int turn) {
  const int rank = c.rank + 1 + turn;
  return rank < c.ranks ? rank : rank - c.ranks;
}

struct Totals {
  // Of the sources' summaries.
  int tokens_wanted;
  int width_wanted;
  int bad_rank;
  int entries;
  int visits;
  int remote_visits;
  // Of the local experts.
  int rows;  // with padding, as if there were no capacity for all together
  int padding;
  int dropped;  // nonzero if any
};

__device__ inline void tell(const News& news, int word, uint32_t value) {
  store_relaxed(news.words + word, uint64_t{news.ticket} << 32 | value);
}

// A thread for each source.
__device__ inline Source read_summary(const PlanContext& c, int turn, Totals& totals) {
  const int rank = source_rank(c, turn);
  const Summary& summary = *c.at<Summary>(rank, c.region.summary);
  const int first = summary.first_record[c.rank];
  const Source source{first, summary.first_record[c.rank + 1] - first, summary.visits[c.rank],
                      summary.width};
  const Demand demand = summary.demand;
  atomicMin(&totals.bad_rank, demand.bad_rank);
  atomicMax(&totals.tokens_wanted, demand.tokens);
  atomicMax(&totals.width_wanted, demand.width);
  atomicAdd(&totals.entries, source.records);
  atomicAdd(&totals.visits, source.visits);
  if (rank != c.rank) atomicAdd(&totals.remote_visits, source.visits);
  return source;
}

// By the whole block: copies the relays' marks for this rank. Their sums are the rounds' bounds.
__device__ inline void read_marks(const PlanContext& c, const Bounds& bounds) {
  Mark* const seen = c.at<Mark>(c.rank, c.region.marks_seen);
  const int count = c.rounds + 1;
  for (int i = threadIdx.x; i < count * c.ranks; i += blockDim.x) {
    const int turn = i / count, round = i % count;
    const Mark* const theirs = c.at<Mark>(source_rank(c, turn), c.region.marks);
    seen[round * c.ranks + turn] = theirs[c.rank * count + round];
  }
  __syncthreads();
  for (int round = threadIdx.x; round < count; round += blockDim.x) {
    const Mark* const marks = seen + round * c.ranks;
    int entry = 0, pull = 0;
    for (int turn = 0; turn < c.ranks; ++turn)
      entry += marks[turn].record, pull += marks[turn].visit;
    bounds.entries[round] = entry;
    bounds.pulls[round] = pull;
    bounds.pushes[round] = pull - marks[c.ranks - 1].visit;
  }
}

// A thread for each local expert. `counts` is [source][the token's node][local expert].
__device__ inline void lay_out_experts(const CountParams& p, const int* counts, const Handover& out,
                                       Totals& totals) {
  __shared__ int warp_rows[32], warp_padding[32];
  const PlanContext& c = p.context;
  const Room& room = p.room;
  const int local_experts = c.local_experts(), per_source = c.nodes * local_experts;
  const int capacity = room.is_static() ? room.rows : INT_MAX;
  for (int first = 0, earlier_padding = 0; first < local_experts; first += blockDim.x) {
    const int expert = first + threadIdx.x;
    const bool warp_is_busy = expert - lane_id() < local_experts;
    int wanted = 0, real = 0, padded = 0, end = totals.rows, padding_before = earlier_padding;
    if (warp_is_busy) {
#pragma unroll 1
      for (int i = expert; expert < local_experts && i < c.experts; i += local_experts)
        wanted += counts[i];
      real = room.expert_capacity < 0 ? wanted : min(wanted, room.expert_capacity);
      padded = round_up(real, room.pad_multiple);
      const int rows = warp_prefix_sum(padded), padding = warp_prefix_sum(padded - real);
      if (lane_id() == 31) warp_rows[warp_id()] = rows, warp_padding[warp_id()] = padding;
      end += rows, padding_before += padding - (padded - real);
    }
    __syncthreads();
    if (warp_is_busy) {
      const bool before = lane_id() < warp_id();
      end += __reduce_add_sync(kAllLanes, before ? warp_rows[lane_id()] : 0);
      padding_before += __reduce_add_sync(kAllLanes, before ? warp_padding[lane_id()] : 0);
    }
    if (expert < local_experts) {
      if (expert == local_experts - 1 || threadIdx.x == blockDim.x - 1) totals.rows = end;
      // The capacity is a multiple of the padding, so an expert that it cuts has none left.
      const int used = min(end, capacity), packed_start = min(end - padded, capacity);
      padded = used - packed_start, real = min(real, padded);
      const bool packed = room.expert_capacity < 0;
      const int start = packed ? packed_start : expert * room.expert_capacity;
      if (padded > real) atomicAdd(&totals.padding, padded - real);
      if (real < wanted) atomicOr(&totals.dropped, 1);
      if (p.news.words) tell(p.news, kNewsWords + expert, padded);
      p.tokens_per_expert[expert] = real;
      p.padded_tokens_per_expert[expert] = padded;
      p.expert_offsets[expert] = packed ? used : start + room.expert_capacity;
      out.gaps[expert] = {start + real, padded - real, padding_before, used};
      // In the order of the group's ranks.
#pragma unroll 1
      for (int node = 0, row = start; node < c.nodes; ++node) {
#pragma unroll 1
        for (int i = node * local_experts + expert; i < c.experts; i += per_source) {
          out.first_rows[i] = row;
          row += counts[i];
        }
      }
    }
    __syncthreads();
    earlier_padding = totals.padding;
  }
}

// For the host, which is waiting.
__device__ inline void write_news(const CountParams& p, const Totals& totals) {
  const PlanContext& c = p.context;
  const bool bad = totals.bad_rank != kNoRank;
  const int64_t bad_id =
      bad ? c.at<Summary>(totals.bad_rank % c.ranks, c.region.summary)->demand.bad_id : 0;
  // Orders the rounds' sizes, which an earlier kernel wrote for the host, before these words.
  if (c.rounds) __threadfence_system();
  tell(p.news, kTokensWanted, totals.tokens_wanted);
  tell(p.news, kWidthWanted, totals.width_wanted);
  tell(p.news, kBadRank, bad ? totals.bad_rank : -1);
  tell(p.news, kBadIdLow, bad_id);
  tell(p.news, kBadIdHigh, bad_id >> 32);
  tell(p.news, kRows, totals.rows);
  tell(p.news, kVisits, totals.visits);
}

// In its place, for a static plan.
__device__ inline void write_overflow(const CountParams& p, const Totals& totals) {
  const PlanContext& c = p.context;
  const Demand own = c.at<Summary>(c.rank, c.region.summary)->demand;
  if (own.bad_rank != kNoRank) p.misrouting->bad_id = own.bad_id;
  if (own.width > c.top_k) p.misrouting->width = own.width;
  *p.overflowed = totals.dropped || own.bad_rank != kNoRank || own.width > c.top_k;
}

// By one block. `counts` is shared memory, with an element for each expert of the group.
__device__ inline void count_rows(const CountParams& p, int* counts, const Handover& out) {
  __shared__ Totals totals;
  const PlanContext& c = p.context;
  if (threadIdx.x == 0) totals = {0, 0, kNoRank};
  __syncthreads();

  // The last warps, so that these remote loads overlap those of the counts.
  const int turn = blockDim.x - 1 - threadIdx.x;
  if (turn < c.ranks) out.sources[turn] = read_summary(c, turn, totals);
  const int per_source = c.experts / c.ranks;
#pragma unroll 2
  for (int i = threadIdx.x; i < c.experts; i += blockDim.x) {
    const int* const theirs = c.at<int>(i / per_source, c.region.expert_counts);
    counts[i] = theirs[c.rank * per_source + i % per_source];
  }
  if (c.rounds) read_marks(c, p.bounds);
  __syncthreads();
  lay_out_experts(p, counts, out, totals);

  if (threadIdx.x != 0) return;
  const bool is_static = p.room.is_static();
  is_static ? write_overflow(p, totals) : write_news(p, totals);
  const int used = is_static ? min(totals.rows, p.room.rows) : totals.rows;
  *out.sizes = {used, totals.entries, totals.visits, totals.padding};
  *p.identity = c.alone() ? 0 : c.at<Control>(c.rank, 0)->epoch;
  const Bounds& bounds = p.bounds;
  if (!c.rounds) {
    bounds.entries[0] = bounds.pulls[0] = bounds.pushes[0] = 0;
    bounds.entries[1] = totals.entries;
    bounds.pulls[1] = totals.visits;
    bounds.pushes[1] = totals.remote_visits;
  }
  const int first_unused = totals.entries + totals.padding;
  bounds.idle[0] = totals.entries;
  bounds.idle[1] = first_unused;
  bounds.idle[2] = first_unused + (is_static ? p.room.rows - used : 0);
  bounds.idle[3] = used - totals.padding;
  atomicAdd(&p.counters->calls, Counter{1});
}

// In place of `count_rows` after a failure, which a static plan's caller does not hear of at once.
__device__ inline void count_nothing(const CountParams& p) {
  for (int i = threadIdx.x; i < p.context.local_experts(); i += blockDim.x) {
    p.tokens_per_expert[i] = p.padded_tokens_per_expert[i] = p.expert_offsets[i] = 0;
  }
  for (int round = threadIdx.x; round <= max(1, p.context.rounds); round += blockDim.x) {
    p.bounds.pulls[round] = p.bounds.pushes[round] = 0;
  }
  if (threadIdx.x != 0) return;
  p.bounds.idle[3] = 0;
  if (p.overflowed) *p.overflowed = false;
}

}  // namespace hybrid_ep
