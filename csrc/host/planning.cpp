// The back end's planning steps. kernels/plan.h and kernels/plan_internode.h have the scheme.
#include <chrono>

#include "host/backend.h"

namespace hybrid_ep {
namespace {

constexpr std::chrono::milliseconds kPollTime{50};

RowLayout row_layout(const Request& request) {
  return {request.pad_multiple, request.static_rows, request.expert_capacity};
}

RoutingMetadata metadata_of(const Node& node, const WindowLayout& layout, bool is_received) {
  const int64_t bytes = layout.metadata_bytes;
  char* const sent = node.own_window() + layout.staged;
  return {sent + is_received * node.nodes * bytes, bytes, node.node, sent + node.node * bytes};
}

void set_routing(PlanTables& tables, const Tensor& routing) {
  tables.routing.data = routing.data;
  tables.routing.id_bytes = routing.element.itemsize;
}

PublishParams publish_params(const PlanContext& context, const PlanTables& tables) {
  return {context, tables.routing, tables.routing_indices, tables.sources};
}

FillParams fill_params(const PlanContext& context, const PlanTables& tables) {
  FillParams p{};
  p.context = context;
  p.row_layout = row_layout(tables.request);
  p.space_for_rows = static_cast<int>(tables.space.rows);
  p.space_for_tokens = static_cast<int>(tables.space.tokens);
  p.routing_indices = tables.routing_indices;
  p.sources = tables.sources;
  p.bounds = tables.bounds;
  p.pulls = tables.pulls;
  p.pushes = tables.pushes;
  p.origins = tables.origins;
  p.row_indices = tables.row_indices;
  return p;
}

}  // namespace

PlanTables Backend::plan(uintptr_t stream, uint64_t signature, const WindowLayout& layout,
                         const Request& request, const Tensor& routing, const Tensor& memory,
                         const TableSpace& space, const Counts& counts, const Allocate& allocate) {
  PlanTables tables(layout, request, memory, space);
  set_routing(tables, routing);
  const PlanContext context = plan_context(tables, signature);
  operation(stream, [&] {
    const Launcher& launcher = step("plan");
    balance(signature, tables, tables.routing, counts, launcher);
    plan_in_node(plan_params(context, tables, counts), request.is_balanced(), launcher);
    if (!request.is_static()) finish_exact_plan(context, tables, allocate);
  });
  return tables;
}

void Backend::split_routes(PlanTables& tables, const Tensor& routing) {
  set_routing(tables, routing);
  hybrid_ep::split_routes({routing_context(tables.layout), tables.routing,
                           metadata_of(node, tables.layout, false), tables.request.is_static(),
                           tables.own_routing_indices, tables.own_sources, tables.own_prob_indices},
                          launcher());
}

void Backend::join_routes(uint64_t signature, const PlanTables& tables, const Tensor& forwarded,
                          const Tensor& round_counts, const Counts& counts) {
  const RoutingMetadata sent = metadata_of(node, tables.layout, false);
  const RoutingMetadata received = metadata_of(node, tables.layout, true);
  PublishParams publish = publish_params(plan_context(tables), tables);
  publish.routing = {};
  publish.routing.data = forwarded.data;
  publish.routing.id_bytes = sizeof(int16_t);
  publish.routing.tokens = static_cast<int>(forwarded.length);
  publish.routing.columns = publish.routing.top_k = tables.top_k;
  hybrid_ep::join_routes({publish.context, sent, received, tables.top_k, forwarded.as<int16_t>(),
                          tables.round_counts, round_counts.as<int>()},
                         launcher());
  balance(signature, tables, publish.routing, counts, launcher());
  hybrid_ep::publish_routes(publish, tables.request.is_balanced(), launcher());
  mark_rounds({publish.context, received, tables.top_k, tables.request.is_static()}, launcher());
}

void Backend::balance(uint64_t signature, const PlanTables& tables, const Routing& routing,
                      const Counts& counts, const Launcher& launcher) {
  if (!tables.request.is_balanced()) return;
  PlanContext context = routing_context(tables.layout, signature);
  context.meets = meets();
  const PublishParams unbalanced{context, routing, tables.routing_indices, tables.sources};
  balance_routes({unbalanced, tables.request.min_replica_rows, tables.replicas,
                  counts.expert_ids.as<int64_t>()},
                 launcher);
}

void Backend::complete_plan(PlanTables& tables, const Counts& counts, const Tensor& round_counts,
                            const Allocate& allocate) {
  const PlanContext context = plan_context(tables);
  hybrid_ep::complete_plan(plan_params(context, tables, counts), launcher());
  if (tables.request.is_static()) return;
  finish_exact_plan(context, tables, allocate);
  const int* const pinned = round_counts.as<int>();
  tables.host_round_counts.assign(pinned, pinned + 2 * context.rounds * node.nodes);
}

PlanParams Backend::plan_params(const PlanContext& context, const PlanTables& tables,
                                const Counts& counts) {
  PlanParams p{publish_params(context, tables), {}, fill_params(context, tables)};
  CountParams& count = p.count;
  count.context = context;
  count.row_layout = row_layout(tables.request);
  count.tokens_per_expert = counts.tokens_per_expert.as<int64_t>();
  count.padded_tokens_per_expert = counts.padded_tokens_per_expert.as<int64_t>();
  count.expert_offsets = counts.expert_offsets.as<int>();
  count.identity = tables.identity;
  count.bounds = tables.bounds;
  count.history = node.history();
  if (tables.request.is_static()) {
    count.overflowed = counts.overflowed.as<bool>();
    count.misrouting = &pinned_->misrouting;
  } else {
    sequence_ = sequence_ % INT_MAX + 1;
    count.host_counts = {pinned_->host_counts, sequence_};
  }
  return p;
}

void Backend::finish_exact_plan(const PlanContext& context, PlanTables& tables,
                                const Allocate& allocate) {
  // The tables are filled while the host waits, if their guessed space proves large enough.
  if (!await_host_counts(tables)) return;
  const RequiredSize& required = tables.required;
  const WindowSizes& sizes = tables.layout.sizes;
  if (required.bad_rank >= 0 || required.tokens > sizes.max_tokens || required.top_k > sizes.top_k)
    return;
  const TableSpace needed{tables.num_rows, tables.tokens_received};
  if (needed.rows > tables.space.rows || needed.tokens > tables.space.tokens) {
    const auto [fixed, for_token, for_row, for_received] = tables.layout.table_words();
    const Tensor memory = allocate(for_row * needed.rows + for_received * needed.tokens);
    tables.place_received(memory.as<int>(), needed);
    fill_tables(fill_params(context, tables), launcher());
  }
  tables.is_filled = true;
}

bool Backend::await_host_counts(PlanTables& tables) {
  step("await_counts");
  // Costs nothing here. After the wait, the device would be idle meanwhile.
  record();
  const uint64_t* const words = pinned_->host_counts;
  const int length = kHostCountsWords + tables.blocks;
  auto next_poll = std::chrono::steady_clock::now() + kPollTime;
  // The barrier's timeout bounds this. The acquires pair with the kernels' fences: what they wrote
  // before is visible after.
  for (int arrived = 0; arrived < length;) {
    if (__atomic_load_n(words + arrived, __ATOMIC_ACQUIRE) >> 32 == sequence_) {
      ++arrived;
    } else if (__atomic_load_n(&pinned_->status.failure, __ATOMIC_ACQUIRE)) {
      return false;
    } else if (std::chrono::steady_clock::now() > next_poll) {
      check_stream();
      on_wait_();
      next_poll = std::chrono::steady_clock::now() + kPollTime;
    }
  }
  const auto word = [&](int index) { return static_cast<int32_t>(words[index]); };
  const uint64_t bad_id = words[kBadIdHigh] << 32 | (words[kBadIdLow] & UINT32_MAX);
  tables.required = {word(kTokensWanted), word(kTopKWanted), word(kBadRank),
                     static_cast<int64_t>(bad_id)};
  tables.num_rows = word(kNumRows);
  tables.tokens_received = word(kTokensReceived);
  tables.split_sizes.assign(words + kHostCountsWords, words + length);
  return !__atomic_load_n(&pinned_->status.failure, __ATOMIC_ACQUIRE);
}

PlanContext Backend::plan_context(const PlanTables& tables, uint64_t signature) const {
  PlanContext c = routing_context(tables.layout, signature);
  c.experts = node.nodes * node.local_ranks * tables.blocks;
  return c;
}

PlanContext Backend::routing_context(const WindowLayout& layout, uint64_t signature) const {
  PlanContext c{};
  static_cast<BarrierParams&>(c) = barrier(signature);
  c.meets = meets() && node.nodes == 1;
  c.experts = node.num_experts;
  c.slots_per_token = layout.sizes.slots_per_token;
  c.node = node.node;
  c.rounds = layout.sizes.rounds.most;
  c.round_tokens = layout.sizes.rounds.tokens;
  c.buffer_rows = layout.sizes.rounds.buffer_rows;
  c.top_k = layout.sizes.top_k;
  c.region = layout.planning;
  return c;
}

}  // namespace hybrid_ep
