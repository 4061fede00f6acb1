#include "host/queue.h"

#include <chrono>
#include <utility>

#include "kernels/barrier.h"
#include "kernels/movers.h"
#include "kernels/plan_internode.h"

namespace hybrid_ep {

Queue::Queue(int ordinal, int sms, bool early) : context_(ordinal) {
  const Context::Scope scope(context_);
  launcher.sms = sms;
  launcher.shared_bytes = context_.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  load_barrier(launcher);
  load_plan(launcher);
  load_plan_internode(launcher);
  load_scatter_fp8_tma(launcher);
  load_scatter_fp8_vectorized(launcher);
  load_scatter_vectorized(launcher);
  load_scatter_weighted(launcher);
  load_sum_vectorized(launcher);
  load_sum_tma(launcher);
  launcher.tma = has_bulk = load_scatter_tma(launcher);
  // It came with bulk copies. Before CUDA 12.3, a graph cannot hold such a launch.
  launcher.pdl = early && has_bulk && CUDART_VERSION >= 12030;
  for (Last* last : {&eager_, &captured_}) {
    check(cudaEventCreateWithFlags(&last->event, cudaEventDisableTiming), "cudaEventCreate");
  }
}

Queue::~Queue() {
  for (Last* last : {&eager_, &captured_}) cudaEventDestroy(last->event);
  // At exit these fail, harmlessly.
  cudaGetLastError();
}

bool Queue::begin(uint64_t handle) {
  const auto stream = reinterpret_cast<cudaStream_t>(handle);
  scope_.emplace(context_);
  try {
    cudaStreamCaptureStatus status;
    unsigned long long capture = 0;
    check(cudaStreamGetCaptureInfo(stream, &status, &capture), "cudaStreamGetCaptureInfo");
    const bool capturing = status != cudaStreamCaptureStatusNone;
    if (!capturing) capture = 0;
    Last& last = capturing ? captured_ : eager_;
    if (last.capture == capture && last.stream != stream) {
      check(cudaStreamWaitEvent(stream, last.event, 0), "cudaStreamWaitEvent");
    }
    launcher.stream = last.stream = stream;
    last.capture = capture;
    current_ = &last;
    recorded = false;
    was_captured |= capturing;
    return capturing;
  } catch (...) {
    scope_.reset();
    throw;
  }
}

cudaError_t Queue::record() {
  return std::exchange(recorded, true) ? cudaSuccess
                                       : cudaEventRecord(current_->event, launcher.stream);
}

void Queue::end() {
  // Now, not when the stream changes: by then the event would also cover the caller's own work.
  const cudaError_t status = record();
  scope_.reset();
  check(status, "cudaEventRecord");
}

bool Queue::idle() const {
  const Context::Scope scope(context_);
  const cudaError_t status = cudaEventQuery(eager_.event);
  if (status == cudaErrorNotReady) return false;
  check(status, "cudaEventQuery");
  return true;
}

bool Queue::await(const HostCounts& news, int words, const int64_t* stop) {
  // Costs nothing here. After the wait, the device would be idle meanwhile.
  check(record(), "cudaEventRecord");
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(50);
  int arrived = 0;
  do {
    // The acquires pair with the kernels' fences: what they wrote before is visible after.
    while (__atomic_load_n(news.words + arrived, __ATOMIC_ACQUIRE) >> 32 == news.sequence) {
      if (++arrived == words) return true;
    }
    if (__atomic_load_n(stop, __ATOMIC_ACQUIRE)) return true;
  } while (std::chrono::steady_clock::now() < deadline);
  const cudaError_t status = cudaStreamQuery(launcher.stream);
  if (status != cudaErrorNotReady) check(status, "cudaStreamQuery");
  return false;
}

}  // namespace hybrid_ep
