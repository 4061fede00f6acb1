#include "host/layout.h"

namespace hybrid_ep {
namespace {

constexpr int64_t kWidestProbBytes = 8;

int bounds_length(const Rounds& rounds) { return 1 + (rounds.most ? rounds.most : kSlices); }

// The identity and the `Bounds`, in whole 16-byte units.
int64_t head_words(const Rounds& rounds) { return round_up(2 + 3 * bounds_length(rounds) + 5, 4); }

int64_t round_counts_length(const Rounds& rounds) {
  return rounds.most ? int64_t{2} * rounds.most * (rounds.span / rounds.tokens) : 0;
}

int clamp_to_int(int64_t value) { return static_cast<int>(std::min<int64_t>(value, INT_MAX)); }

}  // namespace

WindowLayout::WindowLayout(const Config& config, const WindowSizes& sizes)
    : sizes(sizes),
      local_ranks(config.local_ranks),
      local_experts(config.local_experts),
      spare_experts(config.spare_experts),
      has_slots(config.local_ranks > 1) {
  const auto planning_at = [&](int64_t start, int64_t routes) {
    const int spare = config.nodes * local_ranks * spare_experts;
    return PlanRegion(start, local_ranks, config.num_experts, spare, routes, sizes.rounds.most);
  };
  // Returns the end of a region of rows, which replicas use too.
  const auto share_with_replicas = [&](int64_t start, int64_t bytes) {
    bytes = std::max(bytes, sizes.replica_bytes);
    const int64_t each = sizes.replica_bytes ? bytes / spare_experts : kWindowStride;
    replicas = start, replica_pitch = each - each % kReplicaPieceBytes;
    return start + bytes;
  };
  if (config.nodes > 1) {
    const int64_t rows = slots_row() + int64_t{sizes.slots_per_token} * sizes.rounds.buffer_rows;
    const int64_t handshakes_end = sizeof(WindowHeader) + Handshakes::bytes(config.nodes);
    staged = std::max({kHeaderBytes, round_up<int64_t>(handshakes_end, 1024), sizes.start});
    metadata_bytes = RoutingMetadata::size(sizes.rounds.most, sizes.rounds.tokens, sizes.top_k);
    planning = planning_at(round_up<int64_t>(staged + 2 * config.nodes * metadata_bytes, 128),
                           sizes.routes);
    nbytes = std::max(share_with_replicas(staged, rows * sizes.rounds.widest_pitch), planning.end);
    return;
  }
  const int64_t first_routes = int64_t{config.max_tokens} * config.top_k;
  const int64_t tokens_bytes = sizes.max_tokens * slot_pitch(sizes.token_bytes);
  planning = planning_at(kHeaderBytes, first_routes);
  staged = round_up<int64_t>(planning.end, 1024);
  slots = round_up<int64_t>(staged + has_slots * tokens_bytes, 1024);
  probs = round_up<int64_t>(share_with_replicas(slots, sizes.slots_per_token * tokens_bytes), 128);
  nbytes = round_up<int64_t>(probs + sizes.routes * kWidestProbBytes, 128);
  if (sizes.routes > first_routes) {
    // Routes are counted before the barrier, while a peer may be pushing to a later layout's slots.
    const int64_t block_counts = planning.block_counts;
    planning = planning_at(nbytes, sizes.routes);
    planning.block_counts = block_counts;
    nbytes = planning.end;
  }
}

std::pair<int64_t, int64_t> WindowLayout::transfers() const {
  if (!sizes.rounds.most) return {0, 0};
  return {staged, std::max(staged + slots_row() * sizes.rounds.widest_pitch, planning.summary)};
}

int64_t WindowLayout::replica_words() const {
  if (!spare_experts) return 0;
  const int listed = local_ranks * spare_experts * sizeof(Replica) / sizeof(int);
  return round_up(listed + (local_ranks * local_experts + 1) + spare_experts + 1, 4);
}

std::array<int64_t, 4> WindowLayout::table_words() const {
  constexpr int64_t kForRow = 1 + sizeof(Origin) / sizeof(int), kItem = sizeof(Item) / sizeof(int);
  const bool forwards = sizes.rounds.most > 0;
  return {head_words(sizes.rounds) + replica_words() + (forwards ? 2 * sizes.routes : 0) +
              round_counts_length(sizes.rounds),
          (forwards ? 3 : 2) * sizes.top_k, kForRow, (1 + has_slots) * kItem};
}

PlanTables::PlanTables(const WindowLayout& layout, const Request& request, const Tensor& memory,
                       const TableSpace& space)
    : layout(layout), request(request) {
  const WindowSizes& sizes = layout.sizes;
  const bool forwards = sizes.rounds.most > 0;
  // How many experts a map gives one token, only the device can tell.
  const int64_t known_top_k =
      request.is_map ? std::min<int64_t>(sizes.top_k, request.columns) : request.columns;
  // A routing that does not fit is planned with no tokens, only to tell the group its size.
  const bool fits = request.tokens <= sizes.max_tokens && known_top_k <= sizes.top_k;
  top_k = forwards ? sizes.top_k : clamp_to_int(known_top_k);
  routing = {};
  routing.tokens = fits ? clamp_to_int(request.tokens) : 0;
  routing.columns = clamp_to_int(request.columns);
  routing.top_k = top_k;
  routing.tokens_wanted = clamp_to_int(request.tokens);
  routing.top_k_wanted = clamp_to_int(known_top_k);

  int* next = memory.as<int>();
  const auto take = [&](int64_t words) { return (next += words) - words; };
  identity = reinterpret_cast<uint64_t*>(take(2));
  bounds.entries = take(bounds_length(sizes.rounds));
  bounds.pulls = take(bounds_length(sizes.rounds));
  bounds.pushes = take(bounds_length(sizes.rounds));
  bounds.idle = take(4);
  bounds.most_tokens = take(1);
  int* const head_end = next = memory.as<int>() + head_words(sizes.rounds);
  blocks = layout.local_experts;
  if (request.is_balanced()) {
    blocks += replicas.spare_experts = layout.spare_experts;
    replicas.list = reinterpret_cast<Replica*>(next);
    take(layout.local_ranks * layout.spare_experts * sizeof(Replica) / sizeof(int));
    replicas.first = take(layout.local_ranks * layout.local_experts + 1);
    replicas.borrowed = take(layout.spare_experts);
    replicas.routed_rows = take(1);
  }
  next = place_received(head_end + layout.replica_words(), space);
  const int64_t own_routes = int64_t{routing.tokens} * top_k;
  routing_indices = take(forwards ? sizes.routes : own_routes);
  sources = take(forwards ? sizes.routes : own_routes);
  own_routing_indices = take(forwards * own_routes);
  own_sources = take(forwards * own_routes);
  own_prob_indices = take(forwards * own_routes);
  round_counts = take(round_counts_length(sizes.rounds));
  if (next - memory.as<int>() > memory.length) {
    throw std::length_error("the memory is too short for this plan's tables");
  }
}

int* PlanTables::place_received(int* start, const TableSpace& new_space) {
  space = new_space;
  num_rows = request.is_static() ? request.static_rows : clamp_to_int(space.rows);
  tokens_received = clamp_to_int(space.tokens);
  // In order of alignment: 16 bytes, 8 and 4.
  pulls = reinterpret_cast<Item*>(start);
  pushes = pulls + space.tokens;
  origins = reinterpret_cast<Origin*>(pushes + layout.has_slots * space.tokens);
  row_indices = reinterpret_cast<int*>(origins + space.rows);
  return row_indices + space.rows;
}

}  // namespace hybrid_ep
