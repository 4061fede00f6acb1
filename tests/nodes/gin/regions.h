// Registered memory, on the host or a GPU. It needs no CUDA header, and no driver for the host's.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

constexpr size_t kChunkBytes = 1 << 20;  // the most that one access may copy

// True on success.
template <typename... Arguments>
bool call_driver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = driver ? dlsym(driver, name) : nullptr;
  return function && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

// Copies in a CUDA context of its own, since the application's can be locked by a thread that waits
// for the very kernel that waits for us. Memory from cuMemMap is visible in both. There is one for
// each GPU, which all communicators share until the process ends.
class Copier {
 public:
  // Null unless the calling thread has a GPU.
  static Copier* of_current_gpu() {
    static std::mutex lock;
    static auto& copiers = *new std::map<int, Copier>;
    int gpu;
    if (!call_driver("cuCtxGetDevice", &gpu)) return nullptr;
    const std::lock_guard held(lock);
    auto [found, is_new] = copiers.try_emplace(gpu);
    Copier& copier = found->second;
    if (is_new && call_driver("cuCtxCreate_v4", &copier.context_, kNull, 0u, gpu)) {
      copier.is_ready_ = call_driver("cuStreamCreate", &copier.stream_, kNonBlocking) &&
                         call_driver("cuMemHostAlloc", &copier.pinned_, kChunkBytes, 0u);
      call_driver("cuCtxPopCurrent_v2", kNull);
    }
    if (is_new && !copier.is_ready_) fprintf(stderr, "test network: CUDA gave no second context\n");
    return copier.is_ready_ ? &copier : nullptr;
  }

  // These two leave the context current, so only the plugin's own threads may call them.
  bool load(void* to, const void* from, size_t bytes) {
    const std::lock_guard held(lock_);
    return copy("cuMemcpyDtoHAsync_v2", pinned_, from, bytes) && memcpy(to, pinned_, bytes);
  }
  bool store(void* to, const void* from, size_t bytes) {
    const std::lock_guard held(lock_);
    return copy("cuMemcpyHtoDAsync_v2", to, memcpy(pinned_, from, bytes), bytes);
  }

 private:
  static constexpr void* kNull = nullptr;
  static constexpr unsigned kNonBlocking = 1, kRelaxed = 2;

  bool copy(const char* name, void* to, const void* from, size_t bytes) {
    // In the default mode, a wait in this thread could spoil the application's capture of a graph.
    int capture_mode = kRelaxed;
    return call_driver("cuCtxSetCurrent", context_) &&
           call_driver("cuThreadExchangeStreamCaptureMode", &capture_mode) &&
           call_driver(name, to, from, bytes, stream_) &&
           call_driver("cuStreamSynchronize", stream_);
  }

  std::mutex lock_;
  void *context_ = nullptr, *stream_ = nullptr, *pinned_ = nullptr;
  bool is_ready_ = false;
};

// Regions are numbered from 1 as they are registered, which every rank does in the same order. The
// number is also the handle that NCCL gets.
struct Place {
  uint64_t region, offset;
  Place operator+(uint64_t bytes) const { return {region, offset + bytes}; }
};

class Regions {
 public:
  // The host's memory has no copier.
  uint64_t add(char* base, size_t bytes, Copier* copier) {
    const std::lock_guard held(lock_);
    regions_[++count_] = {base, bytes, copier};
    return count_;
  }
  // Waits for an access that has begun.
  void drop(uint64_t region) {
    const std::lock_guard held(lock_);
    regions_.erase(region);
  }

  bool load(Place place, void* data, size_t bytes) { return copy(place, data, bytes, false); }
  bool store(Place place, void* data, size_t bytes) { return copy(place, data, bytes, true); }
  bool add_to(Place signal, uint64_t addend) {
    const std::lock_guard held(signal_lock_);
    uint64_t value;
    return load(signal, &value, sizeof value) && store(signal, &(value += addend), sizeof value);
  }

 private:
  struct Region {
    char* base;
    size_t bytes;
    Copier* copier;
  };

  bool copy(Place place, void* data, size_t bytes, bool is_store) {
    const std::lock_guard held(lock_);
    const auto found = regions_.find(place.region);
    const Region region = found == regions_.end() ? Region{} : found->second;
    if (place.offset > region.bytes || bytes > region.bytes - place.offset) {
      fprintf(stderr, "test network: a put %s %zu bytes at %zu of region %zu, which has %zu\n",
              is_store ? "writes" : "reads", bytes, place.offset, place.region, region.bytes);
      return false;
    }
    char* const at = region.base + place.offset;
    if (!region.copier) return is_store ? memcpy(at, data, bytes) : memcpy(data, at, bytes);
    if (is_store ? region.copier->store(at, data, bytes) : region.copier->load(data, at, bytes))
      return true;
    fprintf(stderr, "test network: CUDA failed to copy %zu bytes at %p\n", bytes, at);
    return false;
  }

  std::mutex lock_, signal_lock_;
  std::map<uint64_t, Region> regions_;
  uint64_t count_ = 0;
};
