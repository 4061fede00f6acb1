#include "host/memory.h"

namespace hybrid_ep {
namespace {

constexpr auto kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// A mapping keeps its memory alive, so a handle is needed only until then.
struct Handle {
  CUmemGenericAllocationHandle value = 0;

  ~Handle() {
    if (value) driver().cuMemRelease(value);
  }
};

}  // namespace

Memory::Memory(int ordinal) : context_(ordinal) {
  properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties_.location.id = context_.device();
  properties_.allocFlags.gpuDirectRDMACapable =
      context_.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
}

size_t Memory::granularity() const {
  const Context::Scope scope(context_);
  size_t bytes;
  HYBRID_EP_DRIVER(cuMemGetAllocationGranularity, &bytes, &properties_,
                   CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
  return bytes;
}

uint64_t Memory::reserve(size_t bytes) const {
  const Context::Scope scope(context_);
  CUdeviceptr address;
  HYBRID_EP_DRIVER(cuMemAddressReserve, &address, bytes, granularity(), 0, 0);
  return address;
}

void Memory::unreserve(uint64_t address, size_t bytes) const {
  const Context::Scope scope(context_);
  HYBRID_EP_DRIVER(cuMemAddressFree, address, bytes);
}

int Memory::create(uint64_t address, size_t bytes, bool shared) const {
  const Context::Scope scope(context_);
  CUmemAllocationProp properties = properties_;
  if (shared) properties.requestedHandleTypes = kDescriptor;
  Handle handle;
  HYBRID_EP_DRIVER(cuMemCreate, &handle.value, bytes, &properties, 0);
  map(address, bytes, handle.value);
  int descriptor = -1;
  if (!shared) return descriptor;
  const CUresult status =
      driver().cuMemExportToShareableHandle(&descriptor, handle.value, kDescriptor, 0);
  if (status != CUDA_SUCCESS) driver().cuMemUnmap(address, bytes);
  check(status, "cuMemExportToShareableHandle");
  return descriptor;
}

void Memory::attach(uint64_t address, size_t bytes, int descriptor) const {
  const Context::Scope scope(context_);
  Handle handle;
  HYBRID_EP_DRIVER(cuMemImportFromShareableHandle, &handle.value,
                   reinterpret_cast<void*>(static_cast<intptr_t>(descriptor)), kDescriptor);
  map(address, bytes, handle.value);
}

void Memory::map(uint64_t address, size_t bytes, CUmemGenericAllocationHandle handle) const {
  HYBRID_EP_DRIVER(cuMemMap, address, bytes, 0, handle, 0);
  const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  // This is the call that fails between cards with no peer access.
  const CUresult status = driver().cuMemSetAccess(address, bytes, &access, 1);
  if (status != CUDA_SUCCESS) driver().cuMemUnmap(address, bytes);
  check(status, "cuMemSetAccess");
}

void Memory::unmap(uint64_t address, size_t bytes) const {
  const Context::Scope scope(context_);
  HYBRID_EP_DRIVER(cuMemUnmap, address, bytes);
}

void Memory::clear(uint64_t address, size_t bytes) const {
  const Context::Scope scope(context_);
  // On a stream of its own: the caller's may be waiting for a peer.
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  cudaError_t status = cudaMemsetAsync(reinterpret_cast<void*>(address), 0, bytes, stream);
  if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
  check(status, "cudaMemsetAsync");
}

}  // namespace hybrid_ep
