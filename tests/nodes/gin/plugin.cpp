// A stand-in for a NIC under NCCL's GIN proxy: an RMA plugin that puts over loopback TCP.
//
// Each pair of ranks has a connection each way, with a thread at either end. A put waits for its
// turn, and only then reads its source. Its signal is added after its own last byte, and says
// nothing of any other put, even if a strong one was asked for. There are no gets.
//
// __init__.py builds this, and has the controls.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <list>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "regions.h"

namespace {

using Clock = std::chrono::steady_clock;

// Values that NCCL's plugin ABI fixes.
enum Result : int { kOk = 0, kCudaError = 1, kSystemError = 2, kUnsupported = 5, kPeerError = 6 };
constexpr int kHostMemory = 1, kDeviceMemory = 2, kProxyDevice = 2;
constexpr uint32_t kSignalAdds = 2;

// Laid out as version 12 of NCCL's network properties.
struct Adapter {
  const char *name, *pci_path;
  uint64_t guid;
  int memory_kinds, registers_globally, needs_flush, megabits, port;
  float latency;
  int most_links, queue_factor;  // The proxy queues 32 * queue_factor operations for each peer.
  int device_type, device_version, members, member[8];
  size_t most_send_bytes, most_collective_bytes;
  int most_batched;
  int16_t rail, plane;
};

// ---- The controls and counts, which are the whole process's

const char* setting(const char* name, const char* otherwise) {
  return getenv(name) ? getenv(name) : otherwise;
}

std::atomic<uint32_t> seed = strtoul(setting("TEST_GIN_SEED", "0"), nullptr, 10);
std::atomic<double> longest_delay_s = atof(setting("TEST_GIN_LONGEST_DELAY_S", "0"));
const int64_t lose_after_puts = atoll(setting("TEST_GIN_LOSE_AFTER_PUTS", "-1"));
std::atomic<int64_t> puts_started, bytes_put, overtakes, losses;

// Half of the puts go at once, so that the slowest often meet the fastest.
Clock::duration delay_of(uint32_t rank, uint32_t peer, uint32_t number) {
  std::seed_seq sequence{seed.load(), rank, peer, number};
  std::minstd_rand random(sequence);
  const double share = std::max(0.0, std::uniform_real_distribution(-1.0, 1.0)(random));
  return duration_cast<Clock::duration>(std::chrono::duration<double>(share * longest_delay_s));
}

// ---- Puts

struct Header {
  Place target, signal;
  uint64_t bytes, addend;
};

struct Put {
  Header header;
  Place source;
  Clock::time_point due;
  enum State { kWaiting, kSending, kDone, kFailed };
  std::atomic<State> state = kWaiting;
};

// One communicator's connections.
struct Link {
  const int rank;
  // For each peer, oldest first. A put stays until NCCL has seen that it is done.
  std::vector<std::list<Put>> puts;
  std::vector<uint32_t> started;
  std::mutex lock;  // of those two, and of `is_closing`
  std::condition_variable changed;
  bool is_closing = false;

  Regions regions;
  std::vector<int> sockets;
  std::vector<std::thread> threads;
  std::atomic<bool> has_failed = false;

