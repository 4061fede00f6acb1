// The handshake along a rail, of hybrid_ep/_core/steps.py. Each of these kernels is one warp.
// device/handshake.cuh has the steps, which kernels/gin.cu uses too.
#pragma once

#include "kernels/barrier.h"

namespace hybrid_ep {

struct alignas(32) Handshake {
  uint64_t signature;
  uint64_t plan;
  uint64_t number;    // counts the sender's handshakes, so no stale one passes; 0 after a failure
  int first_rows[2];  // one-sided: where the sender wants the next two rounds, by their parity
};

// A rank's handshakes, in its window. A put may come before the one before it has been read, so
// puts take turns between two slots. Sends and receives use only the first.
struct Handshakes {
  Handshake* data;  // [2 slots, out and in, nodes]
  int nodes;

  __host__ __device__ Handshake* outgoing(int slot) const { return data + 2 * slot * nodes; }
  __host__ __device__ Handshake* incoming(int slot) const { return outgoing(slot) + nodes; }
  static int64_t bytes(int nodes) { return 4 * nodes * sizeof(Handshake); }
};

struct HandshakeParams {
  BarrierParams barrier;
  Handshakes handshakes;
  int node;
  int round;   // the first that the handshake frees, so 0 if it opens the operation
  bool meets;  // the node too: before a handshake goes out, or after it has been checked

  // Of the check that ends an operation.
  bool closes;
  int64_t network_bytes;  // that the host has sent
  Span results[3];        // the caller's, which a failure fills with poison
};

// Writes this rank's handshake for each node.
void write_handshake(const HandshakeParams& params, const Launcher& launcher);
// Fails unless the rail's handshakes have all arrived, healthy and for the same operation.
void check_handshake(const HandshakeParams& params, const Launcher& launcher);

void load_handshake(const Launcher& launcher);

}  // namespace hybrid_ep
