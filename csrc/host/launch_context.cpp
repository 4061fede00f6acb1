#include "host/launch_context.h"

#include <utility>

#include "kernels/handshake.h"
#include "kernels/movers.h"
#include "kernels/plan_internode.h"
#include "kernels/replicate.h"

namespace hybrid_ep {
namespace {

// The id of the capture that the stream is in, if any.
std::optional<unsigned long long> find_capture(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  unsigned long long capture = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &capture), "cudaStreamGetCaptureInfo");
  return status == cudaStreamCaptureStatusNone ? std::nullopt : std::optional(capture);
}

}  // namespace

LaunchContext::LaunchContext(int device, int sms) : context_(device) {
  const Context::Scope scope(context_);
  launcher_.sms = sms;
  launcher_.shared_bytes =
      context_.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  for (auto load :
       {load_barrier, load_handshake, load_plan, load_plan_internode, load_replicate,
        load_scatter_fp8_tma, load_scatter_fp8_vectorized, load_scatter_vectorized,
        load_scatter_weighted, load_scatter_weighted_fp8, load_sum_vectorized, load_sum_tma}) {
    load(launcher_);
  }
  launcher_.tma = launcher_.is_hopper = load_scatter_tma(launcher_);
  for (Last* last : {&eager_, &captured_}) {
    check(cudaEventCreateWithFlags(&last->event, cudaEventDisableTiming), "cudaEventCreate");
  }
}

LaunchContext::~LaunchContext() {
  for (Last* last : {&eager_, &captured_}) cudaEventDestroy(last->event);
  // At exit these fail, harmlessly.
  cudaGetLastError();
}

void LaunchContext::begin(uintptr_t handle) {
  const auto stream = reinterpret_cast<cudaStream_t>(handle);
  scope_.emplace(context_);
  try {
    const auto capture = find_capture(stream);
    Last& last = capture ? captured_ : eager_;
    if (last.capture == capture.value_or(0) && last.stream != stream) {
      check(cudaStreamWaitEvent(stream, last.event, 0), "cudaStreamWaitEvent");
    }
    launcher_.stream = last.stream = stream;
    last.capture = capture.value_or(0);
    current_ = &last;
    recorded_ = false;
    was_captured_ |= capture.has_value();
  } catch (...) {
    scope_.reset();
    throw;
  }
}

void LaunchContext::record() {
  if (std::exchange(recorded_, true)) return;
  check(cudaEventRecord(current_->event, launcher_.stream), "cudaEventRecord");
}

void LaunchContext::end() {
  // Now, not when the stream changes: by then the event would also cover the caller's own work.
  const cudaError_t status =
      recorded_ ? cudaSuccess : cudaEventRecord(current_->event, launcher_.stream);
  scope_.reset();
  check(status, "cudaEventRecord");
}

void LaunchContext::check_stream() const {
  const cudaError_t status = cudaStreamQuery(launcher_.stream);
  if (status != cudaErrorNotReady) check(status, "cudaStreamQuery");
}

bool LaunchContext::is_capturing(uintptr_t stream) const {
  const Context::Scope scope(context_);
  return find_capture(reinterpret_cast<cudaStream_t>(stream)).has_value();
}

bool LaunchContext::idle() const {
  const Context::Scope scope(context_);
  const cudaError_t status = cudaEventQuery(eager_.event);
  if (status == cudaErrorNotReady) return false;
  check(status, "cudaEventQuery");
  return true;
}

}  // namespace hybrid_ep
