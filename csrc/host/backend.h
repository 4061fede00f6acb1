// One buffer's CUDA back end. Within a node, each operation is one call: `plan`, `dispatch` or
// `combine`. Between nodes, Python runs the rounds from the same steps, between `begin` and `end`.
// hybrid_ep/_protocol/backend.py says what each step does.
#pragma once

#include <functional>

#include "host/hop.h"
#include "host/launch_context.h"

namespace hybrid_ep {

// What the device tells the host, in pinned memory.
struct Pinned {
  Status status;
  Misrouting misrouting;
  uint64_t host_counts[kHostCountsWords];  // and one more word for each local expert

  static int64_t bytes(const Config& config) {
    return sizeof(Pinned) + config.local_experts * sizeof(uint64_t);
  }
};

// Gives so many int32 words of device memory, which live as long as the plan.
using Allocate = std::function<Tensor(int64_t)>;

class Backend : public LaunchContext {
 public:
  // `interrupts` is the process's count of Ctrl-C in pinned memory, or absent. `on_wait` is called
  // every so often while the host waits, so that Python can raise what is pending.
  Backend(const Config& config, int device, uintptr_t windows, const Tensor& pinned,
          const Tensor& interrupts, int sms, bool pdl, std::function<void()> on_wait);

  PlanTables plan(uintptr_t stream, uint64_t signature, const WindowLayout& layout,
                  const Request& request, const Tensor& routing, const Tensor& memory,
                  const TableSpace& space, const Counts& counts, const Allocate& allocate);
  void dispatch(uintptr_t stream, uint64_t signature, const PlanTables& tables,
                const Payload& payload);
  void combine(uintptr_t stream, uint64_t signature, const PlanTables& tables,
               const Reduction& reduction);

  // `leave`, as the end of an operation that Python has broken off. This is no new call, so a
  // Ctrl-C still ends the waits that are queued before it.
  void break_off(uintptr_t stream, uint64_t signature) {
    LaunchContext::begin(stream);
    leave(signature);
    end();
  }

  // As `LaunchContext::begin`.
  bool begin(uintptr_t stream);

  // The barrier's steps.
  void wait_done(uint64_t signature) { hybrid_ep::wait_done(barrier(signature), launcher()); }
  void ready(uint64_t signature, Tables tables) {
    hybrid_ep::ready(barrier(signature, tables), step("ready"));
  }
  void done() { hybrid_ep::done({barrier(0), {}, {}}, launcher()); }
  void acquire_input(uint64_t signature) {
    hybrid_ep::acquire_input(barrier(signature), launcher());
  }
  void leave(uint64_t signature) { hybrid_ep::leave(barrier(signature), launcher()); }
  void write_handshake(uint64_t signature, Tables tables) {
    hybrid_ep::write_handshake({barrier(signature, tables), node.header()->handshakes}, launcher());
  }
  void check_handshake(uint64_t signature, Tables tables) {
    Handshake* const incoming = node.header()->handshakes + node.nodes;
    hybrid_ep::check_handshake({barrier(signature, tables), incoming}, launcher());
  }
  void end_operation(int64_t bytes) { hybrid_ep::end_operation({barrier(0), bytes}, launcher()); }

  // The planner's. `forwarded` is scratch for the rail's routing, and `round_counts` is pinned.
  void publish_routes(PlanTables& tables, const Tensor& routing);
  void split_routes(PlanTables& tables, const Tensor& routing, const Tensor& metadata);
  void join_routes(const PlanTables& tables, const Tensor& sent, const Tensor& received,
                   const Tensor& forwarded, const Tensor& round_counts);
  void complete_plan(PlanTables& tables, const Counts& counts, const Allocate& allocate);

  // Calls `before_step`, if there is one, and gives the launcher for that step.
  const Launcher& step(const char* name);

  Node node;
  std::function<void(const char*)> before_step;

 private:
  template <typename Steps>
  void operation(uintptr_t stream, Steps steps);

  BarrierParams barrier(uint64_t signature, Tables tables = {}) const;
  PlanContext plan_context(const WindowLayout& layout) const;
  PublishParams publish_params(const PlanTables& tables) const;
  FillParams fill_params(const PlanTables& tables) const;
  // False after a failure.
  bool await_host_counts(PlanTables& tables);

  Pinned* const pinned_;
  std::function<void()> on_wait_;
  uint32_t sequence_ = 0;  // of the last exact plan
};

}  // namespace hybrid_ep
