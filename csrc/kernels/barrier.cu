#include "device/ptx.cuh"
#include "device/warp.cuh"
#include "kernels/barrier.h"

namespace hybrid_ep {
namespace {

// Reading the host's abort flag crosses PCIe, so only a wait longer than this reads it.
constexpr int64_t kPatienceNs = 1000000;
// Ctrl-C ends only a wait longer than this, so a healthy job can catch it and go on. Mirrored in
// hybrid_ep/_transport/watchdog.py.
constexpr int64_t kInterruptibleNs = 1000000000;

__device__ Control& control_of(const BarrierParams& p, int local_rank) {
  return *reinterpret_cast<Control*>(p.windows + local_rank * kWindowStride);
}

__device__ bool is_peer(const BarrierParams& p, int local_rank) {
  return local_rank < p.local_ranks && local_rank != p.local_rank;
}

// Calls `write` on this rank's mailbox in every peer's window.
template <typename Write>
__device__ void tell_peers(const BarrierParams& p, Write write) {
  for (int peer = lane_id(); peer < p.local_ranks; peer += 32) {
    if (peer != p.local_rank) write(control_of(p, peer).from[p.local_rank]);
  }
}

// The lowest peer whose mailbox passes `test`, or -1.
template <typename Test>
__device__ int find_peer(const BarrierParams& p, Test test) {
  for (int first = 0; first < p.local_ranks; first += 32) {
    const int peer = first + lane_id();
    const bool hit = is_peer(p, peer) && test(control_of(p, p.local_rank).from[peer]);
    // Passes what each lane has acquired on to the others.
    __syncwarp();
    if (const uint32_t hits = __ballot_sync(kAllLanes, hit)) return first + __ffs(hits) - 1;
  }
  return -1;
}

__device__ void fail(const BarrierParams& p, FailureKind kind, int peer) {
  // Every lane has read `failed` by now.
  __syncwarp();
  if (lane_id() != 0) return;
  control_of(p, p.local_rank).failed = 1;
  p.status->peer = peer;
  p.status->signature = p.signature;
  // Orders the rest of the record, which this lane wrote, before the word that the host polls.
  store_release(reinterpret_cast<uint64_t*>(&p.status->failure), kind);
}

// Tells the peers that this rank has given up, so that they need not each wait for a timeout.
__device__ void tell_giving_up(const BarrierParams& p, GaveUp why,
                               const uint32_t (&missing)[kRankWords]) {
  tell_peers(p, [&](Mailbox& box) {
    for (int word = 0; word < kRankWords; ++word) box.missing[word] = missing[word];
    // Orders the missing ranks before the flag.
    store_release(&box.gave_up, why);
  });
  if (lane_id() == 0) {
    for (int word = 0; word < kRankWords; ++word) p.status->missing[word] = missing[word];
  }
}

__device__ void tell_leaving(const BarrierParams& p) {
  uint32_t self[kRankWords];
#pragma unroll
  for (int word = 0; word < kRankWords; ++word)
    self[word] = uint32_t{word == p.local_rank / 32} << p.local_rank % 32;
  tell_giving_up(p, kLeft, self);
}

__device__ void leave_group(const BarrierParams& p) {
  tell_leaving(p);
  fail(p, kAborted, p.local_rank);
}

__device__ uint64_t plan_of(const BarrierParams& p) { return p.plan ? *p.plan : 0; }

// `theirs` is a Mailbox or a Handshake.
template <typename Theirs>
__device__ void fail_on_mismatch(const BarrierParams& p, FailureKind kind, int peer,
                                 const Theirs& theirs) {
  if (lane_id() == 0) {
    p.status->plan = plan_of(p);
    p.status->peer_signature = theirs.signature;
    p.status->peer_plan = theirs.plan;
  }
  fail(p, kind, peer);
}

// True only in lane 0. The host sets the flag before it aborts a transfer, which then looks done.
__device__ bool is_aborted(const BarrierParams& p) {
  return lane_id() == 0 && load_acquire(&p.status->abort);
}

// Tells the watchdog that the operation is making progress.
__device__ void update_heartbeat(const BarrierParams& p) {
  if (p.nodes > 1 && lane_id() == 0) p.status->heartbeat = now_ns();
}

__device__ void give_up_with(const BarrierParams& p, int failed_peer) {
  const Mailbox& theirs = control_of(p, p.local_rank).from[failed_peer];
  for (int word = 0; word < kRankWords && lane_id() == 0; ++word) {
    p.status->missing[word] = theirs.missing[word];
  }
  fail(p, kTimeout, failed_peer);
}

// Fails if a peer's host has aborted its buffer.
__device__ bool hears_of_abort(const BarrierParams& p) {
  Control& mine = control_of(p, p.local_rank);
  const int peer = find_peer(
      p, [&](Mailbox& box) { return load_acquire(&mine.aborted[&box - mine.from]) != 0; });
  if (peer < 0) return false;
  for (int word = 0; word < kRankWords && lane_id() == 0; ++word) {
    p.status->missing[word] = uint32_t{word == peer / 32} << peer % 32;
  }
  fail(p, kTimeout, peer);
  return true;
}

// In lane 0: whether Ctrl-C has come since the host's last call, or since `before` was first set.
__device__ bool is_interrupted(const BarrierParams& p, uint64_t& before) {
  if (lane_id() != 0 || !p.status->interrupts) return false;
  const uint64_t count = load_acquire(p.status->interrupts);
  before = min(before, count);
  return count > min(before, load_acquire(&p.status->interrupts_seen));
}

// A wait's times, which are added to the counters however it ends.
struct Waiting {
  Counters& counters;
  int64_t total = 0;
  int64_t each[kRankWords] = {};  // for this lane's peers

