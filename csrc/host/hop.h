// One exchange within a node, as addresses and ranges: all of an operation in a group of one node,
// or one round of it between nodes. The movers are the same for both.
#pragma once

#include "host/layout.h"

namespace hybrid_ep {

// One of a plan's rounds between nodes.
struct Round {
  int number;
  int first_token, tokens;  // of this rank
  int forwarded;            // the tokens in this rank's receive buffer
  int pitch;
  bool last;
};

struct Hop {
  Mover mover;    // with no jobs, and no results to mark
  bool forwards;  // the tokens are a rail's, and this rank's own pass through its window too
  bool last;      // only the operation's last hop marks the results after a failure

  // This rank's own tokens, and their rows in its window.
  Table departures;
  int first_token;
  Matrix staging;
  Probs own_probs;

  // What this rank receives from its node, and returns to it. Addresses are in local rank 0's
  // window; those of `own_tokens` and `own_slots` are in this rank's.
  Table pulls, pushes;
  Matrix tokens, own_tokens;
  Matrix slots, own_slots;
  Probs node_probs;
  Padding padding;
  const int* real_rows;    // their number, for the statistics
  const int* routed_rows;  // and what it would be without balancing

  // The sums of the slots, which a forwarder writes to its receive buffer.
  Table sums;
  int top_k;  // the most of any rank
  Matrix node_sums;
};

// Of a token on its way, with its scales: `Payload.token_bytes` in Python.
int token_bytes(const Payload& payload);

// The caller's tensors that an operation writes, and that a failure fills with poison.
using Results = std::array<Span, 3>;
Results results_of(const Payload& payload);
Results results_of(const Reduction& reduction);
Results results_of(const Replication& moved);

// `round` is empty in a group of one node.
Hop make_hop(const Node& node, const BarrierParams& barrier, const PlanTables& tables,
             const Payload& payload, const std::optional<Round>& round = {});
Hop make_hop(const Node& node, const BarrierParams& barrier, const PlanTables& tables,
             const Reduction& reduction, const std::optional<Round>& round = {});

// Each is one launch. hybrid_ep/_core/steps.py says what they do. In a group of one node,
// `pull` also stages.
void stage(const Hop& hop, const Payload& payload, const Launcher& launcher);
void pull(const Hop& hop, const Payload& payload, const Launcher& launcher);
void push_and_sum(const Hop& hop, const Reduction& reduction, const Launcher& launcher);
void sum_nodes(const Hop& hop, const Reduction& reduction, const Launcher& launcher);
// One pass, which needs no hop: it stays in its node, and has no rows.
void replicate(const Node& node, const BarrierParams& barrier, const PlanTables& tables,
               const Replication& moved, int pass, const Launcher& launcher);

}  // namespace hybrid_ep
