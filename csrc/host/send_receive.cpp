#include <utility>

#include "host/network.h"

namespace hybrid_ep {

SendReceive::SendReceive(std::shared_ptr<Communicator> communicator, int device)
    : communicator_(std::move(communicator)), context_(device) {
  const Context::Scope scope(context_);
  // So that a transfer does not queue for SMs behind the movers that it is to run beside.
  int lowest, highest;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
  check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest), "cudaStreamCreate");
  for (cudaEvent_t* event :
       {&ready_, &handshake_.finished, &rounds_[0].finished, &rounds_[1].finished}) {
    check(cudaEventCreateWithFlags(event, cudaEventDisableTiming), "cudaEventCreate");
  }
}

SendReceive::~SendReceive() {
  for (cudaEvent_t event :
       {ready_, handshake_.finished, rounds_[0].finished, rounds_[1].finished}) {
    cudaEventDestroy(event);
  }
  cudaStreamDestroy(stream_);
  // At exit these fail, harmlessly.
  cudaGetLastError();
}

void SendReceive::try_transfer(uintptr_t source, uintptr_t target) {
  const Context::Scope scope(context_);
  list_handshakes(reinterpret_cast<Handshake*>(source), reinterpret_cast<Handshake*>(target));
  communicator_->exchange(messages_, stream_);
  check(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");
}

void SendReceive::send_handshake(const HandshakeParams& params, const Transfers&,
                                 const Launcher& launcher) {
  write_handshake(params, launcher);
  list_handshakes(params.handshakes.outgoing(0), params.handshakes.incoming(0));
  fork(handshake_, *params.barrier.status, launcher.stream);
}

void SendReceive::check_handshake(const HandshakeParams& params, const Launcher& launcher) {
  join(handshake_, launcher.stream);
  hybrid_ep::check_handshake(params, launcher);
}

int64_t SendReceive::start(const HandshakeParams& params, const Transfers& t,
                           const Launcher& launcher) {
  const BarrierParams& p = params.barrier;
  char* const window = p.windows + p.local_rank * kWindowStride;
  int64_t bytes = 0;
  messages_.clear();
  for (int peer = 0; peer < t.nodes; ++peer) {
    if (peer == t.node) continue;
    const Part from = t.source(params.round, peer), to = t.target(params.round, peer);
    messages_.push_back({peer, window + t.offset(from.first_row), size_t(from.rows * t.pitch),
                         window + t.offset(to.first_row), size_t(to.rows * t.pitch)});
    bytes += from.rows * t.pitch;
  }
  fork(rounds_[params.round % 2], *p.status, launcher.stream);
  return bytes;
}

void SendReceive::finish(const HandshakeParams& params, const Launcher& launcher) {
  join(rounds_[params.round % 2], launcher.stream);
}

void SendReceive::finish_all(const Launcher& launcher) {
  for (Transfer* transfer : {&handshake_, &rounds_[0], &rounds_[1]})
    join(*transfer, launcher.stream);
}

void SendReceive::list_handshakes(const Handshake* outgoing, Handshake* incoming) {
  messages_.clear();
  for (int peer = 0; peer < communicator_->ranks; ++peer) {
    if (peer == communicator_->rank) continue;
    messages_.push_back({peer, reinterpret_cast<const char*>(outgoing + peer), sizeof(Handshake),
                         reinterpret_cast<char*>(incoming + peer), sizeof(Handshake)});
  }
}

// The transfer follows the stream's steps so far, and runs beside later ones.
void SendReceive::fork(Transfer& transfer, Status& status, cudaStream_t stream) {
  if (__atomic_load_n(&status.failure, __ATOMIC_ACQUIRE) ||
      __atomic_load_n(&status.abort, __ATOMIC_ACQUIRE)) {
    return;
  }
  check(cudaEventRecord(ready_, stream), "cudaEventRecord");
  check(cudaStreamWaitEvent(stream_, ready_, 0), "cudaStreamWaitEvent");
  try {
    communicator_->exchange(messages_, stream_);
  } catch (const NcclError&) {
    // The communicator keeps the error, and the watchdog takes it to the group.
    __atomic_store_n(&status.abort, 1, __ATOMIC_SEQ_CST);
  }
  check(cudaEventRecord(transfer.finished, stream_), "cudaEventRecord");
  transfer.is_pending = true;
}

void SendReceive::join(Transfer& transfer, cudaStream_t stream) {
  if (!std::exchange(transfer.is_pending, false)) return;
  check(cudaStreamWaitEvent(stream, transfer.finished, 0), "cudaStreamWaitEvent");
}

}  // namespace hybrid_ep
