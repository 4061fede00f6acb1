#include "host/driver.h"

namespace hybrid_ep {
namespace {

void* entry_point(const char* name) {
  void* function = nullptr;
  // Every call that we use has had one signature since 12.0.
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr), name);
#endif
  if (!function) throw CudaError(std::string("the CUDA driver has no ") + name);
  return function;
}

}  // namespace

const Driver& driver() {
#define HYBRID_EP_FIND(name) reinterpret_cast<decltype(&::name)>(entry_point(#name)),
  static const Driver calls{HYBRID_EP_DRIVER_CALLS(HYBRID_EP_FIND)};
#undef HYBRID_EP_FIND
  return calls;
}

void check(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().cuGetErrorString(status, &text);
  throw CudaError(std::string(call) + ": " + (text ? text : "unknown error"));
}

Context::Context(int ordinal) {
  HYBRID_EP_DRIVER(cuDeviceGet, &device_, ordinal);
  // Never released: the CUDA runtime holds the context until exit anyway.
  HYBRID_EP_DRIVER(cuDevicePrimaryCtxRetain, &context_, device_);
}

int Context::attribute(CUdevice_attribute which) const {
  int value;
  HYBRID_EP_DRIVER(cuDeviceGetAttribute, &value, which, device_);
  return value;
}

Context::Scope::Scope(const Context& context) {
  CUcontext current;
  HYBRID_EP_DRIVER(cuCtxGetCurrent, &current);
  if (current == context.context_) return;
  HYBRID_EP_DRIVER(cuCtxSetCurrent, context.context_);
  previous_ = current;
}

Context::Scope::~Scope() {
  if (previous_) driver().cuCtxSetCurrent(previous_);
}

}  // namespace hybrid_ep
