// Launching kernels within a buffer's allowance of SMs.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace hybrid_ep {

// Reaches Python as `_C.CudaError`.
struct CudaError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw CudaError(std::string(call) + ": " + cudaGetErrorString(status));
}

template <typename T>
__host__ __device__ constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
__host__ __device__ constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <typename Params>
using Kernel = void (*)(Params);

struct Launcher {
  cudaStream_t stream;
  int sms;           // no grid has more blocks
  int shared_bytes;  // the most shared memory that one block may have
  bool tma;          // use TMA (cp.async.bulk) where the rows' alignment allows it
  bool pdl;          // use programmatic dependent launch (PDL) for kernels that support it

  // Kernels walk their work with the grid's stride, so `blocks` is only how many could be busy.
  int grid(int64_t blocks) const { return std::clamp<int64_t>(blocks, 1, sms); }

  // With `use_pdl` the kernel may start while the previous one is running, so it must call
  // wait_for_previous_kernel() before it touches global memory.
  template <typename Params>
  void launch(Kernel<Params> kernel, Params params, int64_t blocks, int threads,
              int dynamic_shared_bytes = 0, bool use_pdl = false) const {
    void* arguments[] = {&params};
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{
        dim3(grid(blocks)), dim3(threads),    static_cast<size_t>(dynamic_shared_bytes), stream,
        &attribute,         use_pdl ? 1u : 0u};
    check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments),
          "cudaLaunchKernelExC");
  }

  // Loads a kernel now. Lazy loading at the first launch can wait for a running barrier kernel,
  // which is itself waiting for that launch.
  template <typename Params>
  cudaFuncAttributes load(Kernel<Params> kernel) const {
    const auto* function = reinterpret_cast<const void*>(kernel);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, function), "cudaFuncGetAttributes");
    check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_bytes - static_cast<int>(attributes.sharedSizeBytes)),
          "cudaFuncSetAttribute");
    return attributes;
  }
};

}  // namespace hybrid_ep
