// One exchange within a node, as addresses and ranges: all of an operation in a group of one node,
// or one round of it between nodes. The movers' steps are the same for both.
#pragma once

#include "host/layout.h"

namespace hybrid_ep {

struct Hop {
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
  const int* real_rows;  // their number, for the statistics

  // The sums of the slots, which a forwarder writes to its receive buffer.
  Table sums;
  Matrix node_sums;
};

// The steps that move rows. `round` is empty in a group of one node.
class Movers {
 public:
  Movers(const Config& config, char* windows) : config_(config), windows_(windows) {}

  Hop hop(const PlanTables& tables, const Payload& payload, const std::optional<Round>& round,
          int pitch) const;
  Hop hop(const PlanTables& tables, const Reduction& reduction, const std::optional<Round>& round,
          int pitch) const;

  // hybrid_ep/_protocol/backend.py says what each does.
  void stage(const Hop& hop, const Payload& payload, const Launcher& launcher) const;
  void pull(const Hop& hop, const Payload& payload, const Launcher& launcher) const;
  void push(const Hop& hop, const Reduction& reduction, const Launcher& launcher) const;
  void sum_slots(const Hop& hop, const Reduction& reduction, const Launcher& launcher) const;
  void sum_nodes(const Hop& hop, const Reduction& reduction, const Launcher& launcher) const;

  bool keeps_statistics = true;  // the benchmark measures what they cost

 private:
  Hop intranode_hop(const PlanTables& tables, int64_t staged_offset, int64_t staged_pitch,
                    int row_bytes) const;
  Hop round_hop(const PlanTables& tables, const Round& round, int64_t pitch) const;
  SumParams sum_of(const Table& table, const Reduction& reduction) const;
  // Makes `p` the sum that writes the hop's part of `y` and of `probs`.
  void write_results(const Hop& hop, const Reduction& reduction, const Tensor& row_probs,
                     SumParams& p) const;
  // For a mover that completes these results.
  FailureCheck check(const Tensor& rows = {}, const Tensor& scalars = {}) const;
  char* own_window() const { return windows_ + config_.local_rank * kWindowStride; }

  Config config_;
  char* windows_;
};

// All of a contiguous result.
Span span_of(const Tensor& result);
// What a failed dispatch fills with poison, its scales aside.
const Tensor& marked_rows(const Payload& payload);
const Tensor& marked_scalars(const Payload& payload);

inline bool has_scales(const Payload& payload) { return payload.as<Fp8>() || payload.as<Scaled>(); }

}  // namespace hybrid_ep
