// The barrier: the only kernels that wait for a peer. Each is one warp.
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
  uint64_t invalidated;  // it has failed, and its input tensor may be filled whoever is reading it
  uint32_t missing[kRankWords];  // the ranks that it gave up on; itself, if it left
};

// The start of every window. The epoch lives here so that a graph's replay advances it.
struct Control {
  uint64_t epoch;
  uint64_t handshakes;  // sent so far: two for each operation
  uint32_t failed;      // final: from here on, kernels write NaN to results and nothing to windows
  Mailbox from[kMaxNodeSize];
};

enum FailureKind : int64_t { kHealthy, kTimeout, kMismatch, kRailMismatch, kAborted };

// In pinned memory. Mirrored by `Failure` in hybrid_ep/_failure.py.
struct Status {
  int64_t failure;               // written last
  int64_t peer;                  // who gave up or disagreed; on the rail, a node
  uint64_t signature;            // this rank's operation
  uint64_t plan;                 // and plan
  uint64_t peer_signature;       // on a mismatch, the peer's operation
  uint64_t peer_plan;            // and plan
  uint32_t missing[kRankWords];  // on a timeout, who did not arrive
  uint64_t abort;                // set by the host: stop waiting, and trust no transfer
  uint64_t operations;           // between nodes, how many this rank has begun
  uint64_t heartbeat;            // and a value that changes as one goes on; 0 between them
  const uint64_t* interrupts;    // the process's count of Ctrl-C, or null
  uint64_t interrupts_seen;      // that count at the host's last call
};

struct BarrierParams {
  char* windows;
  int local_rank;   // in its node, as everywhere in these kernels: a position
  int local_ranks;  // of the node
  uint64_t signature;
  const uint64_t* plan;  // the plan's identity; null while a plan is being made
  int64_t timeout_ns;
  Status* status;
  int nodes;
  Counters* counters;
};

// What the ranks of a rail tell each other.
struct Handshake {
  uint64_t signature;
  uint64_t plan;
  uint64_t number;  // among the sender's notes, so that no old one can pass; 0 if it has failed
};

struct HandshakeParams {
  BarrierParams barrier;
  Handshake* handshakes;  // [nodes]
};

struct DoneParams {
  BarrierParams barrier;
  Span rows;  // what was pulled from staged tokens, if anything
  Span scalars;
};

struct EndOperationParams {
  BarrierParams barrier;
  int64_t network_bytes;  // that the operation sent
};

// Waits until every peer has finished reading the previous operation's data.
void wait_done(const BarrierParams& params, const Launcher& launcher);
// Announces this rank's data, waits for every peer's, and compares the operations.
void ready(const BarrierParams& params, const Launcher& launcher);
// As `wait_done`, before the input tensor is filled. That happens even if this fails, and then the
// peers are told.
void acquire_input(const BarrierParams& params, const Launcher& launcher);
// Announces that this rank has finished reading. Fails if what it read may have been overwritten.
void done(const DoneParams& params, const Launcher& launcher);
// Announces that this rank has broken off an operation, and will make no more.
void leave(const BarrierParams& params, const Launcher& launcher);

// Writes this rank's notes, and starts the pulse.
void write_handshake(const HandshakeParams& params, const Launcher& launcher);
// Fails unless the rail's notes have arrived, healthy and for the same operation.
void check_handshake(const HandshakeParams& params, const Launcher& launcher);
// Ends an operation, and stops the pulse.
void end_operation(const EndOperationParams& params, const Launcher& launcher);

void load_barrier(const Launcher& launcher);

}  // namespace hybrid_ep
