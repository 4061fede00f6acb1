// Planning between nodes. It wraps a node's own planning (plan.h), which hardly changes.
//
// `split_routes` writes each node a letter, with the routes of the tokens that go there. The rail
// swaps letters. `join_routes` makes one routing of those that came: round r's tokens start at
// token r * span, in the order of the relayed bank, and unrouted tokens fill the rest. The relay
// publishes that as its own, and `mark_rounds` adds where each round's records start.
//
// A static plan's transfers have fixed sizes, so there every node's part of a bank is a whole round
// long, with the unrouted tokens at the end of each.
//
// In a letter the experts are numbered anew: by rank in their node, then by the sender's node, then
// by local expert. So the node's stable sort keeps each source's routes apart and in order.
#pragma once

#include "kernels/plan.h"

namespace hybrid_ep {

// One round's part of a letter's head.
struct RoundHeader {
  RequiredSize required;  // of the sender, as far as this round's tokens show it
  int tokens;
};

// A letter for each node: Parcel[rounds], then int16[rounds][round_tokens][width].
struct RoutingMetadata {
  char* data;
  int64_t bytes;  // of one

  __device__ RoundHeader& header(int node, int round) const {
    return reinterpret_cast<RoundHeader*>(data + node * bytes)[round];
  }
  __device__ int16_t* routes(int node, int rounds) const {
    return reinterpret_cast<int16_t*>(data + node * bytes + rounds * sizeof(RoundHeader));
  }
};

inline int64_t metadata_bytes(int64_t rounds, int64_t round_tokens, int64_t top_k) {
  return round_up<int64_t>(rounds * (sizeof(RoundHeader) + round_tokens * top_k * sizeof(int16_t)),
                           16);
}

struct SplitParams {
  PlanContext context;
  Routing routing;
  RoutingMetadata metadata;  // out
  bool is_static;
  // Out, [tokens, width]. Rows are those of the window, and cells count from the round's first.
  int* routing_indices;  // the route's element of the routing, or -1
  int* sources;          // on a token's first route to a node, its row in the banks; else kNoTerm
  int*
      prob_indices;  // where the route's prob lies: that row * width + its column in the row's tail
};

struct JoinParams {
  PlanContext context;
  RoutingMetadata sent;
  RoutingMetadata received;
  int top_k;
  int16_t* routing;  // out, [rounds * span, width]
  int* sizes;        // out, pinned, [rounds][sent, received][nodes]: tokens; null if static
};

struct MarkParams {
  PlanContext context;
  RoutingMetadata received;
  int top_k;
  bool is_static;
};

void split_routes(const SplitParams& params, const Launcher& launcher);
void join_routes(const JoinParams& params, const Launcher& launcher);
// After `publish_routes`. It also puts the whole rail's demand in the summary; for a static
// plan, only this rank's.
void mark_rounds(const MarkParams& params, const Launcher& launcher);

void load_plan_internode(const Launcher& launcher);

}  // namespace hybrid_ep
