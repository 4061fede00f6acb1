// Telling a node's peers, waiting for them, and failing. A whole warp calls each of these.
// hybrid_ep/_cpu/barrier.py has the same steps.
#pragma once

#include "device/ptx.cuh"
#include "device/warp.cuh"
#include "kernels/barrier.h"

namespace hybrid_ep {

// Reading the host's abort flag crosses PCIe, so only a wait longer than this reads it.
constexpr int64_t kPatienceNs = 1000000;
// Ctrl-C ends only a wait longer than this, so a healthy job can catch it and go on. Mirrored in
// hybrid_ep/_transport/watchdog.py.
constexpr int64_t kInterruptibleNs = 1000000000;

__device__ inline Control& control_of(const BarrierParams& p, int local_rank) {
  return *reinterpret_cast<Control*>(p.windows + local_rank * kWindowStride);
}

__device__ inline Control& own_control(const BarrierParams& p) {
  return control_of(p, p.local_rank);
}

// Another block of the same kernel may be setting it.
__device__ inline bool has_failed(const BarrierParams& p) {
  return !p.alone() && *static_cast<volatile uint32_t*>(&own_control(p).failed);
}

// Local ranks, of which lane l holds l, l + 32 and so on.
struct RankSet {
  uint32_t bits = 0;

