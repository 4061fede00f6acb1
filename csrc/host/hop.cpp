#include "host/hop.h"

namespace hybrid_ep {
namespace {

// The bytes of a token's values on their way.
int value_bytes(const Payload& payload) {
  return payload.as<Fp8>() ? static_cast<int>(payload.x.columns) : payload.x.row_bytes();
}

// A token's scales travel behind its values.
int scales_offset(const Payload& payload) { return round_up(value_bytes(payload), 16); }

Matrix scales_in(const Matrix& tokens, const Payload& payload) {
  return {tokens.data + scales_offset(payload), tokens.pitch};
}

int scales_bytes(const Payload& payload) {
  if (const auto* scaled = payload.as<Scaled>()) return scaled->scales.row_bytes();
  return ceil_div(value_bytes(payload), kBlockValues) * sizeof(float);
}

Weights weights_of(const Tensor& weights) { return {weights.data, weights.type()}; }

// Completes one of a hop's two `Probs` for a step, or gives none if the call has no probs.
Probs move_probs(Probs probs, ProbStep step, const Tensor& by_token, const Tensor& by_row,
                 int first_token = 0) {
  if (!by_token && !by_row) return {};
  probs.step = step;
  probs.bytes = (by_token ? by_token : by_row).element.itemsize;
  probs.by_token = by_token.data + int64_t{first_token} * by_token.row_bytes();
  probs.by_row = by_row.data;
  // Between nodes, a token's probs are the last bytes of its row.
  if (probs.pitch) probs.window += probs.pitch - probs.top_k * probs.bytes;
  return probs;
}

// The part that both kinds of hop share. `round` is 0 in one node.
Hop received_part(const Node& node, const PlanTables& t, int round) {
  Hop hop{};
  if (node.has_peers()) hop.check.failed = &node.header()->control.failed;
  if (node.keeps_statistics) {
    hop.check.update.counters = &node.header()->counters;
    hop.check.update.history = node.history();
  }
  hop.pulls = {t.pulls, reinterpret_cast<const Range*>(t.bounds.pulls + round), t.row_indices,
               t.tokens_received, 0};
  hop.pushes = {t.pushes, reinterpret_cast<const Range*>(t.bounds.pushes + round), t.row_indices,
                t.tokens_received, 0};
  hop.node_probs.top_k = t.top_k;
  hop.node_probs.entries = reinterpret_cast<const Range*>(t.bounds.entries + round);
  hop.node_probs.origins = t.origins;
  hop.node_probs.row_indices = t.row_indices;
  hop.real_rows = t.bounds.idle + 3;
  if (round > 0) return hop;
  const int most_padding = node.local_experts * (t.request.pad_multiple - 1);
  const int most_idle = t.request.is_static() ? t.num_rows : std::min(t.num_rows, most_padding);
  hop.padding = {t.row_indices, t.bounds.idle, most_idle, t.request.zero_unused != 0};
  return hop;
}

Hop intranode_hop(const Node& node, const PlanTables& t, int64_t staged_offset,
                  int64_t staged_pitch, int row_bytes) {
  const int tokens = t.routing.tokens;
  Hop hop = received_part(node, t, 0);
  hop.last = true;
  hop.departures = {nullptr, nullptr, nullptr, tokens, 1};
  hop.staging = {node.own_window() + staged_offset, staged_pitch};
  if (node.has_peers()) hop.tokens = {node.windows + staged_offset, staged_pitch};
  hop.slots = {node.windows + t.layout.slots, slot_pitch(row_bytes)};
  hop.own_slots = {node.own_window() + t.layout.slots, slot_pitch(row_bytes)};
  hop.sums = {nullptr, nullptr, t.sources, tokens, t.top_k};
  hop.node_probs.window = node.windows + t.layout.probs;
  hop.own_probs.window = node.own_window() + t.layout.probs;
  hop.own_probs.tokens = tokens;
  hop.own_probs.columns = t.routing.columns;
  hop.own_probs.top_k = t.top_k;
  hop.own_probs.routing_indices = t.routing_indices;
  hop.own_probs.sources = t.sources;
  return hop;
}

Hop round_hop(const Node& node, const PlanTables& t, const Round& round) {
  const int64_t pitch = round.pitch;
  const WindowLayout& layout = t.layout;
  const auto rows = [&](char* window, int64_t first_row) {
    return Matrix{window + layout.staged + first_row * pitch, pitch};
  };
  // The tables count a forwarder's tokens through all the rounds, but a buffer holds one round's.
  // So these rows are where the first round's would lie, if this round's lay at the start.
  const int64_t earlier = int64_t{round.number} * layout.sizes.rounds.span;
  const int64_t tokens_row = layout.receive_row(round.number) - earlier;
  const int64_t slots_row = layout.slots_row() - earlier * layout.sizes.slots_per_token;
  const int64_t first_route = int64_t{round.first_token} * t.top_k;

  Hop hop = received_part(node, t, round.number);
  hop.forwards = true;
  hop.last = round.last;
  hop.departures = {nullptr, nullptr, t.own_sources + first_route, round.tokens, t.top_k};
  hop.first_token = round.first_token;
  hop.staging = rows(node.own_window(), 0);
  hop.tokens = rows(node.windows, tokens_row);
  hop.own_tokens = rows(node.own_window(), tokens_row);
  hop.slots = rows(node.windows, slots_row);
  hop.own_slots = rows(node.own_window(), slots_row);
  hop.sums = {nullptr, nullptr, t.sources + earlier * t.top_k, round.forwarded, t.top_k};
  hop.node_sums = rows(node.own_window(), layout.receive_row(round.number));
  hop.node_probs.window = hop.tokens.data;
  hop.node_probs.pitch = hop.own_probs.pitch = pitch;
  hop.own_probs.window = hop.staging.data;
  hop.own_probs.tokens = round.tokens;
  hop.own_probs.columns = t.routing.columns;
  hop.own_probs.top_k = t.top_k;
  hop.own_probs.routing_indices = t.own_routing_indices + first_route;
  hop.own_probs.prob_indices = t.own_prob_indices + first_route;
  return hop;
}

// All of a contiguous result.
Span span_of(const Tensor& result) {
  return {result.data, result.length * result.row_bytes(),
          static_cast<char>(result.element.poison)};
}

FailureCheck marking(FailureCheck check, const Tensor& rows, const Tensor& scalars = {}) {
  check.rows = span_of(rows);
  check.scalars = span_of(scalars);
  return check;
}

SumParams sum_of(const Hop& hop, const Table& table, const Reduction& reduction) {
  SumParams p{};
  p.table = table;
  p.rows = reduction.rows.matrix();
  p.row_bytes = reduction.rows.row_bytes();
  p.type = reduction.rows.type();
  p.weights = weights_of(reduction.weights);
  p.check = hop.check;
  return p;
}

// Makes `p` the sum that writes the hop's part of `y` and of `probs`.
void write_results(const Hop& hop, const Reduction& reduction, const Tensor& row_probs,
                   SumParams& p) {
  p.to.local = reduction.y.matrix(hop.first_token);
  p.probs = move_probs(hop.own_probs, kReturnProbs, reduction.probs, row_probs, hop.first_token);
  if (!hop.last) return;
  p.check = marking(hop.check, reduction.y, reduction.probs);
  p.check.update.calls = 1;
}

}  // namespace

FailureCheck marking(FailureCheck check, const Payload& payload) {
  const auto* columns = payload.as<ScaleColumns>();
  const auto* weighted = payload.as<Weighted>();
  return marking(check, columns ? columns->row_scales : payload.rows,
                 weighted ? weighted->dots : payload.row_probs);
}

Hop make_hop(const Node& node, const PlanTables& tables, const Payload& payload,
             const std::optional<Round>& round) {
  if (round) return round_hop(node, tables, *round);
  if (!has_scales(payload)) {
    return intranode_hop(node, tables, tables.layout.staged, value_bytes(payload), 0);
  }
  // Staged in the slots, since `x` may be the zero-copy input.
  const int token_bytes = scales_offset(payload) + scales_bytes(payload);
  return intranode_hop(node, tables, tables.layout.slots, slot_pitch(token_bytes), 0);
}

Hop make_hop(const Node& node, const PlanTables& tables, const Reduction& reduction,
             const std::optional<Round>& round) {
  if (round) return round_hop(node, tables, *round);
  return intranode_hop(node, tables, 0, 0, reduction.rows.row_bytes());
}

void stage(const Hop& hop, const Payload& payload, const Launcher& launcher) {
  const auto* scaled = payload.as<Scaled>();
  ScatterParams p{};
  p.table = hop.departures;
  p.from.local = payload.x.matrix(hop.first_token);
  p.out = hop.staging;
  p.row_bytes = value_bytes(payload);
  p.probs = move_probs(hop.own_probs, kStageProbs, payload.probs, {}, hop.first_token);
  p.check = hop.check;
  if (payload.as<Fp8>()) {
    Fp8ScatterParams fp8{};
    fp8.scatter = p;
    fp8.type = payload.x.type();
    fp8.hidden = p.row_bytes;
    fp8.scales = scales_in(hop.staging, payload);
    return scatter_rows_fp8(fp8, launcher);
  }
  if (payload.in_place && !scaled) {
    p.row_bytes = 0;
    if (!payload.probs) return;
  }
  scatter_rows(p, launcher);
  if (!scaled) return;
  p.from.local = scaled->scales.matrix(hop.first_token);
  p.out = scales_in(hop.staging, payload);
  p.row_bytes = scaled->scales.row_bytes();
  p.probs = {};
  scatter_rows(p, launcher);
}

void pull(const Hop& hop, const Payload& payload, const Launcher& launcher) {
  ScatterParams p{};
  p.table = hop.pulls;
  p.from = {hop.forwards ? hop.own_tokens : payload.x.matrix(), hop.tokens};
  p.out = payload.rows.matrix();
  p.row_bytes = payload.rows.row_bytes();
  p.padding = hop.padding;
  p.probs = move_probs(hop.node_probs, kPullProbs, hop.forwards ? Tensor{} : payload.probs,
                       payload.row_probs);
  p.check = hop.last ? marking(hop.check, payload) : hop.check;
  if (hop.last && !payload.as<ScaleColumns>()) {
    p.check.update.calls = 1;
    p.check.update.rows = hop.real_rows;
    p.check.update.is_forward = payload.is_forward;
  }
  if (const auto* weighted = payload.as<Weighted>()) {
    return scatter_rows_weighted({p, payload.x.type(), weights_of(weighted->weights),
                                  weighted->saved_rows.matrix(), weights_of(weighted->dots)},
                                 launcher);
  }
  if (const auto* form = payload.as<Fp8>()) {
    Fp8ScatterParams fp8{};
    fp8.scatter = p;
    fp8.type = payload.x.type();
    fp8.hidden = value_bytes(payload);
    fp8.local_is_fp8 = hop.forwards;
    fp8.dequantises = !form->row_scales;
    fp8.scales = form->row_scales.matrix();
    if (hop.last) fp8.scales_span = span_of(form->row_scales);
    return scatter_rows_fp8(fp8, launcher);
  }
  scatter_rows(p, launcher);
  if (const auto* scaled = payload.as<Scaled>()) {
    p.from.local = hop.forwards ? scales_in(hop.own_tokens, payload) : scaled->scales.matrix();
    if (hop.tokens.data) p.from.windows = scales_in(hop.tokens, payload);
    p.out = scaled->row_scales.matrix();
    p.row_bytes = scaled->row_scales.row_bytes();
    p.probs = {};
    p.check = hop.last ? marking(hop.check, scaled->row_scales) : hop.check;
    scatter_rows(p, launcher);
  }
}

void push(const Hop& hop, const Reduction& reduction, const Launcher& launcher) {
  SumParams p = sum_of(hop, hop.pushes, reduction);
  p.to.windows = hop.slots;
  p.probs = move_probs(hop.node_probs, kPushProbs, {}, reduction.row_probs);
  sum_rows(p, launcher);
}

void sum_slots(const Hop& hop, const Reduction& reduction, const Launcher& launcher) {
  SumParams p = sum_of(hop, hop.sums, reduction);
  p.slots = hop.own_slots;
  if (hop.forwards) {
    p.to.local = hop.node_sums;
  } else {
    write_results(hop, reduction, reduction.row_probs, p);
  }
  sum_rows(p, launcher);
}

void sum_nodes(const Hop& hop, const Reduction& reduction, const Launcher& launcher) {
  SumParams p = sum_of(hop, hop.departures, reduction);
  p.rows = hop.staging;
  p.weights = {};
  write_results(hop, reduction, {}, p);
  sum_rows(p, launcher);
}

}  // namespace hybrid_ep
