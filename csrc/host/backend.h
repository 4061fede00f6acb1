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

class Backend {
 public:
  // `interrupts` is the process's count of Ctrl-C in pinned memory, or absent. `on_wait` is called
  // every so often while the host waits, so that Python can raise what is pending.
  Backend(const Config& config, int device, char* windows, const Tensor& pinned,
          const Tensor& interrupts, int sms, bool pdl, std::function<void()> on_wait);

  void plan(cudaStream_t stream, uint64_t signature, PlanTables& tables, const Tensor& routing,
            const Counts& counts, const Allocate& allocate);
  void dispatch(cudaStream_t stream, uint64_t signature, const PlanTables& tables,
                const Payload& payload);
  void combine(cudaStream_t stream, uint64_t signature, const PlanTables& tables,
               const Reduction& reduction);

  // Returns whether the stream is being captured.
  bool begin(cudaStream_t stream);
  void end() { context.end(); }

  // The barrier's steps. `tables` is null while a plan is being made.
  void wait_done(uint64_t signature);
  void ready(uint64_t signature, const PlanTables* tables);
  // If this rank has pulled `pulled` from where zero-copy inputs lie, and one of those may have
  // been filled meanwhile, it fails.
  void done(uint64_t signature = 0, const Payload* pulled = nullptr);
  void acquire_input(uint64_t signature);
  void leave(uint64_t signature);
  void write_handshake(uint64_t signature, const PlanTables* tables);
  void check_handshake(uint64_t signature, const PlanTables* tables);
  void end_operation(int64_t network_bytes);

  // The planner's. `forwarded` is scratch for the rail's routing, and `round_counts` is pinned.
  void publish_routes(PlanTables& tables, const Tensor& routing);
  void split_routes(PlanTables& tables, const Tensor& routing, const Tensor& metadata);
  void join_routes(const PlanTables& tables, const Tensor& sent, const Tensor& received,
                   const Tensor& forwarded, const Tensor& round_counts);
  void complete_plan(PlanTables& tables, const Counts& counts, const Allocate& allocate);

  // Calls `before_step`, if there is one, and gives the launcher for that step.
  const Launcher& step(const char* name);

  Pinned* const pinned;
  LaunchContext context;
  Movers movers;
  std::function<void(const char*)> before_step;

 private:
  template <typename Steps>
  void operation(cudaStream_t stream, Steps steps);

  WindowHeader* header() const;
  BarrierParams barrier(uint64_t signature, const PlanTables* tables = nullptr) const;
  PlanContext plan_context(const WindowLayout& layout) const;
  PublishParams publish_params(const PlanTables& tables) const;
  FillParams fill_params(const PlanTables& tables) const;
  // False after a failure.
  bool await_host_counts(PlanTables& tables);

  Config config_;
  char* windows_;
  std::function<void()> on_wait_;
  uint32_t sequence_ = 0;  // of the last exact plan
};

}  // namespace hybrid_ep