  __device__ ~Waiting() {
#pragma unroll
    for (int word = 0; word < kRankWords; ++word) {
      if (each[word])
        atomicAdd(&counters.waited_for_ns[word * 32 + lane_id()], static_cast<Counter>(each[word]));
    }
    if (lane_id() != 0) return;
    if (total) atomicAdd(&counters.wait_ns, static_cast<Counter>(total));
    counters.stepped = now_ns();
  }
};

// Waits until `flag` has reached `epoch` in every peer's mailbox. False on failure.
__device__ bool await(const BarrierParams& p, uint64_t Mailbox::* flag, uint64_t epoch) {
  Mailbox* const from = control_of(p, p.local_rank).from;
  const int64_t start = now_ns();
  Waiting waiting{*p.counters};
  uint32_t missing[kRankWords] = {};
  uint64_t interrupts = UINT64_MAX;
  for (;;) {
    // Reads the clock before the flags, so that preemption between the two is not a timeout.
    const int64_t waited = __shfl_sync(kAllLanes, now_ns() - start, 0);
    uint32_t any_missing = 0;
#pragma unroll
    for (int word = 0; word < kRankWords; ++word) {
      const int peer = word * 32 + lane_id();
      if (missing[word]) waiting.total = waited;
      if (missing[word] >> lane_id() & 1) waiting.each[word] = waited;
      // The acquire orders the peer's data before every kernel that follows this one.
      const bool late = is_peer(p, peer) && load_acquire(&(from[peer].*flag)) < epoch;
      any_missing |= missing[word] = __ballot_sync(kAllLanes, late);
    }
    const int failed_peer = find_peer(p, [&](Mailbox& box) {
      const uint64_t why = load_acquire(&box.gave_up);
      return why == kTimedOut || (why == kLeft && load_acquire(&(box.*flag)) < epoch);
    });
    if (failed_peer >= 0) {
      give_up_with(p, failed_peer);
      return false;
    }
    if (!any_missing) return true;
    if (waited > p.timeout_ns) {
      tell_giving_up(p, kTimedOut, missing);
      fail(p, kTimeout, p.local_rank);
      return false;
    }
    if (waited > kPatienceNs) {
      // A host that is waiting for the device cannot act on Ctrl-C until this wait has ended.
      const bool interrupted = is_interrupted(p, interrupts) && waited > kInterruptibleNs;
      if (__any_sync(kAllLanes, interrupted || is_aborted(p))) {
        leave_group(p);
        return false;
      }
      if (hears_of_abort(p)) return false;
      __nanosleep(2000);
    }
  }
}

__global__ void wait_done_kernel(const BarrierParams p) {
  const Control& mine = control_of(p, p.local_rank);
  if (!mine.failed) await(p, &Mailbox::done, mine.epoch);
}

__global__ void ready_kernel(const BarrierParams p) {
  Control& mine = control_of(p, p.local_rank);
  if (mine.failed) return;
  const uint64_t epoch = mine.epoch + 1;
  const uint64_t plan = plan_of(p);
  update_heartbeat(p);
  // One mailbox is enough: a peer has read the last signature before it says "done".
  tell_peers(p, [&](Mailbox& box) {
    box.signature = p.signature;
    box.plan = plan;
    // Orders the signature, and the data that earlier kernels wrote, before the flag.
    store_release(&box.ready, epoch);
  });
  if (!await(p, &Mailbox::ready, epoch)) return;
  const int other =
      find_peer(p, [&](Mailbox& box) { return box.signature != p.signature || box.plan != plan; });
  if (lane_id() == 0) mine.epoch = epoch;
  // The peers need no message: if two ranks differ, every rank differs from one of them.
  if (other >= 0) fail_on_mismatch(p, kMismatch, other, mine.from[other]);
}

__global__ void acquire_input_kernel(const BarrierParams p) {
  const Control& mine = control_of(p, p.local_rank);
  if (!mine.failed && await(p, &Mailbox::done, mine.epoch)) return;
  // Passes on what lane 0 has written of the failure.
  __syncwarp();
  tell_peers(p, [&](Mailbox& box) {
    for (int word = 0; word < kRankWords; ++word) box.missing[word] = p.status->missing[word];
    // Orders the missing ranks before the flag.
    store_release(&box.invalidated, 1);
  });
  // Orders the flags before the caller's fill, so a peer that reads new data finds its flag set.
  __threadfence_system();
}

__global__ void done_kernel(const DoneParams params) {
  const BarrierParams& p = params.barrier;
  const Control& mine = control_of(p, p.local_rank);
  if (mine.failed) return;
  const auto is_invalidated = [](Mailbox& box) { return load_acquire(&box.invalidated) != 0; };
  const int failed_owner = params.rows.data ? find_peer(p, is_invalidated) : -1;
  // Orders the reads of earlier kernels before the flag that lets peers overwrite their data. It is
  // sent even if an input was invalidated, or a third rank would wait for this one and blame it.
  tell_peers(p, [&](Mailbox& box) { store_release(&box.done, mine.epoch); });
  if (failed_owner < 0) return;
  poison(params.rows);
  poison(params.scalars);
  give_up_with(p, failed_owner);
}

__global__ void leave_kernel(const BarrierParams p) {
  if (!control_of(p, p.local_rank).failed) leave_group(p);
}

__global__ void write_handshake_kernel(const HandshakeParams params) {
  const BarrierParams& p = params.barrier;
  Control& mine = control_of(p, p.local_rank);
  const uint64_t number = mine.handshakes + 1;
  const bool failed = __any_sync(kAllLanes, mine.failed || is_aborted(p));
  for (int node = lane_id(); node < p.nodes; node += 32) {
    params.handshakes[node] = {p.signature, plan_of(p), failed ? 0 : number};
  }
  // Every lane has read the count by now.
  __syncwarp();
  if (lane_id() == 0) mine.handshakes = number, p.status->operations = (number + 1) / 2;
  if (lane_id() == 0 && number % 2) p.counters->began = p.counters->stepped = now_ns();
  update_heartbeat(p);
}

__global__ void check_handshake_kernel(const HandshakeParams params) {
  const BarrierParams& p = params.barrier;
  const Control& mine = control_of(p, p.local_rank);
  if (mine.failed) return;
  if (lane_id() == 0 && mine.handshakes % 2) {
    // The opening handshake arrives once the whole rail has begun the operation. The stream has had
    // nothing else to wait for since its last step, so all that time is a wait for the rail.
    const Counter waited = now_ns() - p.counters->stepped;
    atomicAdd(&p.counters->wait_ns, waited);
    atomicAdd(&p.counters->rail_wait_ns, waited);
  }
  bool broken = is_aborted(p);
  int other = INT_MAX;
  for (int node = lane_id(); node < p.nodes; node += 32) {
    const Handshake handshake = params.handshakes[node];
    broken |= handshake.number != mine.handshakes;
    if (handshake.signature != p.signature || handshake.plan != plan_of(p))
      other = min(other, node);
  }
  if (__any_sync(kAllLanes, broken)) return leave_group(p);
  other = __reduce_min_sync(kAllLanes, other);
  if (other == INT_MAX) return;
  // Tells this node's other ranks, since their own rails may all agree and notice nothing.
  tell_leaving(p);
  fail_on_mismatch(p, kRailMismatch, other, params.handshakes[other]);
}

__global__ void end_operation_kernel(const EndOperationParams params) {
  if (lane_id() != 0) return;
  Counters& counters = *params.barrier.counters;
  params.barrier.status->heartbeat = 0;
  counters.span_ns += now_ns() - counters.began;
  counters.network_bytes += params.network_bytes;
}

}  // namespace

void wait_done(const BarrierParams& params, const Launcher& launcher) {
  launcher.launch(wait_done_kernel, params, 1, 32);
}

void ready(const BarrierParams& params, const Launcher& launcher) {
  launcher.launch(ready_kernel, params, 1, 32);
}

void acquire_input(const BarrierParams& params, const Launcher& launcher) {
  launcher.launch(acquire_input_kernel, params, 1, 32);
}

void done(const DoneParams& params, const Launcher& launcher) {
  launcher.launch(done_kernel, params, 1, 32);
}

void leave(const BarrierParams& params, const Launcher& launcher) {
  launcher.launch(leave_kernel, params, 1, 32);
}

void write_handshake(const HandshakeParams& params, const Launcher& launcher) {
  launcher.launch(write_handshake_kernel, params, 1, 32);
}

void check_handshake(const HandshakeParams& params, const Launcher& launcher) {
  launcher.launch(check_handshake_kernel, params, 1, 32);
}

void end_operation(const EndOperationParams& params, const Launcher& launcher) {
  launcher.launch(end_operation_kernel, params, 1, 32);
}

void load_barrier(const Launcher& launcher) {
  for (auto kernel : {wait_done_kernel, ready_kernel, acquire_input_kernel, leave_kernel}) {
    launcher.load(kernel);
  }
  for (auto kernel : {write_handshake_kernel, check_handshake_kernel}) launcher.load(kernel);
  launcher.load(done_kernel);
  launcher.load(end_operation_kernel);
}

}  // namespace hybrid_ep
