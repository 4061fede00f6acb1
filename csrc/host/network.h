// What moves bytes along a rail on the GPU: the steps of hybrid_ep/_core/steps.py that differ
// between the transports. hybrid_ep/_cuda/engines.py connects, watches and ends one.
#pragma once

#include "host/driver.h"
#include "host/nccl.h"
#include "kernels/handshake.h"
#include "transfers.h"

namespace hybrid_ep {

// A transfer that fails raises nothing, and leaves anything in its target. `Status::abort` is set
// first, which the next check of a handshake turns into a failure.
class Network {
 public:
  virtual ~Network() = default;

  // The GPU then reads the plan's counts itself.
  virtual bool is_one_sided() const = 0;

  virtual void send_handshake(const HandshakeParams& params, const Transfers& transfers,
                              const Launcher& launcher) = 0;
  virtual void check_handshake(const HandshakeParams& params, const Launcher& launcher) = 0;
  // Returns the bytes that the host knows it to send.
  virtual int64_t start(const HandshakeParams& params, const Transfers& transfers,
                        const Launcher& launcher) = 0;
  virtual void finish(const HandshakeParams& params, const Launcher& launcher) = 0;
  // After an operation that was broken off: whoever waits for the stream also waits for these.
  virtual void finish_all(const Launcher&) {}
};

// `transport="nccl"`: grouped sends and receives, on a stream of their own.
class SendReceive : public Network {
 public:
  SendReceive(std::shared_ptr<Communicator> communicator, int device);
  ~SendReceive() override;

  // Collective. NCCL connects at the first transfer, and makes the host wait for its peers to do
  // so. Each of the two has a handshake's bytes for each node.
  void try_transfer(uintptr_t source, uintptr_t target);

  bool is_one_sided() const override { return false; }
  void send_handshake(const HandshakeParams& params, const Transfers& transfers,
                      const Launcher& launcher) override;
  void check_handshake(const HandshakeParams& params, const Launcher& launcher) override;
  int64_t start(const HandshakeParams& params, const Transfers& transfers,
                const Launcher& launcher) override;
  void finish(const HandshakeParams& params, const Launcher& launcher) override;
  void finish_all(const Launcher& launcher) override;

 private:
  struct Transfer {
    cudaEvent_t finished = nullptr;
    bool is_pending = false;
  };

  void list_handshakes(const Handshake* outgoing, Handshake* incoming);
  void fork(Transfer& transfer, Status& status, cudaStream_t stream);
  static void join(Transfer& transfer, cudaStream_t stream);

  const std::shared_ptr<Communicator> communicator_;
  const Context context_;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t ready_ = nullptr;
  Transfer handshake_, rounds_[2];
  std::vector<Message> messages_;  // of the next transfer
};

// `transport="gin"`: puts from the GPU, through NCCL's device API. kernels/gin.cu has it.
class Puts : public Network {
 public:
  // The version of NCCL's headers that it was built with; 0 if there were none, or too old ones.
  static int built_with();
  // Collective. Throws NcclError, with the reason, where NCCL offers no GIN.
  static std::shared_ptr<Puts> open(std::shared_ptr<Communicator> communicator, int device);

  // Collective. The window must be one allocation. Returns the handle that the kernels read from
  // `Control::registration`, so that a graph outlives a registration.
  virtual uint64_t register_window(uintptr_t address, size_t bytes) = 0;
  // Once no put is on its way here. It lets this rank's own arrive.
  virtual void deregister_window() = 0;
  // The same, and frees all but the communicator.
  virtual void close() = 0;
  // Which of NCCL's back ends carries the puts.
  virtual std::string kind() const = 0;

  bool is_one_sided() const override { return true; }
};

}  // namespace hybrid_ep
