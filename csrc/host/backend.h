// One buffer's CUDA back end. Each operation is one call: `plan`, `dispatch`, `combine` or
// `replicate` within a node, and one of the same with a list of steps between nodes.
#pragma once

#include <functional>

#include "host/hop.h"
#include "host/launch_context.h"
#include "host/network.h"

namespace hybrid_ep {

// What the device tells the host, in pinned memory.
struct Pinned {
  Status status;
  Misrouting misrouting;
  uint64_t host_counts[kHostCountsWords];  // and one more word for each block of rows

  static int64_t bytes(const Config& config) {
    return sizeof(Pinned) + (config.local_experts + config.spare_experts) * sizeof(uint64_t);
  }
};

// Gives so many int32 words of device memory, which live as long as the plan.
using Allocate = std::function<Tensor(int64_t)>;

class Backend : public LaunchContext {
 public:
  // `interrupts` is the process's count of Ctrl-C in pinned memory, or absent. `on_wait` is called
  // every so often while the host waits, so that Python can raise what is pending.
  Backend(const Config& config, int device, uintptr_t windows, const Tensor& pinned,
          const Tensor& interrupts, int sms, std::function<void()> on_wait);

  PlanTables plan(uintptr_t stream, uint64_t signature, const WindowLayout& layout,
                  const Request& request, const Tensor& routing, const Tensor& memory,
                  const TableSpace& space, const Counts& counts, const Allocate& allocate);
  void dispatch(uintptr_t stream, uint64_t signature, const PlanTables& tables,
                const Payload& payload);
  void combine(uintptr_t stream, uint64_t signature, const PlanTables& tables,
               const Reduction& reduction);
  void replicate(uintptr_t stream, uint64_t signature, const PlanTables& tables,
                 const Replication& moved, int passes);

  // `forwarded` is scratch for the rail's routing. `round_counts` is pinned, for an exact plan.
  void plan_between(uintptr_t stream, uint64_t signature, const Program& program,
                    PlanTables& tables, const Tensor& routing, const Tensor& forwarded,
                    const Tensor& round_counts, const Counts& counts, const Allocate& allocate);
  // `pitch` is the bytes of a token on the network.
  void dispatch_between(uintptr_t stream, uint64_t signature, const Program& program,
                        const PlanTables& tables, const Payload& payload, int pitch);
  void combine_between(uintptr_t stream, uint64_t signature, const Program& program,
                       const PlanTables& tables, const Reduction& reduction, int pitch);
  void replicate_between(uintptr_t stream, uint64_t signature, const Program& program,
                         const PlanTables& tables, const Replication& moved);
  Transfers transfers(Transfers::Kind kind, const PlanTables& tables, int rounds,
                      int64_t pitch) const;

  // The barrier's steps that are operations of their own.
  void meet(uintptr_t stream, uint64_t signature) {
    operation(stream, [&] { hybrid_ep::meet(barrier(signature), step("meet")); });
  }
  // It orders the caller's fill after the buffer's earlier operations, and if the input is in the
  // window, after the peers' reads.
  void acquire_input(uintptr_t stream, uint64_t signature, bool is_shared) {
    operation(stream, [&] {
      if (is_shared) hybrid_ep::acquire_input(barrier(signature), launcher());
    });
  }
  // Ends an operation that Python has broken off. This is no new call, so a Ctrl-C still ends the
  // waits that are queued before it.
  void leave(uintptr_t stream, uint64_t signature) {
    LaunchContext::begin(stream);
    hybrid_ep::leave(barrier(signature), launcher());
    end();
  }

  Node node;
  std::shared_ptr<Network> network;  // between nodes
  std::function<void(const char*)> before_step;

 private:
  // As `LaunchContext::begin`.
  void begin(uintptr_t stream);

  template <typename Steps>
  void operation(uintptr_t stream, Steps steps) {
    begin(stream);
    try {
      steps();
    } catch (...) {
      end();
      throw;
    }
    end();
  }

  // Takes the steps of the barrier and of the network, and gives any other to `move`.
  template <typename Move>
  void run(uintptr_t stream, const Program& program, const BarrierParams& barrier,
           const Transfers& transfers, const Results& results, Move move);

  // Calls `before_step`, if there is one, and gives the launcher for that step.
  const Launcher& step(const char* name);
  BarrierParams barrier(uint64_t signature, const PlanTables* tables = nullptr) const;
  bool meets() const { return node.has_peers() && node.meets; }

  void split_routes(PlanTables& tables, const Tensor& routing);
  void join_routes(uint64_t signature, const PlanTables& tables, const Tensor& forwarded,
                   const Tensor& round_counts, const Counts& counts);
  // The first launches of a balanced plan. For any other it does nothing.
  void balance(uint64_t signature, const PlanTables& tables, const Routing& routing,
               const Counts& counts, const Launcher& launcher);
  void complete_plan(PlanTables& tables, const Counts& counts, const Tensor& round_counts,
                     const Allocate& allocate);
  // The first has the experts of a routing, and the second the plan's blocks in their place.
  PlanContext routing_context(const WindowLayout& layout, uint64_t signature = 0) const;
  PlanContext plan_context(const PlanTables& tables, uint64_t signature = 0) const;
  PlanParams plan_params(const PlanContext& context, const PlanTables& tables,
                         const Counts& counts);
  // What an exact plan does once its kernels are launched.
  void finish_exact_plan(const PlanContext& context, PlanTables& tables, const Allocate& allocate);
  // False after a failure.
  bool await_host_counts(PlanTables& tables);

  Pinned* const pinned_;
  std::function<void()> on_wait_;
  uint32_t sequence_ = 0;  // of the last exact plan
};

}  // namespace hybrid_ep
