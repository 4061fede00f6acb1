#include "host/launch.h"

#include "host/driver.h"

namespace hybrid_ep {

void Launcher::launch_function(const void* kernel, void* params, unsigned blocks, unsigned threads,
                               unsigned dynamic_shared_bytes, bool use_pdl) const {
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attribute.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{
      blocks, 1, 1, threads, 1, 1, dynamic_shared_bytes, stream, &attribute, use_pdl ? 1u : 0u};
  HYBRID_EP_DRIVER(cuLaunchKernelEx, &config, functions_.at(kernel), &params, nullptr);
}

cudaFuncAttributes Launcher::load_function(const void* kernel) const {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "cudaFuncGetAttributes");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             shared_bytes - static_cast<int>(attributes.sharedSizeBytes)),
        "cudaFuncSetAttribute");
  check(cudaGetFuncBySymbol(&functions_[kernel], kernel), "cudaGetFuncBySymbol");
  return attributes;
}

}  // namespace hybrid_ep
