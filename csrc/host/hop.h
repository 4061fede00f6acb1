// One exchange within a node, as addresses and ranges: all of an operation in a group of one node,
// or one round of it between nodes. The movers' steps are the same for both.
#pragma once

#include "host/layout.h"

namespace hybrid_ep {

struct Hop {
  bool forwards;       // the tokens are a rail's, and this rank's own pass through its window too
  FailureCheck check;  // with no results to mark
  bool last;           // only the operation's last hop marks the results after a failure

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
  const int* real_rows;  // their number, for the statistics

  // The sums of the slots, which a forwarder writes to its receive buffer.
  Table sums;
  Matrix node_sums;
};

// `round` is empty in a group of one node.
Hop make_hop(const Node& node, const PlanTables& tables, const Payload& payload,
             const std::optional<Round>& round = {});
Hop make_hop(const Node& node, const PlanTables& tables, const Reduction& reduction,
             const std::optional<Round>& round = {});

// hybrid_ep/_protocol/backend.py says what each step does.
void stage(const Hop& hop, const Payload& payload, const Launcher& launcher);
void pull(const Hop& hop, const Payload& payload, const Launcher& launcher);
void push(const Hop& hop, const Reduction& reduction, const Launcher& launcher);
void sum_slots(const Hop& hop, const Reduction& reduction, const Launcher& launcher);
void sum_nodes(const Hop& hop, const Reduction& reduction, const Launcher& launcher);

// Adds the results that a failed dispatch fills with poison, its scales aside.
FailureCheck marking(FailureCheck check, const Payload& payload);

inline bool has_scales(const Payload& payload) { return payload.as<Fp8>() || payload.as<Scaled>(); }

}  // namespace hybrid_ep
