// The operations within a node, and the barrier's steps. planning.cpp has the planner's.
#include "host/backend.h"

#include "host/interrupts.h"

namespace hybrid_ep {

Backend::Backend(const Config& config, int device, char* windows, const Tensor& pinned,
                 const Tensor& interrupts, int sms, bool pdl, std::function<void()> on_wait)
    : pinned(pinned.as<Pinned>()),
      context(device, sms, pdl),
      movers(config, windows),
      config_(config),
      windows_(windows),
      on_wait_(std::move(on_wait)) {
  if (interrupts) count_interrupts(interrupts.as<uint64_t>());
  this->pinned->status.interrupts = interrupts.as<uint64_t>();
}

template <typename Steps>
void Backend::operation(cudaStream_t stream, Steps steps) {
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

void Backend::plan(cudaStream_t stream, uint64_t signature, PlanTables& tables,
                   const Tensor& routing, const Counts& counts, const Allocate& allocate) {
  operation(stream, [&] {
    const bool has_peers = config_.has_peers();
    if (has_peers) wait_done(signature);
    if (has_peers && tables.request.is_static() && tables.layout.planning.summary != kHeaderBytes) {
      // A later layout's slots may cover a reserved one's planning. So the ranks first agree that
      // none is in a combine, whose pushes would corrupt the planner's scratch.
      ready(signature, nullptr);
      done();
      wait_done(signature);
    }
    publish_routes(tables, routing);
    if (has_peers) ready(signature, nullptr);
    complete_plan(tables, counts, allocate);
    if (has_peers) done();
  });
}

void Backend::dispatch(cudaStream_t stream, uint64_t signature, const PlanTables& tables,
                       const Payload& payload) {
  const Hop hop = movers.hop(tables, payload, std::nullopt, 0);
  operation(stream, [&] {
    if (config_.has_peers()) {
      wait_done(signature);
      movers.stage(hop, payload, step("stage"));
      ready(signature, &tables);
    }
    movers.pull(hop, payload, step("pull"));
    if (config_.has_peers()) done(signature, has_scales(payload) ? nullptr : &payload);
  });
}

void Backend::combine(cudaStream_t stream, uint64_t signature, const PlanTables& tables,
                      const Reduction& reduction) {
  const Hop hop = movers.hop(tables, reduction, std::nullopt, 0);
  operation(stream, [&] {
    if (config_.has_peers()) {
      wait_done(signature);
      movers.push(hop, reduction, step("push"));
      ready(signature, &tables);
    }
    movers.sum_slots(hop, reduction, step("sum_slots"));
    if (config_.has_peers()) done();
  });
}

bool Backend::begin(cudaStream_t stream) {
  const bool is_captured = context.begin(stream);
  if (Status& status = pinned->status; status.interrupts) {
    // A job that calls again has chosen to go on after Ctrl-C. Replaying a graph would not say so.
    status.interrupts_seen =
        context.was_captured() ? UINT64_MAX : __atomic_load_n(status.interrupts, __ATOMIC_ACQUIRE);
  }
  return is_captured;
}

const Launcher& Backend::step(const char* name) {
  if (before_step) before_step(name);
  return context.launcher();
}

WindowHeader* Backend::header() const {
  return reinterpret_cast<WindowHeader*>(windows_ + config_.local_rank * kWindowStride);
}

BarrierParams Backend::barrier(uint64_t signature, const PlanTables* tables) const {
  BarrierParams p{};
  p.windows = windows_;
  p.local_rank = config_.local_rank;
  p.local_ranks = config_.local_ranks;
  p.nodes = config_.nodes;
  p.signature = signature;
  p.plan = tables ? tables->identity : nullptr;
  p.timeout_ns = static_cast<int64_t>(std::min(config_.timeout * 1e9, 0x1p62));
  p.status = &pinned->status;
  p.counters = &header()->counters;
  return p;
}

void Backend::wait_done(uint64_t signature) {
  hybrid_ep::wait_done(barrier(signature), context.launcher());
}

void Backend::ready(uint64_t signature, const PlanTables* tables) {
  hybrid_ep::ready(barrier(signature, tables), step("ready"));
}

void Backend::done(uint64_t signature, const Payload* pulled) {
  DoneParams p{barrier(signature), {}, {}};
  if (pulled) p.rows = span_of(marked_rows(*pulled)), p.scalars = span_of(marked_scalars(*pulled));
  hybrid_ep::done(p, context.launcher());
}

void Backend::acquire_input(uint64_t signature) {
  hybrid_ep::acquire_input(barrier(signature), context.launcher());
}

void Backend::leave(uint64_t signature) {
  hybrid_ep::leave(barrier(signature), context.launcher());
}

void Backend::write_handshake(uint64_t signature, const PlanTables* tables) {
  Handshake* const outgoing = header()->handshakes;
  hybrid_ep::write_handshake({barrier(signature, tables), outgoing}, context.launcher());
}

void Backend::check_handshake(uint64_t signature, const PlanTables* tables) {
  Handshake* const incoming = header()->handshakes + config_.nodes;
  hybrid_ep::check_handshake({barrier(signature, tables), incoming}, context.launcher());
}

void Backend::end_operation(int64_t network_bytes) {
  hybrid_ep::end_operation({barrier(0), network_bytes}, context.launcher());
}

}  // namespace hybrid_ep
