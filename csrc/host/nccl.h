// NCCL, found at run time, and one communicator of it. Nothing here calls CUDA, or needs NCCL's
// headers: the few calls are the same in every version since 2.14.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

struct ncclComm;

namespace hybrid_ep {

// Reaches Python as `_C.NcclError`.
struct NcclError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Nccl {
 public:
  // A bare name finds the library that torch has loaded. It is never unloaded.
  explicit Nccl(const std::string& path);

  // As 22809 for 2.28.9.
  int version() const { return version_; }
  // What one rank gives to all, for `Communicator::join`.
  std::string make_id() const;

  template <typename Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }
  void check(int result, const char* call) const;

 private:
  void* symbol(const char* name) const;

  void* handle_;
  int version_ = 0;
};

// Bytes to send to one peer, and to receive from it.
struct Message {
  int peer;
  const char* source;
  size_t source_bytes;
  char* target;
  size_t target_bytes;
};

// One thread at a time uses it, while another may poll or abort it. It must be closed or aborted,
// as both can wait for long, and so the destructor does neither.
class Communicator {
 public:
  Communicator(const Nccl& nccl, int rank, int ranks);

  // Collective. Before NCCL 2.22, an abort does not make it return. `channels` is the least for
  // each peer, or 0 for NCCL's own choice. Without `host_puts`, NCCL starts no thread for those.
  void join(const std::string& id, int channels, bool host_puts);

  // Queues one group of sends and receives on the stream.
  void exchange(const std::vector<Message>& messages, cudaStream_t stream);
  // Makes any other call: `use(comm)` gives its result.
  template <typename Use>
  void call(const char* name, Use use) {
    const auto lock = lock_unless_aborted();
    complete(use(comm_), name);
  }

  // Returns the first error, which may be an asynchronous one, or nothing.
  std::string poll();
  // Ends every call and transfer. With a live graph that holds one, it returns only after that.
  void abort();
  // Lets what has been sent arrive.
  void close();

  const Nccl nccl;
  const int rank, ranks;

 private:
  std::unique_lock<std::timed_mutex> lock_unless_aborted();
  void complete(int result, const char* name);

  int (*const group_start_)();
  int (*const group_end_)();
  int (*const send_)(const void*, size_t, int, int, ncclComm*, cudaStream_t);
  int (*const receive_)(void*, size_t, int, int, ncclComm*, cudaStream_t);
  int (*const async_error_)(ncclComm*, int*);

  std::timed_mutex using_;  // held for each call on the communicator
  ncclComm* comm_ = nullptr;
  std::atomic<bool> has_joined_{false}, has_ended_{false};
  std::atomic<bool> is_freed_{false};  // who sets it frees `comm_`
  std::mutex reporting_;
  std::string error_;
};

}  // namespace hybrid_ep
