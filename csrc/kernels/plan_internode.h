// Internode planning, which wraps the intranode planning of plan.h.
//
// `split_routes` writes routing metadata for each node: the routes of the tokens that go there. The
// ranks of a rail exchange it. `join_routes` makes one routing of the metadata that arrived: round
// r's tokens start at token r * span, in the order of the receive buffer, and unrouted tokens fill
// the rest. The forwarder publishes that routing as its own, and `mark_rounds` adds where each
// round's records start.
//
// The host never learns a static plan's counts. So there, each node's part of a send or receive
// buffer is a whole round long, with its unrouted tokens at the end.
//
// The metadata renumbers the experts: by local rank, then by the sender's node, then by local
// expert. So the node's stable sort keeps each sender's routes apart and in order.
#pragma once

#include "kernels/plan.h"

namespace hybrid_ep {

// What the routing metadata says of one round.
struct RoundHeader {
  RequiredSize required;  // of the sender, as far as this round's tokens show it
  int tokens;             // that the round sends to the node
};

// For each node: RoundHeader[rounds], then expert ids as int16[rounds][round_tokens][top_k].
struct RoutingMetadata {
  char* data;  // [nodes, bytes]
  int64_t bytes;
  int own_node;
  char* own;  // what is for this rank's own node is not sent, and so lies only among the outgoing

  static int64_t size(int64_t rounds, int64_t round_tokens, int64_t top_k) {
    const int64_t round_bytes = sizeof(RoundHeader) + round_tokens * top_k * sizeof(int16_t);
    return round_up<int64_t>(rounds * round_bytes, 16);
  }

  __device__ char* of(int node) const { return node == own_node ? own : data + node * bytes; }
  __device__ RoundHeader& header(int node, int round) const {
    return reinterpret_cast<RoundHeader*>(of(node))[round];
  }
  __device__ int16_t* routes(int node, int rounds) const {
    return reinterpret_cast<int16_t*>(of(node) + rounds * sizeof(RoundHeader));
  }
};

struct SplitParams {
  PlanContext context;
  Routing routing;
  RoutingMetadata metadata;  // out
  bool is_static;
  // Out, each [tokens, top_k]. Row indices count through all four send and receive buffers.
  int* routing_indices;  // the route's index in its round's part of the routing, or -1
  int* sources;          // on a token's first route to a node, its row; else kNoSource
  int* prob_indices;     // that row * top_k + the prob's column behind the row's values
};

struct JoinParams {
  PlanContext context;
  RoutingMetadata sent;
  RoutingMetadata received;
  int top_k;
  int16_t* routing;  // out, [rounds * span, top_k]
  int* counts;       // out, [rounds, 2, nodes]: tokens sent, and received
  int* host_counts;  // out, the same in pinned memory; null for a static plan
};

struct MarkParams {
  PlanContext context;
  RoutingMetadata received;
  int top_k;
  bool is_static;
};

void split_routes(const SplitParams& params, const Launcher& launcher);
void join_routes(const JoinParams& params, const Launcher& launcher);
// Runs after `publish_routes`. It also puts the whole rail's required size in the summary or, for a
// static plan, only this rank's.
void mark_rounds(const MarkParams& params, const Launcher& launcher);

void load_plan_internode(const Launcher& launcher);

}  // namespace hybrid_ep
