// Where an operation's transfers along the rail lie in the window. The host reads this for sends
// and receives, and a kernel for puts.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace hybrid_ep {

// The rows that one node gets or gives in a round. They are counted from `Transfers::start`.
struct Part {
  int first_row;
  int rows;
};

struct Transfers {
  // A plan has one round, whose rows are each node's routing metadata. Dispatch sends from the send
  // buffers to the receive buffers, and combine back.
  enum Kind : int { kPlan, kDispatch, kCombine };

  Kind kind;
  int node, nodes;
  int rounds;
  int round_tokens, buffer_rows;  // as in `Rounds` of hybrid_ep/_core/layout.py
  bool is_static;                 // each node's part starts as if those before it were full
  int64_t start;                  // offset in the window
  int64_t pitch;
  // [rounds, 2, nodes]: the tokens that dispatch sends to each node, and receives from it. Null
  // makes every part a whole round long.
  const int* counts;

  __host__ __device__ Part source(int round, int peer) const {
    return kind == kPlan ? Part{peer, 1} : part(round, peer, kind == kCombine);
  }
  __host__ __device__ Part target(int round, int peer) const {
    return kind == kPlan ? Part{nodes + peer, 1} : part(round, peer, kind == kDispatch);
  }
  __host__ __device__ int64_t offset(int row) const { return start + row * pitch; }

 private:
  // Two receive buffers come first, and then two send buffers. A receive buffer begins with the
  // tokens for this rank's own node.
  __host__ __device__ Part part(int round, int peer, bool receives) const {
    const auto count = [&](int of) {
      return counts ? counts[(2 * round + receives) * nodes + of] : round_tokens;
    };
    int first = (round % 2 + (receives ? 0 : 2)) * buffer_rows;
    for (int other = 0; other < nodes; ++other) {
      if (other == node ? receives : other < peer) first += is_static ? round_tokens : count(other);
    }
    return {first, count(peer)};
  }
};

}  // namespace hybrid_ep
