// Runs the steps between nodes, which hybrid_ep/_core/steps.py lists and describes.
#include <numeric>

#include "host/backend.h"

namespace hybrid_ep {
namespace {

Round round_of(const PlanTables& tables, const Transfers& t, int number) {
  const int64_t tokens = tables.request.tokens;
  const int first = std::min(tokens, int64_t{number} * t.round_tokens);
  int forwarded = tables.layout.sizes.rounds.span;
  if (!t.is_static) {
    const int* const received = tables.host_round_counts.data() + (2 * number + 1) * t.nodes;
    forwarded = std::accumulate(received, received + t.nodes, 0);
  }
  const int length = std::min<int64_t>(tokens - first, t.round_tokens);
  return {number, first, length, forwarded, static_cast<int>(t.pitch), number + 1 == t.rounds};
}

}  // namespace

Transfers Backend::transfers(Transfers::Kind kind, const PlanTables& tables, int rounds,
                             int64_t pitch) const {
  const WindowLayout& layout = tables.layout;
  Transfers t{};
  t.kind = kind;
  t.node = node.node;
  t.nodes = node.nodes;
  t.rounds = rounds;
  t.round_tokens = layout.sizes.rounds.tokens;
  t.buffer_rows = layout.sizes.rounds.buffer_rows;
  t.is_static = tables.request.is_static();
  t.start = layout.staged;
  t.pitch = kind == Transfers::kPlan ? layout.metadata_bytes : pitch;
  if (kind == Transfers::kPlan) return t;
  if (rounds > layout.sizes.rounds.most || !(t.is_static || tables.is_filled)) {
    throw std::invalid_argument("the plan does not have these rounds");
  }
  if (network && network->is_one_sided()) {
    t.counts = tables.round_counts;
  } else if (!t.is_static) {
    t.counts = tables.host_round_counts.data();
  }
  return t;
}

template <typename Move>
void Backend::run(uintptr_t stream, const Program& program, const BarrierParams& barrier,
                  const Transfers& transfers, const Results& results, Move move) {
  HandshakeParams params{};
  params.barrier = barrier;
  params.handshakes = node.handshakes();
  params.node = node.node;
  std::copy(results.begin(), results.end(), params.results);
  const auto take = [&](const Step& next) {
    params.round = next.round;
    params.meets = next.meets;
    params.closes = next.action == Action::kClose;
    switch (next.action) {
      case Action::kMeet:
        return hybrid_ep::meet(barrier, step("meet"));
      case Action::kSendHandshake:
        return network->send_handshake(params, transfers, next.meets ? step("meet") : launcher());
      case Action::kCheckHandshake:
      case Action::kClose:
        return network->check_handshake(params, launcher());
      case Action::kStart: {
        const int64_t bytes = network->start(params, transfers, launcher());
        if (transfers.kind != Transfers::kPlan) params.network_bytes += bytes;
        return;
      }
      case Action::kFinish:
        return network->finish(params, launcher());
      default:
        return move(next);
    }
  };
  operation(stream, [&] {
    try {
      for (const Step& next : program.steps) take(next);
    } catch (...) {
      if (network) network->finish_all(launcher());
      throw;
    }
  });
}

void Backend::plan_between(uintptr_t stream, uint64_t signature, const Program& program,
                           PlanTables& tables, const Tensor& routing, const Tensor& forwarded,
                           const Tensor& round_counts, const Counts& counts,
                           const Allocate& allocate) {
  const Transfers metadata = transfers(Transfers::kPlan, tables, 1, 0);
  run(stream, program, barrier(signature), metadata, {}, [&](const Step& next) {
    if (next.action == Action::kSplitRoutes) return split_routes(tables, routing);
    if (next.action == Action::kJoinRoutes) {
      return join_routes(signature, tables, forwarded, round_counts, counts);
    }
    complete_plan(tables, counts, round_counts, allocate);
  });
}

void Backend::dispatch_between(uintptr_t stream, uint64_t signature, const Program& program,
                               const PlanTables& tables, const Payload& payload, int pitch) {
  const Transfers rows = transfers(Transfers::kDispatch, tables, program.rounds, pitch);
  const BarrierParams of_movers = barrier(signature);
  run(stream, program, barrier(signature, &tables), rows, results_of(payload),
      [&](const Step& next) {
        const Hop hop =
            make_hop(node, of_movers, tables, payload, round_of(tables, rows, next.round));
        if (next.action == Action::kStage) return stage(hop, payload, step("stage"));
        pull(hop, payload, step("pull"));
      });
}

void Backend::combine_between(uintptr_t stream, uint64_t signature, const Program& program,
                              const PlanTables& tables, const Reduction& reduction, int pitch) {
  const Transfers rows = transfers(Transfers::kCombine, tables, program.rounds, pitch);
  const BarrierParams of_movers = barrier(signature);
  run(stream, program, barrier(signature, &tables), rows, results_of(reduction),
      [&](const Step& next) {
        const Hop hop =
            make_hop(node, of_movers, tables, reduction, round_of(tables, rows, next.round));
        if (next.action == Action::kSumNodes) return sum_nodes(hop, reduction, step("sum_nodes"));
        push_and_sum(hop, reduction, step("push_and_sum"));
      });
}

void Backend::replicate_between(uintptr_t stream, uint64_t signature, const Program& program,
                                const PlanTables& tables, const Replication& moved) {
  const Transfers none = transfers(Transfers::kPlan, tables, program.rounds, 0);
  run(stream, program, barrier(signature, &tables), none, results_of(moved), [&](const Step& next) {
    hybrid_ep::replicate(node, barrier(signature), tables, moved, next.round, step("replicate"));
  });
}

}  // namespace hybrid_ep
