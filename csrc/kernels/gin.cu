// `transport="gin"`: kernels of one warp put a round's rows, and wait for the peers' signals. The
// sizes come from the plan on the device, so a static plan sends only real rows.
//
// Each put carries a weak, indexed signal, which says nothing of any other put; EFA has no other
// kind. A peer has at most two handshakes and two rounds on their way, and each of the four has a
// signal of its own. That also keeps NCCL's queue from filling, where a put would spin for good.
//
// An abort frees what NCCL keeps on the device. So a rank that has failed touches none of it.
#include "host/network.h"

#if __has_include(<nccl_device.h>)
#include <nccl.h>
#endif

#if NCCL_VERSION_CODE >= 23100
#include <nccl_device.h>

#include <utility>

#include "device/handshake.cuh"

// NCCL's initialisers name only the first fields.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

namespace hybrid_ep {
namespace {

// NCCL's contexts. Each has its own queue to a peer, so a handshake does not wait behind rows.
enum Queue : int { kRows, kHandshakes, kQueues };

struct GinParams {
  ncclDevComm comm;
  HandshakeParams step;
  Transfers transfers;
};

__device__ ncclGinSignal_t signal_of(int node, int parity) { return 2 * node + parity; }

__device__ int64_t offset_in_window(const BarrierParams& p, const void* address) {
  return static_cast<const char*>(address) - reinterpret_cast<const char*>(&own_control(p));
}

// With no bytes, it only signals.
__device__ void put(const GinParams& g, Queue queue, int parity, int peer, int64_t target,
                    int64_t source, int64_t bytes) {
  const auto window = reinterpret_cast<ncclWindow_t>(own_control(g.step.barrier).registration);
  const ncclGin_WeakSignalInc signal{signal_of(g.step.node, parity)};
  const ncclGin gin(g.comm, queue);
  // Orders the source, which this lane or an earlier kernel wrote, before the adapter's reads.
  fence_system();
  if (!bytes) return gin.signal(ncclTeamWorld(g.comm), peer, signal);
  gin.put(ncclTeamWorld(g.comm), peer, window, target, window, source, bytes, signal);
}

// Waits until every peer has made so many puts with one signal. The watchdog's abort ends it, or
// failing that the timeout. It blames nobody, since the peer may be waiting for another.
__device__ void await_puts(const GinParams& g, Queue queue, int parity, uint64_t puts) {
  const BarrierParams& p = g.step.barrier;
  const ncclGin gin(g.comm, queue);
  for (const int64_t start = now_ns();;) {
    // Reads the clock before the signals, so that preemption between the two is not a timeout.
    const int64_t waited = __shfl_sync(kAllLanes, now_ns() - start, 0);
    bool is_missing = false;
    // The read acquires the put's bytes.
    for_each_other_node(g.step.node, p.nodes, [&](int node) {
      is_missing |= gin.readSignal(signal_of(node, parity)) < puts;
    });
    if (!__any_sync(kAllLanes, is_missing)) return;
    if (waited < kPatienceNs) continue;
    if (__any_sync(kAllLanes, is_aborted(p) || waited > p.timeout_ns)) return leave_group(p);
    __nanosleep(2000);
  }
}

__global__ void put_handshake_kernel(const __grid_constant__ GinParams g) {
  const HandshakeParams& step = g.step;
  const BarrierParams& p = step.barrier;
  wait_for_previous_kernel();
  const uint64_t number = begin_handshake(step);
  const int slot = number % 2;
  write_handshakes(step, number, slot, [&](int node, int* first_rows) {
#pragma unroll 1
    for (int round = step.round; round < min(step.round + 2, g.transfers.rounds); ++round) {
      first_rows[round % 2] = g.transfers.target(round, node).first_row;
    }
  });
  if (!is_healthy(p)) return;
  const int64_t target = offset_in_window(p, step.handshakes.incoming(slot) + step.node);
  for_each_other_node(step.node, p.nodes, [&](int node) {
    const int64_t source = offset_in_window(p, step.handshakes.outgoing(slot) + node);
    put(g, kHandshakes, slot, node, target, source, sizeof(Handshake));
  });
}

__global__ void await_handshake_kernel(const __grid_constant__ GinParams g) {
  const uint64_t number = own_control(g.step.barrier).handshakes;
  if (is_healthy(g.step.barrier)) await_puts(g, kHandshakes, number % 2, (number + 1) / 2);
  compare_handshakes(g.step, number % 2);
  end_check(g.step);
}

__global__ void put_rows_kernel(const __grid_constant__ GinParams g) {
  const BarrierParams& p = g.step.barrier;
  const Transfers& t = g.transfers;
  if (!is_healthy(p)) return;
  Control& mine = own_control(p);
  const int round = g.step.round, parity = round % 2;
  // No peer can replace this handshake before this rank has sent its next.
  const Handshake* const freed = g.step.handshakes.incoming(mine.handshakes % 2);
  for_each_other_node(t.node, t.nodes, [&](int node) {
    const Part from = t.source(round, node);
    const int64_t bytes = from.rows * t.pitch;
    put(g, kRows, parity, node, t.offset(freed[node].first_rows[parity]), t.offset(from.first_row),
        bytes);
    if (t.kind != Transfers::kPlan) atomicAdd(&p.counters->network_bytes, Counter(bytes));
  });
  if (lane_id() == 0) ++mine.rounds_put[parity];
}

__global__ void await_rows_kernel(const __grid_constant__ GinParams g) {
  const BarrierParams& p = g.step.barrier;
  const int parity = g.step.round % 2;
  // Every rank of the rail has the same rounds.
  if (is_healthy(p)) await_puts(g, kRows, parity, own_control(p).rounds_put[parity]);
}

// A peer has acknowledged every put but this rank's last handshake.
__global__ void flush_kernel(const __grid_constant__ ncclDevComm comm) {
  constexpr uint64_t kLongestCycles = 1'000'000'000;
  ncclGin(comm, kHandshakes)
      .flush(ncclCoopThread{}, cuda::memory_order_acquire, ncclGin_None{}, kLongestCycles);
}

#define HYBRID_EP_NCCL(name, ...)                                                \
  communicator_->call(#name, [&](ncclComm_t comm) {                              \
    return communicator_->nccl.find<decltype(::name)>(#name)(comm, __VA_ARGS__); \
  })

class Gin : public Puts {
 public:
  Gin(std::shared_ptr<Communicator> communicator, int device)
      : communicator_(std::move(communicator)), context_(device) {
    const Context::Scope scope(context_);
    HYBRID_EP_NCCL(ncclCommQueryProperties, &properties_);
    if (!properties_.deviceApiSupport || properties_.ginType == NCCL_GIN_TYPE_NONE) {
      throw NcclError("NCCL offers no GIN among these ranks");
    }
    ncclDevCommRequirements_t needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    needs.ginContextCount = kQueues;
    needs.ginSignalCount = 2 * communicator_->ranks;
    needs.ginStrongSignalsRequired = needs.ginVaSignalsRequired = false;
    HYBRID_EP_NCCL(ncclDevCommCreate, &needs, &comm_);
    // NCCL clears its signals on the default stream, and a peer's first put must not come before.
    check(cudaStreamSynchronize(cudaStreamLegacy), "cudaStreamSynchronize");
    if (comm_.ginContextCount < kQueues) throw NcclError("NCCL gave too few GIN contexts");
    for (auto kernel :
         {put_handshake_kernel, await_handshake_kernel, put_rows_kernel, await_rows_kernel}) {
      load_kernel(kernel);
    }
    load_kernel(flush_kernel);
  }

