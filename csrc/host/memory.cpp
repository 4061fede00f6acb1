#include "host/memory.h"

namespace hybrid_ep {
namespace {

constexpr auto kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
// CU_MEM_HANDLE_TYPE_FABRIC and sizeof(CUmemFabricHandle), which toolkits before 12.3 lack.
constexpr auto kFabric = static_cast<CUmemAllocationHandleType>(0x8);
constexpr size_t kFabricHandleBytes = 64;
// CU_MEM_LOCATION_TYPE_HOST_NUMA, which toolkits before 12.2 lack.
constexpr auto kHostNuma = static_cast<CUmemLocationType>(0x3);
#if CUDA_VERSION >= 12030
static_assert(kHostNuma == CU_MEM_LOCATION_TYPE_HOST_NUMA);
static_assert(kFabric == CU_MEM_HANDLE_TYPE_FABRIC &&
              kFabricHandleBytes == sizeof(CUmemFabricHandle));
#endif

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

void Memory::unreserve(uint64_t address, size_t bytes) {
  const Context::Scope scope(context_);
  for (auto left = mappings_.lower_bound(address);
       left != mappings_.end() && left->first < address + bytes;) {
    const auto [at, mapping] = *left++;
    unmap(at, mapping.bytes);
  }
  HYBRID_EP_DRIVER(cuMemAddressFree, address, bytes);
}

int Memory::create(uint64_t address, size_t bytes, bool shared) {
  int descriptor = -1;
  create_as(address, bytes, shared ? kDescriptor : CU_MEM_HANDLE_TYPE_NONE, &descriptor);
  return descriptor;
}

int Memory::create_on_host(uint64_t address, size_t bytes, bool shared) {
  const Context::Scope scope(context_);
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {kHostNuma, 0};
  properties.requestedHandleTypes = shared ? kDescriptor : CU_MEM_HANDLE_TYPE_NONE;
  CUmemGenericAllocationHandle handle;
  HYBRID_EP_DRIVER(cuMemCreate, &handle, bytes, &properties, 0);
  map(address, bytes, handle);
  int descriptor = -1;
  if (shared) HYBRID_EP_DRIVER(cuMemExportToShareableHandle, &descriptor, handle, kDescriptor, 0);
  return descriptor;
}

void Memory::attach(uint64_t address, size_t bytes, int descriptor) {
  attach_as(address, bytes, kDescriptor, reinterpret_cast<void*>(intptr_t{descriptor}));
}

std::string Memory::create_on_fabric(uint64_t address, size_t bytes) {
  std::string handle(kFabricHandleBytes, 0);
  create_as(address, bytes, kFabric, handle.data());
  return handle;
}

void Memory::attach_from_fabric(uint64_t address, size_t bytes, std::string handle) {
  handle.resize(kFabricHandleBytes);
  attach_as(address, bytes, kFabric, handle.data());
}

void Memory::create_as(uint64_t address, size_t bytes, CUmemAllocationHandleType type,
                       void* exported) {
  const Context::Scope scope(context_);
  CUmemAllocationProp properties = properties_;
  properties.requestedHandleTypes = type;
  CUmemGenericAllocationHandle handle;
  HYBRID_EP_DRIVER(cuMemCreate, &handle, bytes, &properties, 0);
  map(address, bytes, handle);
  if (type == CU_MEM_HANDLE_TYPE_NONE) return;
  const CUresult status = driver().cuMemExportToShareableHandle(exported, handle, type, 0);
  if (status != CUDA_SUCCESS) unmap(address, bytes);
  check(status, "cuMemExportToShareableHandle");
}

void Memory::attach_as(uint64_t address, size_t bytes, CUmemAllocationHandleType type,
                       void* exported) {
  const Context::Scope scope(context_);
  CUmemGenericAllocationHandle handle;
  HYBRID_EP_DRIVER(cuMemImportFromShareableHandle, &handle, exported, type);
  map(address, bytes, handle);
}

void Memory::map(uint64_t address, size_t bytes, CUmemGenericAllocationHandle handle) {
  CUresult status = driver().cuMemMap(address, bytes, 0, handle, 0);
  if (status != CUDA_SUCCESS) driver().cuMemRelease(handle);
  check(status, "cuMemMap");
  mappings_[address] = {handle, bytes};
  const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  // This is the call that fails between GPUs with no peer access.
  status = driver().cuMemSetAccess(address, bytes, &access, 1);
  if (status != CUDA_SUCCESS) unmap(address, bytes);
  check(status, "cuMemSetAccess");
}

void Memory::unmap(uint64_t address, size_t bytes) {
  if (!mappings_.count(address)) return;
  const Context::Scope scope(context_);
  HYBRID_EP_DRIVER(cuMemUnmap, address, bytes);
  HYBRID_EP_DRIVER(cuMemRelease, mappings_.extract(address).mapped().handle);
}

void Memory::move(uint64_t address, size_t bytes, uint64_t target) {
  const Context::Scope scope(context_);
  HYBRID_EP_DRIVER(cuMemUnmap, address, bytes);
  map(target, bytes, mappings_.extract(address).mapped().handle);
}

void Memory::write(uint64_t address, const std::string& data) const {
  copy(reinterpret_cast<void*>(address), data.data(), data.size());
}

std::string Memory::read(uint64_t address, size_t bytes) const {
  std::string data(bytes, 0);
  copy(data.data(), reinterpret_cast<const void*>(address), bytes);
  return data;
}

void Memory::copy(void* to, const void* from, size_t bytes) const {
  if (!bytes) return;
  const Context::Scope scope(context_);
  // On a stream of its own: the caller's may be waiting for a peer.
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  // An abort may come while another thread captures a graph.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaError_t status = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
  if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check(status, "cudaMemcpyAsync");
}

}  // namespace hybrid_ep
