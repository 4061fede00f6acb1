// The destination's second step in planning: turn the sources' records into the movers' tables.
#pragma once

#include "device/plan_destination.cuh"

namespace hybrid_ep {

// One source's records in one round. In one node, all of them.
struct Slice {
  Mark begin;
  Mark end;

  __device__ int visits() const { return end.visit - begin.visit; }
};

// The rows that no route fills: first the padding, then a static plan's unused rows.
__device__ inline void list_idle_rows(const FillParams& p, const Sizes& sizes, const Gap* gaps) {
  int* const padding = p.rows + sizes.entries;
  const int local_experts = p.context.local_experts();
  for (int expert = grid_warp_id(); expert < local_experts; expert += grid_warps()) {
    const Gap gap = gaps[expert];
#pragma unroll 1
    for (int i = lane_id(); i < gap.rows; i += 32) padding[gap.before + i] = gap.first_row + i;
  }
  const bool packed = p.room.expert_capacity < 0;
#pragma unroll 1
  for (int row = (packed ? sizes.rows : 0) + grid_thread_id(); row < p.room.rows;
       row += grid_threads()) {
    const Gap gap = gaps[packed ? local_experts - 1 : row / p.room.expert_capacity];
    if (row >= gap.first_row + gap.rows) padding[sizes.padding + row - gap.used] = row;
  }
}

// The row before which an expert's routes must lie, or be dropped.
__device__ inline int row_limit(const Room& room, int expert) {
  if (room.expert_capacity >= 0) return (expert + 1) * room.expert_capacity;
  return room.is_static() ? room.rows : INT_MAX;
}

// A thread for each record that the node has for this rank. The tables go round by round.
template <bool kRounds>
__device__ void fill_tables(const FillParams& p, const Handover& in) {
  __shared__ Source sources[kMaxNodeSize];
  __shared__ int first_entry[kMaxNodeSize];
  const PlanContext& c = p.context;
  const Sizes sizes = *in.sizes;
  if (threadIdx.x < c.ranks) sources[threadIdx.x] = in.sources[threadIdx.x];
  if (sizes.rows > p.space_for_rows || sizes.visits > p.space_for_visits) return;
  __syncthreads();
  if (threadIdx.x < c.ranks) {
    int before = 0;
    for (int turn = 0; turn < threadIdx.x; ++turn) before += sources[turn].records;
    first_entry[threadIdx.x] = before;
  }
  __syncthreads();

  const Mark* const marks = c.at<Mark>(c.rank, c.region.marks_seen);
  const int per_source = c.experts / c.ranks;
  for (int i = grid_thread_id(); i < sizes.entries; i += grid_threads()) {
    int turn = 0;
    for (int step = 1 << (31 - __clz(c.ranks)); step > 0; step /= 2) {
      if (turn + step < c.ranks && first_entry[turn + step] <= i) turn += step;
    }
    const int rank = source_rank(c, turn), index = i - first_entry[turn];
    const bool own = rank == c.rank;
    const Record record = c.at<Record>(rank, c.region.records)[sources[turn].first_record + index];
    const int token = record.route / sources[turn].width;
    const int round = kRounds ? token / c.span() : 0;
    const auto slice = [&](int of) -> Slice {
      if (kRounds) return {marks[round * c.ranks + of], marks[(round + 1) * c.ranks + of]};
      return {{0, 0}, {sources[of].records, sources[of].visits}};
    };

    int entry = kRounds ? index : i;
#pragma unroll 2
    for (int other = 0; kRounds && other < c.ranks; ++other) {
      if (other != turn)
        entry += other < turn ? slice(other).end.record : slice(other).begin.record;
    }
    int row = in.first_rows[rank * per_source + record.expert] + record.place;
    const int expert = kRounds ? record.expert % c.local_experts() : record.expert;
    if (row >= row_limit(p.room, expert)) row = kNoTerm;
    p.rows[entry] = row;
    // A relay's own probs lie in its bank, like everyone's.
    p.origins[entry] =
        own && !kRounds ? Origin{kLocal, p.cells[record.route]} : Origin{rank, record.route};
    if (own) p.terms[record.route] = row;
    // No peer will push this route's zero gradient.
    if (own && !kRounds && row == kNoTerm) p.cells[record.route] = -1;
    if (!record.fanout) continue;

    // Deal the sources' visits out in turn. In plain order one link at a time would carry it all.
    const int visit = record.visit - slice(turn).begin.visit;
    const auto dealt_before = [&](int other) {
      return slice(other).begin.visit + min(slice(other).visits(), visit + (other < turn));
    };
    int position = 0;
#pragma unroll 2
    for (int other = 0; other < c.ranks; ++other) position += dealt_before(other);
    p.pulls[position] = {entry, record.fanout, own ? kLocal : rank, token};
    if (!own) {
      const int slot = token * c.slots_per_token + static_cast<int>(record.slot);
      const int own_before = dealt_before(c.ranks - 1);
      p.pushes[position - own_before] = Item{entry, record.fanout, rank, slot};
    }
  }

  list_idle_rows(p, sizes, in.gaps);
}

}  // namespace hybrid_ep
