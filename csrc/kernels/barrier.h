// The intranode barrier and the internode handshake. No other kernel waits for a peer. Each of
// these kernels is one warp.
#pragma once

#include "counters.h"
#include "host/launch.h"
#include "tables.h"

namespace hybrid_ep {

constexpr int kRankWords = kMaxNodeSize / 32;

// Why a peer will signal no more. A timeout fails the whole group. A rank that has left fails only
// those who wait for it: the others may finish with what it has already written.
enum GaveUp : uint64_t { kStillHere, kTimedOut, kLeft };

// What one peer has told this rank. Only that peer writes it.
struct alignas(64) Mailbox {
  uint64_t ready;        // the last epoch whose data the peer has written
  uint64_t signature;    // the operation of that epoch
  uint64_t plan;         // and the identity of its plan
  uint64_t done;         // the last epoch that the peer has finished reading
  uint64_t gave_up;      // a GaveUp
  uint64_t invalidated;  // the peer has failed, and may refill its zero-copy input under a reader
  uint32_t missing[kRankWords];  // bits: the local ranks that it gave up on, or itself if it left
};

// The start of every window. The epoch lives here so that a graph's replay advances it.
struct Control {
  uint64_t epoch;
  uint64_t handshakes;  // how many this rank has sent: two for each operation
  uint32_t failed;      // final: from here on, kernels write NaN to results and nothing to windows
  Mailbox from[kMaxNodeSize];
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
};

// What the ranks of a rail exchange when an operation opens, and again to acknowledge its data.
struct Handshake {
  uint64_t signature;
  uint64_t plan;
  uint64_t number;  // counts the sender's handshakes, so no stale one passes; 0 after a failure
};

struct HandshakeParams {
  BarrierParams barrier;
  Handshake* handshakes;  // [nodes]
};

struct DoneParams {
  BarrierParams barrier;
  Span rows;  // the results pulled from peers' zero-copy inputs, if any, to poison on a failure
  Span scalars;
};

struct EndOperationParams {
  BarrierParams barrier;
  int64_t network_bytes;  // what the operation sent to other nodes
};

// Waits until every peer has finished reading the previous operation's data.
void wait_done(const BarrierParams& params, const Launcher& launcher);
// Announces this rank's data, waits for every peer's, and compares the operations.
void ready(const BarrierParams& params, const Launcher& launcher);
// As `wait_done`, before the caller fills the zero-copy input. The caller fills it even if the wait
// fails, so a failure tells the peers that the input is invalidated.
void acquire_input(const BarrierParams& params, const Launcher& launcher);
// Announces that this rank has finished reading. Fails if what it read may have been overwritten.
void done(const DoneParams& params, const Launcher& launcher);
// Announces that this rank has broken off an operation, and will make no more.
void leave(const BarrierParams& params, const Launcher& launcher);

// Writes this rank's handshake for each node, and starts the heartbeat.
void write_handshake(const HandshakeParams& params, const Launcher& launcher);
// Fails unless the rail's handshakes have all arrived, healthy and for the same operation.
void check_handshake(const HandshakeParams& params, const Launcher& launcher);
// Stops the heartbeat, and adds the operation's time and network bytes to the counters.
void end_operation(const EndOperationParams& params, const Launcher& launcher);

void load_barrier(const Launcher& launcher);

}  // namespace hybrid_ep
