// The back end's planning steps. kernels/plan.h and kernels/plan_internode.h have the scheme.
#include <chrono>

#include "host/backend.h"

namespace hybrid_ep {
namespace {

constexpr std::chrono::milliseconds kPollTime{50};

RowLayout row_layout(const Request& request) {
  return {request.pad_multiple, request.static_rows, request.expert_capacity};
}

RoutingMetadata metadata_in(const Tensor& tensor) { return {tensor.data, tensor.columns}; }

void set_routing(PlanTables& tables, const Tensor& routing) {
  tables.routing.data = routing.data;
  tables.routing.id_bytes = routing.element.itemsize;
}

}  // namespace

void Backend::publish_routes(PlanTables& tables, const Tensor& routing) {
  set_routing(tables, routing);
  // No barrier follows for a rank that is alone, so `complete_plan` does this in the fastest order.
  if (node.has_peers()) hybrid_ep::publish_routes(publish_params(tables), launcher());
}

void Backend::split_routes(PlanTables& tables, const Tensor& routing, const Tensor& metadata) {
  set_routing(tables, routing);
  hybrid_ep::split_routes({plan_context(tables.layout), tables.routing, metadata_in(metadata),
                           tables.request.is_static(), tables.own_routing_indices,
                           tables.own_sources, tables.own_prob_indices},
                          launcher());
}

void Backend::join_routes(const PlanTables& tables, const Tensor& sent, const Tensor& received,
                          const Tensor& forwarded, const Tensor& round_counts) {
  PublishParams publish = publish_params(tables);
  publish.routing = {};
  publish.routing.data = forwarded.data;
  publish.routing.id_bytes = sizeof(int16_t);
  publish.routing.tokens = static_cast<int>(forwarded.length);
  publish.routing.columns = publish.routing.top_k = tables.top_k;
  hybrid_ep::join_routes({publish.context, metadata_in(sent), metadata_in(received), tables.top_k,
                          forwarded.as<int16_t>(), round_counts.as<int>()},
                         launcher());
  hybrid_ep::publish_routes(publish, launcher());
  mark_rounds({publish.context, metadata_in(received), tables.top_k, tables.request.is_static()},
              launcher());
}

void Backend::complete_plan(PlanTables& tables, const Counts& counts, const Allocate& allocate) {
  SizingParams sizing{publish_params(tables), {}};
  CountParams& count = sizing.count;
  count.context = sizing.publish.context;
  count.row_layout = row_layout(tables.request);
  count.tokens_per_expert = counts.tokens_per_expert.as<int64_t>();
  count.padded_tokens_per_expert = counts.padded_tokens_per_expert.as<int64_t>();
  count.expert_offsets = counts.expert_offsets.as<int>();
  count.identity = tables.identity;
  count.bounds = tables.bounds;
  count.counters = &node.header()->counters;
  count.history = node.history();
  if (tables.request.is_static()) {
    count.overflowed = counts.overflowed.as<bool>();
    count.misrouting = &pinned_->misrouting;
    return hybrid_ep::complete_plan({sizing, fill_params(tables)}, launcher());
  }

  sequence_ = sequence_ % INT_MAX + 1;
  count.host_counts = {pinned_->host_counts, sequence_};
  count_rows(sizing, launcher());
  // The tables are filled while the host waits, if their guessed space proves large enough.
  fill_tables(fill_params(tables), launcher());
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
    fill_tables(fill_params(tables), launcher());
  }
  tables.is_filled = true;
}

bool Backend::await_host_counts(PlanTables& tables) {
  step("await_counts");
  // Costs nothing here. After the wait, the device would be idle meanwhile.
  record();
  const uint64_t* const words = pinned_->host_counts;
  const int length = kHostCountsWords + node.local_experts;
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

PlanContext Backend::plan_context(const WindowLayout& layout) const {
  PlanContext c{};
  c.windows = node.windows;
  c.local_rank = node.local_rank;
  c.local_ranks = node.local_ranks;
  c.experts = node.num_experts;
  c.slots_per_token = layout.sizes.slots_per_token;
  c.node = node.node;
  c.nodes = node.nodes;
  c.rounds = layout.sizes.rounds.most;
  c.round_tokens = layout.sizes.rounds.tokens;
  c.buffer_rows = layout.sizes.rounds.buffer_rows;
  c.top_k = layout.sizes.top_k;
  c.region = layout.planning;
  return c;
}

PublishParams Backend::publish_params(const PlanTables& tables) const {
  return {plan_context(tables.layout), tables.routing, tables.routing_indices, tables.sources};
}

FillParams Backend::fill_params(const PlanTables& tables) const {
  FillParams p{};
  p.context = plan_context(tables.layout);
  p.row_layout = row_layout(tables.request);
  p.space_for_rows = static_cast<int>(tables.space.rows);
  p.space_for_tokens = static_cast<int>(tables.space.tokens);
  p.routing_indices = tables.routing_indices;
  p.sources = tables.sources;
  p.pulls = tables.pulls;
  p.pushes = tables.pushes;
  p.origins = tables.origins;
  p.row_indices = tables.row_indices;
  return p;
}

}  // namespace hybrid_ep
