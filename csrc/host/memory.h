// CUDA virtual memory: reserve addresses, then put this rank's or a peer's memory behind them.
#pragma once

#include "host/driver.h"

namespace hybrid_ep {

class Memory {
 public:
  explicit Memory(int ordinal);

  // Every size and address below is a multiple of this.
  size_t granularity() const;

  uint64_t reserve(size_t bytes) const;
  void unreserve(uint64_t address, size_t bytes) const;

  // Maps new memory. Returns a file descriptor for peers, the caller's to close, or -1.
  int create(uint64_t address, size_t bytes, bool shared) const;
  // Maps a peer's memory. It stays alive while anyone has it mapped, whatever its owner does.
  void attach(uint64_t address, size_t bytes, int descriptor) const;
  void unmap(uint64_t address, size_t bytes) const;

  // Returns once the bytes are zero.
  void clear(uint64_t address, size_t bytes) const;

 private:
  void map(uint64_t address, size_t bytes, CUmemGenericAllocationHandle handle) const;

  Context context_;
  CUmemAllocationProp properties_{};
};

}  // namespace hybrid_ep
