// All inline PTX, behind names.
#pragma once

#include <cstdint>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define HYBRID_EP_HAS_TMA 1
#else
#define HYBRID_EP_HAS_TMA 0
#endif

namespace hybrid_ep {

__device__ inline int64_t now_ns() {
  int64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

// System scope: the other side is another GPU, or the host.
__device__ inline void store_release(uint64_t* address, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

__device__ inline void store_relaxed(uint64_t* address, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

__device__ inline uint64_t load_acquire(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline uint64_t load_relaxed(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

// Before relaxed stores, it makes each of them a release.
__device__ inline void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Adds to a count among this GPU's blocks, as a release and an acquire. Returns the old count.
__device__ inline uint32_t add_acq_rel(uint32_t* address, uint32_t amount) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(address), "r"(amount)
               : "memory");
  return before;
}

// For an address that came through shared memory, which the compiler cannot tell is global.
__device__ inline void store_global(uint4* address, uint4 value) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

// Starts copying one word into shared memory. Words under 4 bytes are copied at once.
template <typename Word>
__device__ void copy_async(Word* shared, const Word* global) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  if constexpr (sizeof(Word) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global)
                 : "memory");
  } else if constexpr (sizeof(Word) == 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(global) : "memory");
  } else {
    *shared = *global;
  }
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once no more than this thread's latest `kGroups` groups of copies are unfinished.
template <int kGroups>
__device__ void wait_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
}

// PDL: returns once the previous kernel has finished, and its writes are visible.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// PDL: publishes none of this kernel's writes. Never call it before a wait for a peer.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// An mbarrier: eight bytes of shared memory that count arriving threads and the bytes of TMA loads.
struct SharedBarrier {
  uint32_t address;

  __device__ static SharedBarrier at(const uint64_t& word) {
    return {static_cast<uint32_t>(__cvta_generic_to_shared(&word))};
  }

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // Whether the phase of that parity is.
  __device__ bool is_complete(uint32_t parity) const {
    uint32_t complete;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(complete)
        : "r"(address), "r"(parity)
        : "memory");
    return complete;
  }

  __device__ void wait(uint32_t parity) const {
    uint32_t complete;
    do {
#if HYBRID_EP_HAS_TMA
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(complete)
          : "r"(address), "r"(parity)
          : "memory");
#else
      complete = is_complete(parity);
#endif
    } while (!complete);
  }
};

#if HYBRID_EP_HAS_TMA

// A whole warp calls this. The shuffle hides where the address came from, or else the compiler
// would derive it again from a slow special register at each use in a loop.
__device__ inline uint32_t shared_address(const void* pointer) {
  return __shfl_sync(0xffffffffu, static_cast<uint32_t>(__cvta_generic_to_shared(pointer)), 0);
}

__device__ inline uint4 load_shared(uint32_t address) {
  uint4 value;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

__device__ inline void store_shared(uint32_t address, uint4 value) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

// TMA takes addresses and sizes that are multiples of 16. A load counts as one arrival.
__device__ inline void tma_load(uint32_t shared, const void* global, uint32_t bytes,
                                SharedBarrier barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared),
      "l"(global), "r"(bytes), "r"(barrier.address)
      : "memory");
}

__device__ inline void tma_store(void* global, uint32_t shared, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
               "r"(shared), "r"(bytes)
               : "memory");
}

// Waits until this thread's TMA stores have read shared memory. Their writes may still be pending.
__device__ inline void wait_tma_stores_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ inline void wait_tma_stores_written() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

// TMA goes through the async proxy. These fences order its copies against ordinary accesses.
__device__ inline void fence_shared_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void fence_global_proxy() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

#endif

}  // namespace hybrid_ep