  __device__ static RankSet only(int local_rank) {
    return {uint32_t{local_rank % 32 == lane_id()} << local_rank / 32};
  }
  __device__ bool has(int local_rank) const { return bits >> local_rank / 32 & 1; }
  __device__ void add(int local_rank) { bits |= 1u << local_rank / 32; }
  __device__ uint32_t word(int index) const { return __ballot_sync(kAllLanes, bits >> index & 1); }
};

// Calls `visit` with each peer, in the lane that holds it.
template <typename Visit>
__device__ void for_each_peer(const BarrierParams& p, Visit visit) {
#pragma unroll 1
  for (int peer = lane_id(); peer < p.local_ranks; peer += 32) {
    if (peer != p.local_rank) visit(peer);
  }
  // Passes what each lane has acquired on to the others.
  __syncwarp();
}

// Calls `write` on this rank's mailbox in every peer's window.
template <typename Write>
__device__ void tell_peers(const BarrierParams& p, Write write) {
  for_each_peer(p, [&](int peer) { write(control_of(p, peer).from[p.local_rank]); });
}

// The lowest peer that passes `test`, or -1. It is tried on all of them.
template <typename Test>
__device__ int find_peer(const BarrierParams& p, Test test) {
  uint32_t lowest = UINT32_MAX;
  for_each_peer(p, [&](int peer) {
    if (test(peer)) lowest = min(lowest, static_cast<uint32_t>(peer));
  });
  return __reduce_min_sync(kAllLanes, lowest);
}

// True for the first warp to fail, which alone records the failure.
__device__ inline bool claim_failure(const BarrierParams& p) {
  // Every lane has read `failed` by now.
  __syncwarp();
  return __any_sync(kAllLanes, lane_id() == 0 && !atomicExch(&own_control(p).failed, 1));
}

__device__ inline void record_failure(const BarrierParams& p, FailureKind kind, int peer) {
  if (lane_id() != 0) return;
  p.status->peer = peer;
  p.status->signature = p.signature;
  // Orders the rest of the record, which this lane wrote, before the word that the host polls.
  store_release(reinterpret_cast<uint64_t*>(&p.status->failure), kind);
}

__device__ inline uint64_t plan_of(const BarrierParams& p) { return p.plan ? *p.plan : 0; }

__device__ inline void record_mismatch(const BarrierParams& p, FailureKind kind, int peer,
                                       uint64_t signature, uint64_t plan) {
  if (lane_id() == 0) {
    p.status->plan = plan_of(p);
    p.status->peer_signature = signature;
    p.status->peer_plan = plan;
  }
  record_failure(p, kind, peer);
}

// Tells the peers that this rank has given up, so that they need not each wait for a timeout.
__device__ inline void tell_giving_up(const BarrierParams& p, GaveUp why, RankSet missing) {
#pragma unroll 1
  for (int index = 0; index < kRankWords; ++index) {
    const uint32_t word = missing.word(index);
    tell_peers(p, [&](Mailbox& box) { box.missing[index] = word; });
    if (lane_id() == 0) p.status->missing[index] = word;
  }
  // Orders the missing ranks before the flags.
  fence_system();
  tell_peers(p, [&](Mailbox& box) {
    store_relaxed(&box.gave_up, why);
    // Transfers that the host has queued go on, into buffers that the late peer may be reading.
    if (p.nodes > 1) store_relaxed(&box.invalidated, 1);
  });
  fence_system();
}

__device__ inline void give_up(const BarrierParams& p, GaveUp why, RankSet missing) {
  if (!claim_failure(p)) return;
  tell_giving_up(p, why, missing);
  record_failure(p, why == kTimedOut ? kTimeout : kAborted, p.local_rank);
}

__device__ inline void leave_group(const BarrierParams& p) {
  give_up(p, kLeft, RankSet::only(p.local_rank));
}

// Fails because a peer has. One whose host has aborted it names nobody, and is itself missing.
__device__ inline void give_up_with(const BarrierParams& p, int peer, bool aborted = false) {
  if (!claim_failure(p)) return;
#pragma unroll 1
  for (int index = 0; index < kRankWords && lane_id() == 0; ++index) {
    p.status->missing[index] = aborted ? uint32_t{index == peer / 32} << peer % 32
                                       : own_control(p).from[peer].missing[index];
  }
  record_failure(p, kTimeout, peer);
}

// Fails if a peer that has failed may have changed what this rank has read, or is about to read, in
// that peer's window. Returns whether it may.
__device__ inline bool refuse_invalidated(const BarrierParams& p) {
  const int owner =
      find_peer(p, [&](int peer) { return load_acquire(&own_control(p).from[peer].invalidated); });
  if (owner >= 0) give_up_with(p, owner);
  return owner >= 0;
}

__device__ inline void poison(const Span& span) {
  const uint32_t four = static_cast<uint8_t>(span.poison) * 0x01010101u;
  const int64_t head = min(span.bytes, -reinterpret_cast<int64_t>(span.data) & 15);
  const int64_t words = (span.bytes - head) / 16;
  if (lane_id() < head) span.data[lane_id()] = span.poison;
#pragma unroll 4
  for (int64_t i = lane_id(); i < words; i += 32) {
    reinterpret_cast<uint4*>(span.data + head)[i] = {four, four, four, four};
  }
  if (const int64_t i = head + 16 * words + lane_id(); i < span.bytes) span.data[i] = span.poison;
}

// True only in lane 0. The host sets the flag before it aborts a transfer, which then looks done.
__device__ inline bool is_aborted(const BarrierParams& p) {
  return lane_id() == 0 && load_acquire(&p.status->abort);
}

// In lane 0: whether Ctrl-C has come since the host's last call, or since `before` was first set.
__device__ inline bool is_interrupted(const BarrierParams& p, uint64_t& before) {
  if (lane_id() != 0 || !p.status->interrupts) return false;
  const uint64_t count = load_acquire(p.status->interrupts);
  before = min(before, count);
  return count > min(before, load_acquire(&p.status->interrupts_seen));
}

// Tells the watchdog that the operation is making progress.
__device__ inline void update_heartbeat(const BarrierParams& p) {
  if (p.nodes > 1 && lane_id() == 0) p.status->heartbeat = now_ns();
}

// Waits until `has_come(peer)` for every peer. False on failure. The statistics count a wait
// between movers (kTimed), however it ends.
template <bool kTimed, typename HasCome>
__device__ bool await(const BarrierParams& p, HasCome has_come) {
  Control& mine = own_control(p);
  const int64_t start = now_ns();
  uint64_t interrupts = UINT64_MAX;
  RankSet missing;
  for (int64_t counted = 0;;) {
    // Reads the clock before the flags, so that preemption between the two is not a timeout.
    const int64_t waited = __shfl_sync(kAllLanes, now_ns() - start, 0);
    const RankSet were_missing = missing;
    missing = {};
    int quitter = find_peer(p, [&](int peer) {
      const uint64_t* const gave_up = &mine.from[peer].gave_up;
      // Relaxed, so that it is in flight together with the flag.
      const bool has_given_up = load_relaxed(gave_up) != kStillHere;
      if (!has_come(peer)) missing.add(peer);
      return has_given_up && (load_acquire(gave_up) != kLeft || !has_come(peer));
    });
    if (kTimed && __any_sync(kAllLanes, were_missing.bits)) {
      const Counter more = waited - counted;
      for_each_peer(p, [&](int peer) {
        if (were_missing.has(peer)) atomicAdd(&p.counters->waited_for_ns[peer], more);
      });
      if (lane_id() == 0) atomicAdd(&p.counters->wait_ns, more);
    }
    counted = waited;
    if (kTimed && lane_id() == 0) p.counters->stepped = start + waited;
    if (quitter < 0 && !__any_sync(kAllLanes, missing.bits)) return true;

    bool aborted = false, leaves = false;
    if (quitter < 0 && waited > kPatienceNs) {
      if (__any_sync(kAllLanes, has_failed(p))) return false;
      // A host that is waiting for the device cannot act on Ctrl-C until this wait has ended.
      const bool interrupted = is_interrupted(p, interrupts) && waited > kInterruptibleNs;
      leaves = __any_sync(kAllLanes, interrupted || is_aborted(p));
      aborted = true;
      if (!leaves)
        quitter = find_peer(p, [&](int peer) { return load_acquire(mine.aborted + peer); });
      __nanosleep(2000);
    }
    if (quitter >= 0) {
      give_up_with(p, quitter, aborted);
      return false;
    }
    if (leaves || waited > p.timeout_ns) {
      const GaveUp left = kTimed ? kLeft : kLeftMover;
      give_up(p, leaves ? left : kTimedOut, leaves ? RankSet::only(p.local_rank) : missing);
      return false;
    }
  }
}

// Tells the peers that this rank has come to its next operation. Returns its epoch, or 0 if this
// rank has failed.
__device__ inline uint64_t arrive(const BarrierParams& p) {
  const Control& mine = own_control(p);
  const uint64_t epoch = mine.epoch + 1, plan = plan_of(p), tag = epoch << 32;
  if (mine.failed) return 0;
  update_heartbeat(p);
  // Orders the reads of earlier kernels, what was staged, and what the network has brought, before
  // the arrival.
  fence_system();
  tell_peers(p, [&](Mailbox& box) {
    uint64_t* const words = box.arrivals[epoch % 2].words;
    store_relaxed(words + 0, tag | p.signature >> 32);
    store_relaxed(words + 1, tag | (p.signature & UINT32_MAX));
    store_relaxed(words + 2, tag | plan >> 32);
    store_relaxed(words + 3, tag | (plan & UINT32_MAX));
  });
  return epoch;
}

// Waits for every peer's arrival, and compares the operations. False on failure.
__device__ inline bool await_arrivals(const BarrierParams& p, uint64_t epoch) {
  Control& mine = own_control(p);
  const uint64_t plan = plan_of(p);
  uint32_t other = UINT32_MAX;
  uint64_t other_signature = 0, other_plan = 0;
  const bool all_came = await</*kTimed=*/true>(p, [&](int peer) {
    const uint64_t* const at = mine.from[peer].arrivals[epoch % 2].words;
    const uint64_t tag = epoch << 32;
    const uint64_t words[] = {load_relaxed(at) ^ tag, load_relaxed(at + 1) ^ tag,
                              load_relaxed(at + 2) ^ tag, load_acquire(at + 3) ^ tag};
    if ((words[0] | words[1] | words[2] | words[3]) >> 32) return false;
    const uint64_t signature = words[0] << 32 | words[1], their_plan = words[2] << 32 | words[3];
    if ((signature != p.signature || their_plan != plan) && peer < other) {
      other = peer, other_signature = signature, other_plan = their_plan;
    }
    return true;
  });
  if (!all_came) return false;
  if (lane_id() == 0) mine.epoch = epoch;
  other = __reduce_min_sync(kAllLanes, other);
  if (other == UINT32_MAX) return true;
  // The peers need no message: if two ranks differ, every rank differs from one of them.
  if (claim_failure(p)) {
    record_mismatch(p, kMismatch, other, __shfl_sync(kAllLanes, other_signature, other % 32),
                    __shfl_sync(kAllLanes, other_plan, other % 32));
  }
  return false;
}

__device__ inline void meet_node(const BarrierParams& p) {
  if (const uint64_t epoch = arrive(p)) await_arrivals(p, epoch);
  // Passes on what lane 0 has written of a failure.
  __syncwarp();
}

// Tells the peers that the chunks from `first` to `last` are written: by this warp, or by others
// whose writes it has acquired.
__device__ inline void signal_chunks(const BarrierParams& p, uint64_t epoch, int first, int last) {
  fence_system();
  for_each_peer(p, [&](int peer) {
    for (int chunk = first; chunk <= last; ++chunk) {
      store_relaxed(&control_of(p, peer).signals[chunk][p.local_rank], epoch);
    }
  });
}

// Every peer has arrived, so this waits only for kernels that are next in their streams.
__device__ inline bool await_chunk(const BarrierParams& p, uint64_t epoch, int chunk) {
  const uint64_t* const signals = own_control(p).signals[chunk];
  return await</*kTimed=*/false>(p,
                                 [&](int peer) { return load_acquire(signals + peer) >= epoch; });
}

}  // namespace hybrid_ep
