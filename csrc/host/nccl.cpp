#include "host/nccl.h"

#include <dlfcn.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <thread>

namespace hybrid_ep {
namespace {

// Values and layouts that NCCL's ABI fixes.
constexpr int kSuccess = 0, kInProgress = 7, kBytes = 1, kUnset = INT_MIN;

struct UniqueId {
  char bytes[128];
};

// `ncclConfig_t` of 2.29. It only ever grows, and NCCL reads as much of it as both sides know.
struct NcclConfig {
  size_t size = sizeof(NcclConfig);
  unsigned magic = 0xcafebeef, version = 22900;
  // A non-blocking communicator starts a thread for each group of sends.
  int blocking = 1;
  int cluster_size = kUnset, fewest_blocks = kUnset, most_blocks = kUnset;
  const char* network = nullptr;
  int split_share = kUnset, traffic_class = kUnset;
  const char* name = "hybrid-ep rail";
  int collnet = kUnset, block_policy = kUnset, shrink_share = kUnset, nvls_blocks = kUnset;
  int channels_for_peer = kUnset, nvlink_scheduling = kUnset;
  int graph_usage = 2;  // graphs and eager calls may be in flight together
  int host_put_contexts = kUnset;
};

constexpr int kMostBlocks = 32;
// A call that takes longer is waiting for a peer, or for room in the device's queue.
constexpr std::chrono::milliseconds kLongestCall{200};

// NCCL calls some of its own functions through the dynamic linker, which would find another
// version's first if that is global, as Transformer Engine makes torch's. Binding deeply would also
// pass over a preloaded malloc, so it is done only then.
void* load(const std::string& path) {
  const int binding = dlsym(RTLD_DEFAULT, "ncclGetVersion") ? RTLD_DEEPBIND : 0;
  return dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | binding);
}

}  // namespace

Nccl::Nccl(const std::string& path) : handle_(load(path)) {
  if (!handle_) throw NcclError(dlerror());
  check(find<int(int*)>("ncclGetVersion")(&version_), "ncclGetVersion");
}

void* Nccl::symbol(const char* name) const {
  if (void* const found = dlsym(handle_, name)) return found;
  throw NcclError(std::string("this NCCL has no ") + name);
}

std::string Nccl::make_id() const {
  UniqueId id;
  check(find<int(UniqueId*)>("ncclGetUniqueId")(&id), "ncclGetUniqueId");
  return {id.bytes, sizeof id};
}

void Nccl::check(int result, const char* call) const {
  if (result == kSuccess) return;
  std::string text =
      std::string(call) + ": " + find<const char*(int)>("ncclGetErrorString")(result);
  const char* const detail = find<const char*(ncclComm*)>("ncclGetLastError")(nullptr);
  throw NcclError(detail && *detail ? text + ": " + detail : text);
}

Communicator::Communicator(const Nccl& nccl, int rank, int ranks)
    : nccl(nccl),
      rank(rank),
      ranks(ranks),
      group_start_(nccl.find<int()>("ncclGroupStart")),
      group_end_(nccl.find<int()>("ncclGroupEnd")),
      send_(nccl.find<std::remove_pointer_t<decltype(send_)>>("ncclSend")),
      receive_(nccl.find<std::remove_pointer_t<decltype(receive_)>>("ncclRecv")),
      async_error_(nccl.find<int(ncclComm*, int*)>("ncclCommGetAsyncError")) {}

