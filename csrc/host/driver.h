// The driver's entry points, found at run time so that the extension imports without a GPU.
#pragma once

#include <cuda.h>

#include "host/launch.h"

namespace hybrid_ep {

#define HYBRID_EP_DRIVER_CALLS(X)   \
  X(cuCtxGetCurrent)                \
  X(cuCtxSetCurrent)                \
  X(cuDeviceGet)                    \
  X(cuDeviceGetAttribute)           \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuGetErrorString)               \
  X(cuMemAddressFree)               \
  X(cuMemAddressReserve)            \
  X(cuMemCreate)                    \
  X(cuMemExportToShareableHandle)   \
  X(cuMemGetAllocationGranularity)  \
  X(cuMemImportFromShareableHandle) \
  X(cuMemMap)                       \
  X(cuMemRelease)                   \
  X(cuMemSetAccess)                 \
  X(cuMemUnmap)

struct Driver {
#define HYBRID_EP_DECLARE(name) decltype(&::name) name;
  HYBRID_EP_DRIVER_CALLS(HYBRID_EP_DECLARE)
#undef HYBRID_EP_DECLARE
};

const Driver& driver();

void check(CUresult status, const char* call);

#define HYBRID_EP_DRIVER(name, ...) check(driver().name(__VA_ARGS__), #name)

// A device's primary context, which is the one that torch uses.
class Context {
 public:
  explicit Context(int ordinal);

  int attribute(CUdevice_attribute which) const;
  CUdevice device() const { return device_; }

  // Makes the context current on this thread, and puts back the one before. cudaSetDevice would
  // instead create a context on device 0 for a thread that had none.
  class Scope {
   public:
    explicit Scope(const Context& context);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    CUcontext previous_ = nullptr;
  };

 private:
  CUdevice device_;
  CUcontext context_;
};

}  // namespace hybrid_ep
