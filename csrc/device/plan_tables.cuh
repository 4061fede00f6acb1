// The destination's second planning step: it turns the senders' records into the movers' tables.
#pragma once

#include "device/plan_destination.cuh"

namespace hybrid_ep {

// One sender's records in one round. In a group of one node, its tokens in one slice.
struct Part {
  Mark begin;
  Mark end;

  __device__ int num_tokens() const { return end.token_index - begin.token_index; }
};

// Lists the rows that no route fills: first the padding, then a static plan's unused rows.
__device__ inline void list_idle_rows(const FillParams& p, const Sizes& sizes, const Gap* gaps) {
  int* const padding = p.row_indices + sizes.entries;
  const int local_experts = p.context.local_experts();
  for (int expert = grid_warp_id(); expert < local_experts; expert += grid_warps()) {
    const Gap gap = gaps[expert];
#pragma unroll 1
    for (int i = lane_id(); i < gap.num_rows; i += 32) padding[gap.before + i] = gap.first_row + i;
  }
  const bool packed = p.row_layout.expert_capacity < 0;
#pragma unroll 1
  for (int row = (packed ? sizes.num_rows : 0) + grid_thread_id(); row < p.row_layout.num_rows;
       row += grid_threads()) {
    const Gap gap = gaps[packed ? local_experts - 1 : row / p.row_layout.expert_capacity];
    if (row >= gap.first_row + gap.num_rows) padding[sizes.padding + row - gap.used] = row;
  }
}

// The end of an expert's rows. A route whose row would be at or past it is dropped.
__device__ inline int row_limit(const RowLayout& row_layout, int expert) {
  if (row_layout.expert_capacity >= 0) return (expert + 1) * row_layout.expert_capacity;
  return row_layout.is_static() ? row_layout.num_rows : INT_MAX;
}

// A thread for each slice adds up where it starts for each sender.
__device__ inline void write_slice_bounds(const FillParams& p, const int* starts) {
  const int slice = blockDim.x - 1 - threadIdx.x, senders = p.context.local_ranks;
  if (blockIdx.x != 0 || slice > kSlices) return;
  int start = 0;
#pragma unroll 2
  for (int sender = 0; sender < senders; ++sender) start += starts[sender * (kSlices + 1) + slice];
  p.bounds.pulls[slice] = start;
  p.bounds.pushes[slice] = start - starts[(senders - 1) * (kSlices + 1) + slice];
}

// A thread for each record that the node has for this rank. The items are ordered by round, or in
// one node by slice; then `starts` is from `read_slices`.
template <bool kRounds>
__device__ void fill_tables(const FillParams& p, const Handover& in, const int* starts) {
  __shared__ PeerRoutes peer_routes[kMaxNodeSize];
  __shared__ int first_entry[kMaxNodeSize];
  const PlanContext& c = p.context;
  const Sizes sizes = *in.sizes;
  if (threadIdx.x < c.local_ranks) peer_routes[threadIdx.x] = in.peer_routes[threadIdx.x];
  if (sizes.num_rows > p.space_for_rows || sizes.tokens_received > p.space_for_tokens) return;
  __syncthreads();
  if (threadIdx.x < c.local_ranks) {
    int before = 0;
    for (int sender = 0; sender < threadIdx.x; ++sender) before += peer_routes[sender].records;
    first_entry[threadIdx.x] = before;
  }
  if (!kRounds) write_slice_bounds(p, starts);
  __syncthreads();

  const Mark* const marks = c.at<Mark>(c.local_rank, c.region.marks_seen);
  const int per_sender = c.experts / c.local_ranks;
  for (int i = grid_thread_id(); i < sizes.entries; i += grid_threads()) {
    int sender = 0;
    for (int step = 1 << (31 - __clz(c.local_ranks)); step > 0; step /= 2) {
      if (sender + step < c.local_ranks && first_entry[sender + step] <= i) sender += step;
    }
    const int local_rank = sender_local_rank(c, sender), index = i - first_entry[sender];
    const bool own = local_rank == c.local_rank;
    const Record record =
        c.at<Record>(local_rank, c.region.records)[peer_routes[sender].first_record + index];
    const int token = record.route / peer_routes[sender].top_k;
    const int number = token / (kRounds ? c.span() : peer_routes[sender].slice_tokens);
    // A peer that fails just now may have rows there. No mover will then read these tables.
    if (kRounds && (record.route < 0 || number >= c.rounds || record.expert >= per_sender))
      continue;
    const auto part = [&](int of) -> Part {
      if (kRounds)
        return {marks[number * c.local_ranks + of], marks[(number + 1) * c.local_ranks + of]};
      const int* const start = starts + of * (kSlices + 1) + number;
      return {{0, start[0]}, {0, start[1]}};
    };

    int entry = kRounds ? index : i;
#pragma unroll 2
    for (int other = 0; kRounds && other < c.local_ranks; ++other) {
      if (other != sender)
        entry += other < sender ? part(other).end.record : part(other).begin.record;
    }
    int row = in.first_rows[local_rank * per_sender + record.expert] + record.place;
    const int expert = kRounds ? record.expert % c.local_experts() : record.expert;
    if (row >= row_limit(p.row_layout, expert)) row = kNoSource;
    p.row_indices[entry] = row;
    // A forwarder's own probs lie in its receive buffer, like those of other nodes.
    p.origins[entry] = own && !kRounds ? Origin{kLocal, p.routing_indices[record.route]}
                                       : Origin{local_rank, record.route};
    if (own) p.sources[record.route] = row;
    // No peer will push this route's zero gradient.
    if (own && !kRounds && row == kNoSource) p.routing_indices[record.route] = -1;
    if (!record.fanout) continue;

    // Interleaves the senders' tokens. In sender order, one link at a time would carry all traffic.
    const int token_index = record.token_index - part(sender).begin.token_index;
    if (kRounds && (token_index < 0 || token_index >= part(sender).num_tokens())) continue;
    const auto items_before = [&](int other) {
      return part(other).begin.token_index +
             min(part(other).num_tokens(), token_index + (other < sender));
    };
    int item_index = 0;
#pragma unroll 2
    for (int other = 0; other < c.local_ranks; ++other) item_index += items_before(other);
    p.pulls[item_index] = {entry, record.fanout, own ? kLocal : local_rank, token};
    if (!own) {
      const int slot = token * c.slots_per_token + static_cast<int>(record.slot);
      const int own_before = items_before(c.local_ranks - 1);
      p.pushes[item_index - own_before] = Item{entry, record.fanout, local_rank, slot};
    }
  }

  list_idle_rows(p, sizes, in.gaps);
}

}  // namespace hybrid_ep
