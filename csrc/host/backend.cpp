// The movers' operations within a node. planning.cpp has the plan, and internode.cpp the rounds.
#include "host/backend.h"

#include "host/interrupts.h"

namespace hybrid_ep {

Backend::Backend(const Config& config, int device, uintptr_t windows, const Tensor& pinned,
                 const Tensor& interrupts, int sms, std::function<void()> on_wait)
    : LaunchContext(device, sms),
      node{config, reinterpret_cast<char*>(windows)},
      pinned_(pinned.as<Pinned>()),
      on_wait_(std::move(on_wait)) {
  if (interrupts) count_interrupts(interrupts.as<uint64_t>());
  pinned_->status.interrupts = interrupts.as<uint64_t>();
}

void Backend::dispatch(uintptr_t stream, uint64_t signature, const PlanTables& tables,
                       const Payload& payload) {
  const Hop hop = make_hop(node, barrier(signature), tables, payload);
  operation(stream, [&] {
    if (meets()) hybrid_ep::meet(barrier(signature, &tables), step("meet"));
    pull(hop, payload, step("pull"));
  });
}

void Backend::combine(uintptr_t stream, uint64_t signature, const PlanTables& tables,
                      const Reduction& reduction) {
  const Hop hop = make_hop(node, barrier(signature), tables, reduction);
  operation(stream, [&] {
    if (meets()) hybrid_ep::meet(barrier(signature, &tables), step("meet"));
    push_and_sum(hop, reduction, step("push_and_sum"));
  });
}

void Backend::replicate(uintptr_t stream, uint64_t signature, const PlanTables& tables,
                        const Replication& moved, int passes) {
  operation(stream, [&] {
    for (int pass = 0; pass < passes; ++pass) {
      if (meets()) hybrid_ep::meet(barrier(signature, &tables), step("meet"));
      hybrid_ep::replicate(node, barrier(signature), tables, moved, pass, step("replicate"));
    }
  });
}

void Backend::begin(uintptr_t stream) {
  LaunchContext::begin(stream);
  if (Status& status = pinned_->status; status.interrupts) {
    // A job that calls again has chosen to go on after Ctrl-C. Replaying a graph would not say so.
    status.interrupts_seen =
        was_captured() ? UINT64_MAX : __atomic_load_n(status.interrupts, __ATOMIC_ACQUIRE);
  }
}

const Launcher& Backend::step(const char* name) {
  if (before_step) before_step(name);
  return launcher();
}

BarrierParams Backend::barrier(uint64_t signature, const PlanTables* tables) const {
  BarrierParams p{};
  p.windows = node.windows;
  p.local_rank = node.local_rank;
  p.local_ranks = node.local_ranks;
  p.nodes = node.nodes;
  p.signature = signature;
  p.plan = tables ? tables->identity : nullptr;
  p.timeout_ns = static_cast<int64_t>(std::min(node.timeout * 1e9, 0x1p62));
  p.status = &pinned_->status;
  p.counters = &node.header()->counters;
  return p;
}

}  // namespace hybrid_ep
