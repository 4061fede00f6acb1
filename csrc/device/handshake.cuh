// Writing a handshake, checking the rail's, and closing an operation. A whole warp calls each of
// these. hybrid_ep/_cpu/barrier.py has the same steps.
#pragma once

#include "device/barrier.cuh"
#include "kernels/handshake.h"

namespace hybrid_ep {

// Calls `visit` with each other node, in the lane that holds it.
template <typename Visit>
__device__ void for_each_other_node(int own, int nodes, Visit visit) {
#pragma unroll 1
  for (int node = lane_id(); node < nodes; node += 32) {
    if (node != own) visit(node);
  }
  // Passes what each lane has acquired on to the others.
  __syncwarp();
}

// No other kernel of the buffer is running, so every lane gets the same answer.
__device__ inline bool is_healthy(const BarrierParams& p) {
  return !__any_sync(kAllLanes, has_failed(p));
}

// Counts this rank's next handshake, and returns its number. Fails if the host has aborted.
__device__ inline uint64_t begin_handshake(const HandshakeParams& params) {
  const BarrierParams& p = params.barrier;
  Control& mine = own_control(p);
  const uint64_t number = mine.handshakes + 1;
  // Every lane has read the count by now.
  __syncwarp();
  if (lane_id() == 0) mine.handshakes = number;
  if (lane_id() == 0 && params.round == 0) {
    // Those that are queued behind a failure would make the healthy ranks look late.
    if (!mine.failed) p.status->operations = ++mine.operations;
    p.counters->began = p.counters->stepped = now_ns();
  }
  update_heartbeat(p);
  // Orders the heartbeat before the read of the flag. So a host that has set the flag and then
  // sees no heartbeat knows that no kernel will use the network again.
  fence_system();
  if (__any_sync(kAllLanes, is_aborted(p))) leave_group(p);
  return number;
}

// Writes the handshakes to a slot. `set_rows(node, first_rows)` may add to each.
template <typename SetRows>
__device__ void write_handshakes(const HandshakeParams& params, uint64_t number, int slot,
                                 SetRows set_rows) {
  const BarrierParams& p = params.barrier;
  const uint64_t told = is_healthy(p) ? number : 0;
  for_each_other_node(params.node, p.nodes, [&](int node) {
    Handshake& handshake = params.handshakes.outgoing(slot)[node];
    handshake = {p.signature, plan_of(p), told, {}};
    if (told) set_rows(node, handshake.first_rows);
  });
  if (params.meets) meet_node(p);
}

// Compares the handshakes that have arrived in a slot with this rank's own.
__device__ inline void compare_handshakes(const HandshakeParams& params, int slot) {
  const BarrierParams& p = params.barrier;
  if (!is_healthy(p)) return;
  if (lane_id() == 0 && params.round == 0 && !params.closes) {
    // The opening handshake arrives once the whole rail has begun the operation. The stream has had
    // nothing else to wait for since its last step, so all that time is a wait for the rail.
    const Counter waited = now_ns() - p.counters->stepped;
    atomicAdd(&p.counters->wait_ns, waited);
    atomicAdd(&p.counters->rail_wait_ns, waited);
  }
  const Handshake* const arrived = params.handshakes.incoming(slot);
  bool broken = is_aborted(p);
  int other = INT_MAX;
  for_each_other_node(params.node, p.nodes, [&](int node) {
    const Handshake theirs = arrived[node];
    broken |= theirs.number != own_control(p).handshakes;
    if (theirs.signature != p.signature || theirs.plan != plan_of(p)) other = min(other, node);
  });
  if (__any_sync(kAllLanes, broken)) return leave_group(p);
  other = __reduce_min_sync(kAllLanes, other);
  if (other == INT_MAX || !claim_failure(p)) return;
  // Tells this node's other ranks, since their own rails may all agree and notice nothing.
  tell_giving_up(p, kLeft, RankSet::only(p.local_rank));
  record_mismatch(p, kRailMismatch, other, arrived[other].signature, arrived[other].plan);
}

// What follows the comparison, if anything does.
__device__ inline void end_check(const HandshakeParams& params) {
  const BarrierParams& p = params.barrier;
  __syncwarp();
  if (params.meets) meet_node(p);
  if (!params.closes) return;
  const bool failed = !is_healthy(p);
#pragma unroll 1
  for (int i = 0; failed && i < 3; ++i) poison(params.results[i]);
  if (lane_id() != 0) return;
  p.counters->span_ns += now_ns() - p.counters->began;
  p.counters->network_bytes += params.network_bytes;
  p.status->heartbeat = 0;
}

}  // namespace hybrid_ep