  const int64_t earlier_losses = losses;
  bool is_lost() const { return losses != earlier_losses; }
};

template <typename Call>
bool move_all(Call call, int socket, void* data, size_t bytes) {
  for (size_t at = 0; at < bytes;) {
    const ssize_t moved =
        TEMP_FAILURE_RETRY(call(socket, static_cast<char*>(data) + at, bytes - at, MSG_NOSIGNAL));
    if (moved <= 0) return false;
    at += moved;
  }
  return true;
}

// Calls `move(offset, buffer, bytes)` for each chunk of a put, until one fails.
template <typename Move>
bool for_each_chunk(size_t bytes, Move move) {
  const auto buffer = std::make_unique_for_overwrite<char[]>(std::min(bytes, kChunkBytes));
  for (size_t at = 0; at < bytes; at += kChunkBytes) {
    if (!move(at, buffer.get(), std::min(kChunkBytes, bytes - at))) return false;
  }
  return true;
}

// Null once the link closes or is lost.
Put* await_turn(Link& link, int peer) {
  std::unique_lock held(link.lock);
  while (!link.is_closing && !link.is_lost()) {
    Put *oldest = nullptr, *next = nullptr;
    for (Put& put : link.puts[peer]) {
      if (put.state != Put::kWaiting) continue;
      if (!oldest) oldest = &put;
      if (!next || put.due < next->due) next = &put;
    }
    if (!next) {
      link.changed.wait(held);
    } else if (Clock::now() < next->due) {
      link.changed.wait_until(held, next->due);
    } else {
      overtakes += next != oldest;
      next->state = Put::kSending;
      return next;
    }
  }
  return nullptr;
}

void send_puts(Link& link, int peer, int socket) {
  for (bool ok = true; Put* const put = await_turn(link, peer);) {
    const auto send_chunk = [&](size_t at, char* buffer, size_t bytes) {
      return link.regions.load(put->source + at, buffer, bytes) &&
             move_all(send, socket, buffer, bytes);
    };
    char answer;
    ok = ok && move_all(send, socket, &put->header, sizeof(Header)) &&
         for_each_chunk(put->header.bytes, send_chunk) && move_all(recv, socket, &answer, 1);
    if (link.is_lost()) return;
    if (!ok) link.has_failed = true;
    put->state = ok ? Put::kDone : Put::kFailed;
  }
}

void receive_puts(Link& link, int socket) {
  Header header;
  const auto receive_chunk = [&](size_t at, char* buffer, size_t bytes) {
    return move_all(recv, socket, buffer, bytes) && !link.is_lost() &&
           link.regions.store(header.target + at, buffer, bytes);
  };
  // The answer goes before the signal, since a rank that has seen its last signal may close.
  char answer = 0;
  while (move_all(recv, socket, &header, sizeof header) &&
         for_each_chunk(header.bytes, receive_chunk) && !link.is_lost() &&
         move_all(send, socket, &answer, 1) &&
         (!header.signal.region || link.regions.add_to(header.signal, header.addend))) {
  }
  if (link.is_lost()) return;
  // Fails the sender's put. Reading on lets one that is still writing come to that.
  shutdown(socket, SHUT_WR);
  for (char rest[4096]; move_all(recv, socket, rest, sizeof rest);) {
  }
}

Result put_and_signal(Link* link, int /*context*/, uint64_t from, uint64_t source, size_t bytes,
                      uint64_t to, uint64_t target, uint32_t peer, uint64_t at, uint64_t signals,
                      uint64_t value, uint32_t operation, bool /*is_strong*/, Put** put) {
  if (puts_started++ == lose_after_puts) ++losses;
  bytes_put += bytes;
  const Header header{{target, to}, {signals, at}, bytes, operation == kSignalAdds ? value : 1};
  const std::lock_guard held(link->lock);
  *put = &link->puts[peer].emplace_back();
  (*put)->header = header;
  (*put)->source = {source, from};
  (*put)->due = Clock::now() + delay_of(link->rank, peer, link->started[peer]++);
  link->changed.notify_all();
  return kOk;
}

Result put_alone(Link* link, int context, uint64_t from, uint64_t source, size_t bytes, uint64_t to,
                 uint64_t target, uint32_t peer, Put** put) {
  return put_and_signal(link, context, from, source, bytes, to, target, peer, 0, 0, 0, 0, 0, put);
}

// NCCL's proxy spins on this, so it takes no lock until the put is done.
Result poll_put(Link* link, Put* put, int* done) {
  const auto state = put->state.load();
  if ((*done = state == Put::kDone)) {
    const std::lock_guard held(link->lock);
    for (auto& puts : link->puts) puts.remove_if([&](const Put& each) { return &each == put; });
  }
  return state == Put::kFailed ? kPeerError : kOk;
}

// ---- Setting up

Result describe(int, Adapter* adapter) {
  *adapter = {.name = "loopback_rma",
              .memory_kinds = kHostMemory | kDeviceMemory,
              .megabits = 10'000,
              .most_links = 1024,
              .queue_factor = 1,
              .device_type = kProxyDevice,
              .members = 1,
              .most_send_bytes = 1 << 30,
              .most_collective_bytes = 1 << 30,
              .most_batched = 1,
              .rail = -1,
              .plane = -1};
  return kOk;
}

sockaddr_in loopback(uint16_t port) { return {AF_INET, port, {htonl(INADDR_LOOPBACK)}}; }

Result close_port(int* listener) {
  close(*listener);
  delete listener;
  return kOk;
}

// NCCL passes `port` to every rank.
Result open_port(void*, int, uint16_t* port, int** listener) {
  sockaddr_in address = loopback(0);
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (bind(fd, generic, length) || listen(fd, 128) || getsockname(fd, generic, &length)) {
    close(fd);
    return kSystemError;
  }
  *port = address.sin_port;
  *listener = new int(fd);
  return kOk;
}

// Puts that have not had their turn are dropped.
Result close_link(Link* link) {
  {
    const std::lock_guard held(link->lock);
    link->is_closing = true;
  }
  link->changed.notify_all();
  for (int fd : link->sockets) shutdown(fd, SHUT_RDWR);
  for (auto& thread : link->threads) thread.join();
  for (int fd : link->sockets) close(fd);
  delete link;
  return kOk;
}

int accept_within_a_minute(int listener) {
  pollfd waiting{listener, POLLIN};
  if (TEMP_FAILURE_RETRY(poll(&waiting, 1, 60'000)) != 1) return -1;
  return accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
}

Result open_link(void*, uint16_t** ports, int ranks, int rank, int* listener, Link** made) {
  Copier::of_current_gpu();  // Makes the context now, before any kernel waits for this link.
  auto* const link = new Link{rank};
  link->puts.resize(ranks);
  link->started.resize(ranks);
  // All the dialling comes first: the backlog holds a connection until it is accepted.
  for (int i = 0; i < 2 * ranks; ++i) {
    const bool dials = i < ranks;
    const sockaddr_in address = loopback(*ports[i % ranks]);
    const int on = 1, fd = dials ? socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)
                                 : accept_within_a_minute(*listener);
    link->sockets.push_back(fd);
    if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) ||
        (dials && connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address))) {
      close_link(link);
      return kSystemError;
    }
    link->threads.emplace_back([=] { dials ? send_puts(*link, i, fd) : receive_puts(*link, fd); });
  }
  *made = link;
  return kOk;
}

