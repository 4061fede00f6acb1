// CUDA virtual memory: reserve addresses, then put this rank's or a peer's memory behind them.
#pragma once

#include <map>
#include <string>

#include "host/driver.h"

namespace hybrid_ep {

class Memory {
 public:
  explicit Memory(int ordinal);

  // Every size and address below is a multiple of this.
  size_t granularity() const;

  uint64_t reserve(size_t bytes) const;
  // An asynchronous exception can make the caller lose count. So this also unmaps what is left
  // there, and `unmap` passes over what is gone.
  void unreserve(uint64_t address, size_t bytes);

  // Maps new memory. Returns a file descriptor for peers, the caller's to close, or -1.
  int create(uint64_t address, size_t bytes, bool shared);
  // The same in the host's memory, so that the benchmark and the tests can put a window across
  // PCIe.
  int create_on_host(uint64_t address, size_t bytes, bool shared);
  // Maps a peer's memory. It stays alive while anyone has it mapped, whatever its owner does.
  void attach(uint64_t address, size_t bytes, int descriptor);
  // The same with fabric handles, which reach every host of an NVLink domain.
  std::string create_on_fabric(uint64_t address, size_t bytes);
  void attach_from_fabric(uint64_t address, size_t bytes, std::string handle);
  void unmap(uint64_t address, size_t bytes);
  // Maps one allocation at other addresses instead.
  void move(uint64_t address, size_t bytes, uint64_t target);

  // Both return once the bytes are there.
  void write(uint64_t address, const std::string& data) const;
  std::string read(uint64_t address, size_t bytes) const;

 private:
  void create_as(uint64_t address, size_t bytes, CUmemAllocationHandleType type, void* exported);
  void attach_as(uint64_t address, size_t bytes, CUmemAllocationHandleType type, void* exported);
  // Takes over the handle, also if it throws.
  void map(uint64_t address, size_t bytes, CUmemGenericAllocationHandle handle);
  void copy(void* to, const void* from, size_t bytes) const;

  struct Mapping {
    // An exported fabric handle is good only while its owner holds this one.
    CUmemGenericAllocationHandle handle;
    size_t bytes;
  };

  std::map<uint64_t, Mapping> mappings_;  // by address
  Context context_;
  CUmemAllocationProp properties_{};
};

}  // namespace hybrid_ep
