#include "host/hop.h"

namespace hybrid_ep {
namespace {

bool has_scales(const Payload& payload) { return payload.recipe() || payload.as<Scaled>(); }

// The bytes of a token's values on their way.
int value_bytes(const Payload& payload) {
  return payload.recipe() ? static_cast<int>(payload.x.columns) : payload.x.row_bytes();
}

// A token's scales travel behind its values.
int scales_offset(const Payload& payload) { return round_up(value_bytes(payload), 16); }

Matrix scales_in(const Matrix& tokens, const Payload& payload) {
  return tokens.data ? Matrix{tokens.data + scales_offset(payload), tokens.pitch} : Matrix{};
}

int scales_bytes(const Payload& payload) {
  if (const auto* scaled = payload.as<Scaled>()) return scaled->scales.row_bytes();
  return ceil_div(value_bytes(payload), kBlockValues) * sizeof(uint32_t);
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
  if (step != kReturnProbs) probs.sources = nullptr;
  // Between nodes, a token's probs are the last bytes of its row.
  if (probs.pitch) probs.window += probs.pitch - probs.top_k * probs.bytes;
  return probs;
}

// With no jobs, and no results to mark.
Mover idle_mover(const Node& node, const BarrierParams& barrier) {
  Mover mover{};
  mover.barrier = barrier;
  mover.chunk_tokens = 1;
  mover.delays = node.delays;
  if (node.keeps_statistics) {
    mover.update.counters = &node.header()->counters;
    mover.update.history = node.history();
  }
  return mover;
}

// The part that both kinds of hop share. `round` is 0 in one node.
Hop received_part(const Node& node, const BarrierParams& barrier, const PlanTables& t, int round) {
  Hop hop{};
  hop.mover = idle_mover(node, barrier);
  const int slices = node.nodes > 1 ? 1 : kSlices;
  hop.pulls = {t.pulls, t.bounds.pulls + round, slices, t.row_indices, t.tokens_received, 0};
  hop.pushes = {t.pushes, t.bounds.pushes + round, slices, t.row_indices, t.tokens_received, 0};
  hop.top_k = t.layout.sizes.top_k;
  hop.node_probs.top_k = t.top_k;
  hop.node_probs.entries = reinterpret_cast<const Range*>(t.bounds.entries + round);
  hop.node_probs.origins = t.origins;
  hop.node_probs.row_indices = t.row_indices;
  hop.real_rows = t.bounds.idle + 3;
  hop.routed_rows = t.request.is_balanced() ? t.replicas.routed_rows : hop.real_rows;
  if (round > 0) return hop;
  const int most_padding = t.blocks * (t.request.pad_multiple - 1);
  const int most_idle = t.request.is_static() ? t.num_rows : std::min(t.num_rows, most_padding);
  hop.padding = {t.row_indices, t.bounds.idle, most_idle, t.request.zero_unused != 0};
  return hop;
}

Hop intranode_hop(const Node& node, const BarrierParams& barrier, const PlanTables& t,
                  int64_t staged_offset, int64_t pitch) {
  const int tokens = t.routing.tokens;
  Hop hop = received_part(node, barrier, t, 0);
  hop.last = true;
  hop.departures = {nullptr, nullptr, 0, nullptr, tokens, 1};
  if (node.has_peers()) {
    hop.mover.most_tokens = t.bounds.most_tokens;
    hop.mover.chunk_tokens = std::max<int64_t>(1, node.chunk_bytes / std::max<int64_t>(1, pitch));
    hop.staging = {node.own_window() + staged_offset, pitch};
    hop.tokens = {node.windows + staged_offset, pitch};
  }
  hop.slots = {node.windows + t.layout.slots, pitch};
  hop.own_slots = {node.own_window() + t.layout.slots, pitch};
  hop.sums = {nullptr, nullptr, 0, t.sources, tokens, t.top_k};
  hop.node_probs.window = node.windows + t.layout.probs;
  hop.own_probs.window = node.own_window() + t.layout.probs;
  hop.own_probs.tokens = tokens;
  hop.own_probs.columns = t.routing.columns;
  hop.own_probs.top_k = t.top_k;
  hop.own_probs.routing_indices = t.routing_indices;
  hop.own_probs.sources = t.sources;
  return hop;
}

Hop round_hop(const Node& node, const BarrierParams& barrier, const PlanTables& t,
              const Round& round) {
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

  Hop hop = received_part(node, barrier, t, round.number);
  hop.forwards = true;
  hop.last = round.last;
  hop.departures = {nullptr, nullptr, 0, t.own_sources + first_route, round.tokens, t.top_k};
  hop.first_token = round.first_token;
  hop.staging = rows(node.own_window(), 0);
  hop.tokens = rows(node.windows, tokens_row);
  hop.own_tokens = rows(node.own_window(), tokens_row);
  hop.slots = rows(node.windows, slots_row);
  hop.own_slots = rows(node.own_window(), slots_row);
  hop.sums = {nullptr, nullptr, 0, t.sources + earlier * t.top_k, round.forwarded, t.top_k};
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

// The matrix that gets a scale's bytes for each row, or none.
Tensor row_scales_of(const Payload& payload) {
  if (const auto* scaled = payload.as<Scaled>()) return scaled->row_scales;
  if (const auto* fp8 = payload.as<Fp8>()) return fp8->row_scales;
  return {};
}

// Weaving slows the vectorised FP8 movers, so they make all their writes first. Only wide tokens
// that stay quantised have the TMA one. All ranks must cut the same chunks, so this depends on what
// their signatures compare, and not on the kernel that a rank's GPU or alignment gives it.
bool is_one_chunk(const Payload& payload) {
  constexpr int kWideToken = 4608;  // values
  return payload.recipe() && !(row_scales_of(payload) && value_bytes(payload) >= kWideToken);
}

// Makes one side of `p` copy the hop's own tokens to this rank's window.
void add_staging(const Hop& hop, const Payload& payload, Side side, ScatterParams& p) {
  // Tokens with scales have a place of their own.
  if (has_scales(payload) || !payload.in_place) p.mover.tables[side] = hop.departures;
  p.mover.probs[side] = move_probs(hop.own_probs, kStageProbs, payload.probs, {}, hop.first_token);
  p.out[side] = hop.staging;
  if (has_scales(payload)) p.scales.out[side] = scales_in(hop.staging, payload);
}

Fp8ScatterParams with_fp8(const ScatterParams& p, const Payload& payload, bool local_is_fp8,
                          bool dequantises) {
  return {p, payload.x.type(), value_bytes(payload), local_is_fp8, dequantises, payload.recipe()};
}

// Launches the kernel for the payload's form, with no weights.
void scatter(ScatterParams& p, const Payload& payload, bool local_is_fp8, bool dequantises,
             const Launcher& launcher) {
  if (Scales& s = p.scales; has_scales(payload)) {
    s.bytes = scales_bytes(payload);
    s.alignment = common_alignment(s.bytes, {s.from.local, s.from.windows, s.out[0], s.out[1]});
  }
  if (!payload.recipe()) return scatter_rows(p, launcher);
  scatter_rows_fp8(with_fp8(p, payload, local_is_fp8, dequantises), launcher);
}

void mark_results(const Hop& hop, const Payload& payload, Mover& mover) {
  std::copy_n(results_of(payload).begin(), 3, mover.results);
  if (payload.as<ScaleColumns>()) return;
  mover.update.calls = 1;
  mover.update.rows = hop.real_rows;
  mover.update.routed_rows = hop.routed_rows;
  mover.update.is_forward = payload.is_forward;
}

SumParams sum_of(const Hop& hop, const Table& reads, const Reduction& reduction) {
  SumParams p{};
  p.mover = hop.mover;
  p.mover.tables[kReads] = reads;
  p.rows = reduction.rows.matrix();
  p.row_bytes = reduction.rows.row_bytes();
  p.most_sources = hop.top_k;
  p.type = reduction.rows.type();
  p.weights = weights_of(reduction.weights);
  return p;
}

// Makes `p` the sum that writes the hop's part of `y` and of `probs`.
void write_results(const Hop& hop, const Reduction& reduction, const Tensor& row_probs,
                   SumParams& p) {
  p.to.local = reduction.y.matrix(hop.first_token);
  p.mover.probs[kReads] =
      move_probs(hop.own_probs, kReturnProbs, reduction.probs, row_probs, hop.first_token);
  if (!hop.last) return;
  std::copy_n(results_of(reduction).begin(), 3, p.mover.results);
  p.mover.update.calls = 1;
}

}  // namespace

Results results_of(const Payload& payload) {
  const auto* columns = payload.as<ScaleColumns>();
  const auto* weighted = payload.as<Weighted>();
  return {span_of(columns ? columns->row_scales : payload.rows),
          span_of(weighted ? weighted->dots : payload.row_probs), span_of(row_scales_of(payload))};
}

Results results_of(const Reduction& reduction) {
  return {span_of(reduction.y), span_of(reduction.probs)};
}

Results results_of(const Replication& moved) { return {span_of(moved.result)}; }

int token_bytes(const Payload& payload) {
  if (!has_scales(payload)) return value_bytes(payload);
  return scales_offset(payload) + scales_bytes(payload);
}

Hop make_hop(const Node& node, const BarrierParams& barrier, const PlanTables& tables,
             const Payload& payload, const std::optional<Round>& round) {
  if (round) return round_hop(node, barrier, tables, *round);
  if (!has_scales(payload)) {
    return intranode_hop(node, barrier, tables, tables.layout.staged, value_bytes(payload));
  }
  // Staged in the slots, since `x` may be the zero-copy input.
  const int64_t pitch = slot_pitch(token_bytes(payload));
  return intranode_hop(node, barrier, tables, tables.layout.slots, pitch);
}

Hop make_hop(const Node& node, const BarrierParams& barrier, const PlanTables& tables,
             const Reduction& reduction, const std::optional<Round>& round) {
  if (round) return round_hop(node, barrier, tables, *round);
  Hop hop = intranode_hop(node, barrier, tables, 0, slot_pitch(reduction.rows.row_bytes()));
  // The benchmark times the push alone, with no `y`.
  hop.sums.count = static_cast<int>(reduction.y.length);
  return hop;
}

void stage(const Hop& hop, const Payload& payload, const Launcher& launcher) {
  ScatterParams p{};
  p.mover = hop.mover;
  p.from.local = payload.x.matrix(hop.first_token);
  p.row_bytes = value_bytes(payload);
  if (const auto* scaled = payload.as<Scaled>()) {
    p.scales.from.local = scaled->scales.matrix(hop.first_token);
  }
  add_staging(hop, payload, kReads, p);
  scatter(p, payload, /*local_is_fp8=*/false, /*dequantises=*/false, launcher);
}

void pull(const Hop& hop, const Payload& payload, const Launcher& launcher) {
  ScatterParams p{};
  Mover& mover = p.mover = hop.mover;
  if (is_one_chunk(payload)) mover.most_tokens = nullptr;
  mover.tables[kReads] = hop.pulls;
  mover.probs[kReads] = move_probs(hop.node_probs, kPullProbs,
                                   hop.forwards ? Tensor{} : payload.probs, payload.row_probs);
  p.from = {hop.forwards ? hop.own_tokens : payload.x.matrix(), hop.tokens};
  p.out[kReads] = payload.rows.matrix();
  p.row_bytes = payload.rows.row_bytes();
  p.scales.out[kReads] = row_scales_of(payload).matrix();
  if (const auto* scaled = payload.as<Scaled>()) {
    p.scales.from = {hop.forwards ? scales_in(hop.own_tokens, payload) : scaled->scales.matrix(),
                     scales_in(hop.tokens, payload)};
  }
  p.padding = hop.padding;
  mover.signals = !hop.forwards && !mover.barrier.alone();
  mover.pulls_inputs = hop.forwards || (mover.signals && !has_scales(payload));
  if (mover.signals) add_staging(hop, payload, kWrites, p);
  if (hop.last) mark_results(hop, payload, mover);
  if (const auto* weighted = payload.as<Weighted>()) {
    const Weights weights = weights_of(weighted->weights), dots = weights_of(weighted->dots);
    const Matrix saved = weighted->saved_rows.matrix();
    if (!payload.recipe()) {
      return scatter_rows_weighted({p, payload.x.type(), weights, saved, dots}, launcher);
    }
    const auto fp8 = with_fp8(p, payload, /*local_is_fp8=*/hop.forwards, /*dequantises=*/true);
    return scatter_rows_weighted_fp8({fp8, weights, saved, dots}, launcher);
  }
  scatter(p, payload, /*local_is_fp8=*/hop.forwards, /*dequantises=*/!row_scales_of(payload),
          launcher);
}

void push_and_sum(const Hop& hop, const Reduction& reduction, const Launcher& launcher) {
  SumParams p = sum_of(hop, hop.sums, reduction);
  p.slots = hop.own_slots;
  p.mover.signals = !p.mover.barrier.alone();
  if (p.mover.signals) {
    p.mover.tables[kWrites] = hop.pushes;
    p.mover.probs[kWrites] = move_probs(hop.node_probs, kPushProbs, {}, reduction.row_probs);
    p.to.windows = hop.slots;
  }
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

void replicate(const Node& node, const BarrierParams& barrier, const PlanTables& tables,
               const Replication& moved, int pass, const Launcher& launcher) {
  const int64_t pitch = tables.layout.replica_pitch, start = pass * pitch;
  const int64_t expert_bytes = moved.replicas.columns * moved.replicas.element.itemsize;
  ReplicateParams p{};
  p.replicas = tables.replicas;
  p.local_experts = node.local_experts;
  p.first_expert = moved.first_expert;
  p.count = static_cast<int>(moved.experts.size());
  if (p.count > kMaxListedExperts) throw std::length_error("too many experts for one launch");
  for (int i = 0; i < p.count; ++i)
    p.experts[i] = reinterpret_cast<char*>(moved.experts[i] + start);
  p.slots = {moved.replicas.data + start, expert_bytes};
  p.windows = {node.windows + tables.layout.replicas, pitch};
  p.bytes = std::min(pitch, expert_bytes - start);

  Mover& mover = p.mover = idle_mover(node, barrier);
  mover.known_tokens = static_cast<int>(ceil_div<int64_t>(p.bytes, kReplicaPieceBytes));
  mover.chunk_tokens = std::max(1, node.chunk_bytes / kReplicaPieceBytes);
  mover.signals = !barrier.alone();
  // Between nodes, a peer that has failed may go on receiving into its window.
  mover.pulls_inputs = node.nodes > 1;
  mover.tables[kReads].count = mover.known_tokens;
  mover.tables[kWrites].count = mover.signals ? mover.known_tokens : 0;
  // A failure is final, so the last pass marks the result for them all.
  if (start + p.bytes == expert_bytes) std::copy_n(results_of(moved).begin(), 3, mover.results);
  moved.returns ? sum_replicas(p, moved.replicas.type(), launcher) : copy_replicas(p, launcher);
}

}  // namespace hybrid_ep