void Communicator::join(const std::string& id, int channels, bool host_puts) {
  UniqueId unique;
  if (id.size() != sizeof unique) throw NcclError("the communicator was aborted");
  std::memcpy(unique.bytes, id.data(), sizeof unique);
  NcclConfig config;
  config.version = std::min<unsigned>(config.version, nccl.version());
  if (channels) {
    // NCCL refuses a lower bound with no upper one.
    config.channels_for_peer = channels, config.most_blocks = kMostBlocks;
    config.fewest_blocks = std::min(kMostBlocks, channels * (ranks - 1));
  }
  if (!host_puts) config.host_put_contexts = 0;
  const auto init =
      nccl.find<int(ncclComm**, int, UniqueId, int, NcclConfig*)>("ncclCommInitRankConfig");
  std::unique_lock lock(using_);
  if (has_ended_) throw NcclError("the communicator was aborted");
  try {
    complete(init(&comm_, ranks, unique, rank, &config), "ncclCommInitRankConfig");
  } catch (const NcclError&) {
    if (!has_ended_) throw;
  }
  has_joined_ = true;
  if (!has_ended_) return;
  lock.unlock();
  abort();  // in case it was asked for too soon
  throw NcclError("the communicator was aborted");
}

void Communicator::exchange(const std::vector<Message>& messages, cudaStream_t stream) {
  const auto lock = lock_unless_aborted();
  complete(group_start_(), "ncclGroupStart");
  // The group's end reports an error of any call in it.
  int first_error = kSuccess;
  const auto note = [&](int result) {
    if (!first_error && result != kInProgress) first_error = result;
  };
  for (const Message& m : messages) {
    if (m.source_bytes) note(send_(m.source, m.source_bytes, kBytes, m.peer, comm_, stream));
    if (m.target_bytes) note(receive_(m.target, m.target_bytes, kBytes, m.peer, comm_, stream));
  }
  complete(group_end_(), "ncclGroupEnd");
  complete(first_error, "ncclSend or ncclRecv");
}

std::string Communicator::poll() {
  if (const std::unique_lock lock(using_, std::try_to_lock); lock && has_joined_ && !has_ended_) {
    try {
      int state = kSuccess;
      complete(async_error_(comm_, &state), "ncclCommGetAsyncError");
      if (state != kInProgress) complete(state, "NCCL");
    } catch (const NcclError&) {
      // `complete` has kept it.
    }
  }
  const std::lock_guard lock(reporting_);
  return error_;
}

void Communicator::abort() {
  has_ended_ = true;
  std::unique_lock lock(using_, kLongestCall);
  // NCCL gives out the communicator before its start waits for any peer.
  while (!lock && !__atomic_load_n(&comm_, __ATOMIC_ACQUIRE)) lock.try_lock_for(kLongestCall);
  // In a group, it only sets the flags that end a call which is stuck. The group's end frees the
  // communicator, and by then that call has returned. Before 2.22 it does both at once, which a
  // start would not survive.
  if (!lock && !has_joined_ && nccl.version() < 22200) return;
  if (!comm_ || is_freed_.exchange(true)) return;
  group_start_();
  const int result = nccl.find<int(ncclComm*)>("ncclCommAbort")(comm_);
  if (!lock) lock.lock();
  lock.unlock();
  nccl.check(group_end_(), "ncclCommAbort");
  nccl.check(result, "ncclCommAbort");
}

void Communicator::close() {
  has_ended_ = true;
  if (!has_joined_ || is_freed_.exchange(true)) return;
  std::unique_lock{using_}.unlock();
  nccl.check(nccl.find<int(ncclComm*)>("ncclCommDestroy")(comm_), "ncclCommDestroy");
}

std::unique_lock<std::timed_mutex> Communicator::lock_unless_aborted() {
  std::unique_lock lock(using_);
  if (has_ended_ || !has_joined_) throw NcclError("the communicator was aborted");
  return lock;
}

void Communicator::complete(int result, const char* name) {
  // NCCL_COMM_BLOCKING=0 overrides the config.
  while (result == kInProgress && !has_ended_) {
    std::this_thread::yield();
    if (const int polled = async_error_(comm_, &result)) result = polled;
  }
  try {
    nccl.check(result, name);
  } catch (const NcclError& error) {
    const std::lock_guard lock(reporting_);
    if (error_.empty() && !has_ended_) error_ = error.what();
    throw;
  }
}

}  // namespace hybrid_ep
