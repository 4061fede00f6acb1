// The barrier within a node. Each of these kernels is one warp. device/barrier.cuh has the waits,
// which planning, the movers and the handshakes use too.
#pragma once

#include "counters.h"
#include "host/launch.h"
#include "tables.h"

namespace hybrid_ep {

constexpr int kRankWords = kMaxNodeSize / 32;

// Why a peer will signal no more. A rank that has left fails only those who wait for it: the others
// may finish with what it has already written. A timeout fails the whole group, and so does leaving
// in the middle of a mover, whose last signals only some peers may have seen.
enum GaveUp : uint64_t { kStillHere, kTimedOut, kLeft, kLeftMover };

// A peer's arrival at an operation: the halves of its signature and of its plan's identity. Each
// word has the epoch in its high half, so that a reader can tell it is fresh without a fence.
struct alignas(32) Arrival {
  uint64_t words[4];
};

// What one peer has told this rank. Only that peer writes it.
struct Mailbox {
  Arrival arrivals[2];   // by the epoch's parity, since the peer may be one operation ahead
  uint64_t pulled;       // the last epoch in which it has finished reading the zero-copy inputs
  uint64_t gave_up;      // a GaveUp
  uint64_t invalidated;  // the peer has failed, and its tokens may change under a reader
  uint32_t missing[kRankWords];  // bits: the local ranks that it gave up on, or itself if it left
};

constexpr int kMaxChunks = kSlices;

// What the blocks of one mover count together. The last to finish zeroes it.
struct alignas(128) Tally {
  uint32_t tickets[32];          // drawn from each queue
  uint32_t written[kMaxChunks];  // jobs
  uint32_t finished;             // blocks
};

// The start of every window. The epoch lives here so that a graph's replay advances it.
struct Control {
  uint64_t epoch;
  uint64_t pulled;         // the last epoch in which the ranks read each other's zero-copy inputs
  uint64_t operations;     // internode: how many this rank has begun
  uint64_t handshakes;     // and sent
  uint64_t rounds_put[2];  // one-sided: by their parity
  uint64_t registration;   // one-sided: NCCL's handle of this window, which the host writes
  uint32_t failed;         // final: later kernels write NaN to results and nothing to windows
  Tally tally;
  Mailbox from[kMaxNodeSize];
  uint64_t signals[kMaxChunks][kMaxNodeSize];  // the last epoch in which a peer wrote the chunk
  // Set by a peer's host, by a copy, when it aborts its buffer. Its kernels may be held up, or may
  // go on signalling for a while. So this ends any long wait, whoever that is for.
  uint64_t aborted[kMaxNodeSize];
};

enum FailureKind : int64_t { kHealthy, kTimeout, kMismatch, kRailMismatch, kAborted };

// A buffer's health, in pinned memory. Mirrored by `Status` in hybrid_ep/_core/status.py.
struct Status {
  int64_t failure;               // a FailureKind; written last, since the host polls it
  int64_t peer;                  // the local rank, or on a rail the node, that gave up or disagreed
  uint64_t signature;            // this rank's operation
  uint64_t plan;                 // and plan
  uint64_t peer_signature;       // on a mismatch, the peer's operation
  uint64_t peer_plan;            // and plan
  uint32_t missing[kRankWords];  // on a timeout, a bit for each local rank that did not arrive
  uint64_t abort;                // set by the host: stop waiting, and trust no transfer
  uint64_t operations;           // internode: how many operations this rank has begun
  uint64_t heartbeat;            // internode: changes as an operation advances; 0 between them
  const uint64_t* interrupts;    // [1]: the process's count of Ctrl-C, or null
  uint64_t interrupts_seen;      // that count at the host's last call
};

struct BarrierParams {
  char* windows;  // [local_ranks, kWindowStride]
  int local_rank;
  int local_ranks;
  uint64_t signature;
  const uint64_t* plan;  // [1]: the plan's identity; null while a plan is being made
  int64_t timeout_ns;
  Status* status;  // [1], pinned
  int nodes;
  Counters* counters;  // [1], in this rank's window

  __host__ __device__ bool alone() const { return local_ranks * nodes == 1; }
};

// Waits until every peer has come to the same step, and so has finished the one before. Between
// nodes it also publishes what this rank's window holds.
void meet(const BarrierParams& params, const Launcher& launcher);
// Waits until no peer is reading the zero-copy input. The caller fills it even if the wait fails,
// so a failure tells the peers that the input is invalidated.
void acquire_input(const BarrierParams& params, const Launcher& launcher);
// Announces that this rank has broken off an operation, and will make no more.
void leave(const BarrierParams& params, const Launcher& launcher);

void load_barrier(const Launcher& launcher);

}  // namespace hybrid_ep