  uint64_t register_window(uintptr_t address, size_t bytes) override {
#ifdef NCCL_WIN_GIN_ONLY
    constexpr int kFlags = NCCL_WIN_GIN_ONLY;
#else
    constexpr int kFlags = NCCL_WIN_DEFAULT;
#endif
    const Context::Scope scope(context_);
    HYBRID_EP_NCCL(ncclCommWindowRegister, reinterpret_cast<void*>(address), bytes, &window_,
                   kFlags);
    if (!window_) throw NcclError("NCCL did not register the window");
    return reinterpret_cast<uint64_t>(window_);
  }

  void deregister_window() override {
    if (!window_) return;
    const Context::Scope scope(context_);
    // As a call, so that no abort frees what the kernel reads.
    communicator_->call("flush", [&](ncclComm_t) { return flush(), ncclSuccess; });
    HYBRID_EP_NCCL(ncclCommWindowDeregister, std::exchange(window_, nullptr));
  }

  void close() override {
    deregister_window();
    const Context::Scope scope(context_);
    HYBRID_EP_NCCL(ncclDevCommDestroy, &comm_);
  }

  std::string kind() const override {
    return properties_.ginType == NCCL_GIN_TYPE_PROXY ? "through a proxy thread"
                                                      : "straight to the adapter";
  }

  void send_handshake(const HandshakeParams& params, const Transfers& transfers,
                      const Launcher& launcher) override {
    launcher.launch_early(put_handshake_kernel, GinParams{comm_, params, transfers}, 1, 32);
  }

  void check_handshake(const HandshakeParams& params, const Launcher& launcher) override {
    launcher.launch(await_handshake_kernel, GinParams{comm_, params, {}}, 1, 32);
  }

  int64_t start(const HandshakeParams& params, const Transfers& transfers,
                const Launcher& launcher) override {
    launcher.launch(put_rows_kernel, GinParams{comm_, params, transfers}, 1, 32);
    return 0;
  }

  void finish(const HandshakeParams& params, const Launcher& launcher) override {
    launcher.launch(await_rows_kernel, GinParams{comm_, params, {}}, 1, 32);
  }

 private:
  // On a stream of its own: the caller's may be busy for long.
  void flush() const {
    Launcher launcher{};
    launcher.sms = 1;
    check(cudaStreamCreateWithFlags(&launcher.stream, cudaStreamNonBlocking), "cudaStreamCreate");
    launcher.launch(flush_kernel, comm_, 1, 1);
    const cudaError_t status = cudaStreamSynchronize(launcher.stream);
    cudaStreamDestroy(launcher.stream);
    check(status, "cudaStreamSynchronize");
  }

  const std::shared_ptr<Communicator> communicator_;
  const Context context_;
  ncclCommProperties_t properties_ = NCCL_COMM_PROPERTIES_INITIALIZER;
  ncclDevComm comm_{};
  ncclWindow_t window_ = nullptr;
};

}  // namespace

int Puts::built_with() { return NCCL_VERSION_CODE; }

std::shared_ptr<Puts> Puts::open(std::shared_ptr<Communicator> communicator, int device) {
  return std::make_shared<Gin>(std::move(communicator), device);
}

}  // namespace hybrid_ep

#else

namespace hybrid_ep {

int Puts::built_with() { return 0; }

std::shared_ptr<Puts> Puts::open(std::shared_ptr<Communicator>, int) {
  throw NcclError("hybrid-ep was built without NCCL's device API");
}

}  // namespace hybrid_ep

#endif
