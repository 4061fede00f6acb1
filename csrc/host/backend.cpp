// The operations within a node. planning.cpp has the planner's steps.
#include "host/backend.h"

#include "host/interrupts.h"

namespace hybrid_ep {

Backend::Backend(const Config& config, int device, uintptr_t windows, const Tensor& pinned,
                 const Tensor& interrupts, int sms, bool pdl, std::function<void()> on_wait)
    : LaunchContext(device, sms, pdl),
      node{config, reinterpret_cast<char*>(windows)},
      pinned_(pinned.as<Pinned>()),
      on_wait_(std::move(on_wait)) {
  if (interrupts) count_interrupts(interrupts.as<uint64_t>());
  pinned_->status.interrupts = interrupts.as<uint64_t>();
}

template <typename Steps>
void Backend::operation(uintptr_t stream, Steps steps) {
  begin(stream);
  try {
    steps();
  } catch (...) {
    end();
    throw;
  }
  end();
}

// Each operation is: wait until the window is free, write, *ready*, read, *done*. A rank that is
// alone only reads.

PlanTables Backend::plan(uintptr_t stream, uint64_t signature, const WindowLayout& layout,
                         const Request& request, const Tensor& routing, const Tensor& memory,
                         const TableSpace& space, const Counts& counts, const Allocate& allocate) {
  PlanTables tables(layout, request, memory, space);
  operation(stream, [&] {
    const bool has_peers = node.has_peers();
    if (has_peers) wait_done(signature);
    if (has_peers && tables.request.is_static() && tables.layout.planning.summary != kHeaderBytes) {
      // A later layout's slots may cover a reserved one's planning. So the ranks first agree that
      // none is in a combine, whose pushes would corrupt the planner's scratch.
      ready(signature, {});
      done();
      wait_done(signature);
    }
    publish_routes(tables, routing);
    if (has_peers) ready(signature, {});
    complete_plan(tables, counts, allocate);
    if (has_peers) done();
  });
  return tables;
}

void Backend::dispatch(uintptr_t stream, uint64_t signature, const PlanTables& tables,
                       const Payload& payload) {
  const Hop hop = make_hop(node, tables, payload);
  operation(stream, [&] {
    if (node.has_peers()) {
      wait_done(signature);
      stage(hop, payload, step("stage"));
      ready(signature, {&tables});
    }
    pull(hop, payload, step("pull"));
    if (!node.has_peers()) return;
    // Tokens without scales were read where a peer's zero-copy input lies, and this step fails if
    // one of those may have been filled meanwhile.
    const FailureCheck pulled = has_scales(payload) ? FailureCheck{} : marking({}, payload);
    hybrid_ep::done({barrier(signature), pulled.rows, pulled.scalars}, launcher());
  });
}

void Backend::combine(uintptr_t stream, uint64_t signature, const PlanTables& tables,
                      const Reduction& reduction) {
  const Hop hop = make_hop(node, tables, reduction);
  operation(stream, [&] {
    if (node.has_peers()) {
      wait_done(signature);
      push(hop, reduction, step("push"));
      ready(signature, {&tables});
    }
    sum_slots(hop, reduction, step("sum_slots"));
    if (node.has_peers()) done();
  });
}

bool Backend::begin(uintptr_t stream) {
  const bool is_captured = LaunchContext::begin(stream);
  if (Status& status = pinned_->status; status.interrupts) {
    // A job that calls again has chosen to go on after Ctrl-C. Replaying a graph would not say so.
    status.interrupts_seen =
        was_captured() ? UINT64_MAX : __atomic_load_n(status.interrupts, __ATOMIC_ACQUIRE);
  }
  return is_captured;
}

const Launcher& Backend::step(const char* name) {
  if (before_step) before_step(name);
  return launcher();
}

BarrierParams Backend::barrier(uint64_t signature, Tables tables) const {
  BarrierParams p{};
  p.windows = node.windows;
  p.local_rank = node.local_rank;
  p.local_ranks = node.local_ranks;
  p.nodes = node.nodes;
  p.signature = signature;
  p.plan = tables.native ? tables.native->identity : nullptr;
  p.timeout_ns = static_cast<int64_t>(std::min(node.timeout * 1e9, 0x1p62));
  p.status = &pinned_->status;
  p.counters = &node.header()->counters;
  return p;
}

}  // namespace hybrid_ep