Result add_region(Link* link, char* base, size_t bytes, int kind, uint64_t, uint64_t* handle) {
  Copier* const copier = kind == kDeviceMemory ? Copier::of_current_gpu() : nullptr;
  if (kind == kDeviceMemory && !copier) return kCudaError;
  *handle = link->regions.add(base, bytes, copier);
  return kOk;
}

char no_state;
Result start(void** instance, uint64_t, void*) { return *instance = &no_state, kOk; }
Result count_adapters(int* count) { return *count = 1, kOk; }
Result open_queues(Link* link, void*, Link** queues) { return *queues = link, kOk; }
Result drop_region(Link* link, uint64_t handle) { return link->regions.drop(handle), kOk; }
Result report_error(Link* link, bool* failed) { return *failed = link->has_failed, kOk; }
Result nothing(void*) { return kOk; }
Result refuse() { return kUnsupported; }

}  // namespace

// Version 14 of the RMA plugin ABI: a name and twenty functions, of which only the order matters.
struct Table {
  const char* name = "loopback_rma";
  decltype(&::start) start = ::start;
  decltype(&::count_adapters) count_adapters = ::count_adapters;
  decltype(&::describe) describe = ::describe;
  decltype(&::open_port) open_port = ::open_port;
  decltype(&::open_link) open_link = ::open_link;
  decltype(&::open_queues) open_queues = ::open_queues;
  decltype(&::add_region) add_region = ::add_region;
  decltype(&refuse) add_dma_buf = refuse;
  decltype(&::drop_region) drop_region = ::drop_region;
  decltype(&nothing) close_queues = nothing;
  decltype(&::close_link) close_link = ::close_link;
  decltype(&::close_port) close_port = ::close_port;
  decltype(&::put_alone) put_alone = ::put_alone;
  decltype(&::put_and_signal) put_and_signal = ::put_and_signal;
  decltype(&refuse) get = refuse;
  decltype(&refuse) flush_gets = refuse;
  decltype(&::poll_put) poll_put = ::poll_put;
  decltype(&nothing) progress = nothing;
  decltype(&::report_error) report_error = ::report_error;
  decltype(&nothing) finish = nothing;
};
static_assert(sizeof(Table) == 21 * sizeof(void*));

extern "C" {

Table ncclRmaPlugin_v14;

void test_gin_reorder(uint32_t new_seed, double new_longest_delay_s) {
  seed = new_seed;
  longest_delay_s = new_longest_delay_s;
}
void test_gin_lose_peers() { ++losses; }
int64_t test_gin_bytes_put() { return bytes_put; }
int64_t test_gin_overtakes() { return overtakes; }

}  // extern "C"
