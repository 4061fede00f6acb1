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

// Loads a kernel now. Lazy loading at the first launch can wait for a running barrier kernel, which
// is itself waiting for that launch.
template <typename Params>
cudaFuncAttributes load_kernel(Kernel<Params> kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)),
        "cudaFuncGetAttributes");
  return attributes;
}

struct Launcher {
  cudaStream_t stream;
  int sms;           // no grid has more blocks
  int shared_bytes;  // the most shared memory that one block may have
  bool tma;          // use TMA (cp.async.bulk) where the rows' alignment allows it
  bool is_hopper;    // or later: it has PDL and memory-sync domains

  // Kernels walk their work with the grid's stride, so `blocks` is only how many could be busy.
  int grid(int64_t blocks) const { return std::clamp<int64_t>(blocks, 1, sms); }

  template <typename Params>
  void launch(Kernel<Params> kernel, Params params, int64_t blocks, int threads,
              int dynamic_shared_bytes = 0, bool early = false) const {
    void* arguments[] = {&params};
    cudaLaunchAttribute attributes[2]{};
    // As NCCL does, so that our slow writes to peers do not delay other kernels' fences.
    attributes[0].id = cudaLaunchAttributeMemSyncDomain;
    attributes[0].val.memSyncDomain = cudaLaunchMemSyncDomainRemote;
    attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[1].val.programmaticStreamSerializationAllowed = 1;
    // Before CUDA 12.3, a graph cannot hold the second.
    const unsigned used = !is_hopper ? 0 : early && CUDART_VERSION >= 12030 ? 2 : 1;
    const cudaLaunchConfig_t config{
        dim3(grid(blocks)), dim3(threads), static_cast<size_t>(dynamic_shared_bytes), stream,
        attributes,         used};
    check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments),
          "cudaLaunchKernelExC");
  }

  // Programmatic dependent launch (PDL). The kernel may start while the previous one is running, so
  // it must call wait_for_previous_kernel() before it touches global memory.
  template <typename Params>
  void launch_early(Kernel<Params> kernel, const Params& params, int64_t blocks, int threads,
                    int dynamic_shared_bytes = 0) const {
    launch(kernel, params, blocks, threads, dynamic_shared_bytes, true);
  }

  // Also lets it have all of a block's shared memory.
  template <typename Params>
  cudaFuncAttributes load(Kernel<Params> kernel) const {
    const auto* function = reinterpret_cast<const void*>(kernel);
    const cudaFuncAttributes attributes = load_kernel(kernel);
    check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_bytes - static_cast<int>(attributes.sharedSizeBytes)),
          "cudaFuncSetAttribute");
    return attributes;
  }
};

}  // namespace hybrid_ep
