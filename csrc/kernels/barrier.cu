#include "device/ptx.cuh"
#include "device/warp.cuh"
#include "kernels/barrier.h"

namespace hybrid_ep {
namespace {

// The host's `abandon` word is across PCIe, so only a wait longer than this looks at it.
constexpr int64_t kPatienceNs = 1000000;
// Ctrl-C ends only a wait longer than this, so a healthy job can catch it and go on. Mirrored in
// hybrid_ep/_network/watchdog.py.
constexpr int64_t kInterruptibleNs = 1000000000;

__device__ Control& control_of(const BarrierParams& p, int rank) {
  return *reinterpret_cast<Control*>(p.windows + rank * kWindowStride);
}

__device__ bool is_peer(const BarrierParams& p, int rank) {
  return rank < p.ranks && rank != p.rank;
}

// Calls `write` on this rank's mailbox in every peer's window.
template <typename Write>
__device__ void tell_peers(const BarrierParams& p, Write write) {
  for (int peer = lane_id(); peer < p.ranks; peer += 32) {
    if (peer != p.rank) write(control_of(p, peer).from[p.rank]);
  }
}

// The lowest peer whose mailbox passes `test`, or -1.
template <typename Test>
__device__ int find_peer(const BarrierParams& p, Test test) {
  for (int first = 0; first < p.ranks; first += 32) {
    const int peer = first + lane_id();
    const bool hit = is_peer(p, peer) && test(control_of(p, p.rank).from[peer]);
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
  control_of(p, p.rank).failed = 1;
  p.failure->peer = peer;
  p.failure->signature = p.signature;
  // Orders the rest of the record, which this lane wrote, before the word that the host polls.
  store_release(reinterpret_cast<uint64_t*>(&p.failure->kind), kind);
}

// Or each would sit out a timeout of its own.
__device__ void tell_giving_up(const BarrierParams& p, GaveUp why,
                               const uint32_t (&missing)[kRankWords]) {
  tell_peers(p, [&](Mailbox& box) {
    for (int word = 0; word < kRankWords; ++word) box.missing[word] = missing[word];
    // Orders the names before the flag.
    store_release(&box.gave_up, why);
  });
  if (lane_id() == 0) {
    for (int word = 0; word < kRankWords; ++word) p.failure->missing[word] = missing[word];
  }
}

__device__ void tell_leaving(const BarrierParams& p) {
  uint32_t self[kRankWords];
#pragma unroll
  for (int word = 0; word < kRankWords; ++word)
    self[word] = uint32_t{word == p.rank / 32} << p.rank % 32;
  tell_giving_up(p, kLeft, self);
}

__device__ void leave_group(const BarrierParams& p) {
  tell_leaving(p);
  fail(p, kAbandoned, p.rank);
}

__device__ uint64_t plan_of(const BarrierParams& p) { return p.plan ? *p.plan : 0; }

// `theirs` is a mailbox or a note.
template <typename Theirs>
__device__ void differ(const BarrierParams& p, FailureKind kind, int peer, const Theirs& theirs) {
  if (lane_id() == 0) {
    p.failure->plan = plan_of(p);
    p.failure->peer_signature = theirs.signature;
    p.failure->peer_plan = theirs.plan;
  }
  fail(p, kind, peer);
}

// In lane 0. The host sets this before it aborts a transfer, which then looks finished.
__device__ bool is_abandoned(const BarrierParams& p) {
  return lane_id() == 0 && load_acquire(&p.failure->abandon);
}

// Tells the watchdog that the operation has got this far.
__device__ void beat(const BarrierParams& p) {
  if (p.nodes > 1 && lane_id() == 0) p.failure->pulse = now_ns();
}

__device__ void give_up_with(const BarrierParams& p, int quitter) {
  const Mailbox& theirs = control_of(p, p.rank).from[quitter];
  for (int word = 0; word < kRankWords && lane_id() == 0; ++word) {
    p.failure->missing[word] = theirs.missing[word];
  }
  fail(p, kTimeout, quitter);
}

// In lane 0: whether Ctrl-C has come since the host's last call, or since `before` was first set.
__device__ bool is_interrupted(const BarrierParams& p, uint64_t& before) {
  if (lane_id() != 0 || !p.failure->interrupts) return false;
  const uint64_t count = load_acquire(p.failure->interrupts);
  before = min(before, count);
  return count > min(before, load_acquire(&p.failure->interrupts_seen));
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
  Mailbox* const from = control_of(p, p.rank).from;
  const int64_t start = now_ns();
  Waiting waiting{*p.counters};
  uint32_t missing[kRankWords] = {};
  uint64_t interrupts = UINT64_MAX;
  for (;;) {
    // Read before the flags: being preempted between the two must not look like a timeout.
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
    const int quitter = find_peer(p, [&](Mailbox& box) {
      const uint64_t why = load_acquire(&box.gave_up);
      return why == kTimedOut || (why == kLeft && load_acquire(&(box.*flag)) < epoch);
    });
    if (quitter >= 0) {
      give_up_with(p, quitter);
      return false;
    }
    if (!any_missing) return true;
    if (waited > p.timeout_ns) {
      tell_giving_up(p, kTimedOut, missing);
      fail(p, kTimeout, p.rank);
      return false;
    }
    if (waited > kPatienceNs) {
      // A host that is waiting for the device cannot act on Ctrl-C until this wait has ended.
      const bool interrupted = is_interrupted(p, interrupts) && waited > kInterruptibleNs;
      if (__any_sync(kAllLanes, interrupted || is_abandoned(p))) {
        leave_group(p);
        return false;
      }
      __nanosleep(2000);
    }
  }
}

__global__ void wait_done_kernel(const BarrierParams p) {
  const Control& mine = control_of(p, p.rank);
  if (!mine.failed) await(p, &Mailbox::done, mine.epoch);
}

__global__ void ready_kernel(const BarrierParams p) {
  Control& mine = control_of(p, p.rank);
  if (mine.failed) return;
  const uint64_t epoch = mine.epoch + 1;
  const uint64_t plan = plan_of(p);
  beat(p);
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
  // No need to tell anyone: if two ranks differ, every rank differs from one of them.
  if (other >= 0) differ(p, kMismatch, other, mine.from[other]);
}

__global__ void lend_kernel(const BarrierParams p) {
  const Control& mine = control_of(p, p.rank);
  if (!mine.failed && await(p, &Mailbox::done, mine.epoch)) return;
  // Passes on what lane 0 has written of the failure.
  __syncwarp();
  tell_peers(p, [&](Mailbox& box) {
    for (int word = 0; word < kRankWords; ++word) box.missing[word] = p.failure->missing[word];
    // Orders the names before the flag.
    store_release(&box.spoiled, 1);
  });
  // Orders the flags before the fill: whoever reads any of that will find its flag set.
  __threadfence_system();
}

__global__ void done_kernel(const DoneParams params) {
  const BarrierParams& p = params.barrier;
  const Control& mine = control_of(p, p.rank);
  if (mine.failed) return;
  const auto has_spoiled = [](Mailbox& box) { return load_acquire(&box.spoiled) != 0; };
  const int lender = params.rows.data ? find_peer(p, has_spoiled) : -1;
  // Orders the reads of earlier kernels before the flag that lets peers overwrite their data.
  // Also when spoiled, or a third rank would wait for this one and blame it.
  tell_peers(p, [&](Mailbox& box) { store_release(&box.done, mine.epoch); });
  if (lender < 0) return;
  poison(params.rows);
  poison(params.scalars);
  give_up_with(p, lender);
}

__global__ void leave_kernel(const BarrierParams p) {
  if (!control_of(p, p.rank).failed) leave_group(p);
}

__global__ void write_notes_kernel(const NoteParams params) {
  const BarrierParams& p = params.barrier;
  Control& mine = control_of(p, p.rank);
  const uint64_t number = mine.notes + 1;
  const bool failed = __any_sync(kAllLanes, mine.failed || is_abandoned(p));
  for (int node = lane_id(); node < p.nodes; node += 32) {
    params.notes[node] = {p.signature, plan_of(p), failed ? 0 : number};
  }
  // Every lane has read the count by now.
  __syncwarp();
  if (lane_id() == 0) mine.notes = number, p.failure->operations = (number + 1) / 2;
  if (lane_id() == 0 && number % 2) p.counters->began = p.counters->stepped = now_ns();
  beat(p);
}

__global__ void compare_notes_kernel(const NoteParams params) {
  const BarrierParams& p = params.barrier;
  const Control& mine = control_of(p, p.rank);
  if (mine.failed) return;
  if (lane_id() == 0 && mine.notes % 2) {
    // The first notes come when the whole rail has arrived, and since its last step the stream has
    // had nothing else to wait for.
    const Counter waited = now_ns() - p.counters->stepped;
    atomicAdd(&p.counters->wait_ns, waited);
    atomicAdd(&p.counters->rail_wait_ns, waited);
  }
  bool broken = is_abandoned(p);
  int other = INT_MAX;
  for (int node = lane_id(); node < p.nodes; node += 32) {
    const RailNote note = params.notes[node];
    broken |= note.number != mine.notes;
    if (note.signature != p.signature || note.plan != plan_of(p)) other = min(other, node);
  }
  if (__any_sync(kAllLanes, broken)) return leave_group(p);
  other = __reduce_min_sync(kAllLanes, other);
  if (other == INT_MAX) return;
  // The other rails may all agree.
  tell_leaving(p);
  differ(p, kRailMismatch, other, params.notes[other]);
}

__global__ void rest_kernel(const RestParams params) {
  if (lane_id() != 0) return;
  Counters& counters = *params.barrier.counters;
  params.barrier.failure->pulse = 0;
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

void lend(const BarrierParams& params, const Launcher& launcher) {
  launcher.launch(lend_kernel, params, 1, 32);
}

void done(const DoneParams& params, const Launcher& launcher) {
  launcher.launch(done_kernel, params, 1, 32);
}

void leave(const BarrierParams& params, const Launcher& launcher) {
  launcher.launch(leave_kernel, params, 1, 32);
}

void write_notes(const NoteParams& params, const Launcher& launcher) {
  launcher.launch(write_notes_kernel, params, 1, 32);
}

void compare_notes(const NoteParams& params, const Launcher& launcher) {
  launcher.launch(compare_notes_kernel, params, 1, 32);
}

void rest(const RestParams& params, const Launcher& launcher) {
  launcher.launch(rest_kernel, params, 1, 32);
}

void load_barrier(const Launcher& launcher) {
  for (auto kernel : {wait_done_kernel, ready_kernel, lend_kernel, leave_kernel}) {
    launcher.load(kernel);
  }
  for (auto kernel : {write_notes_kernel, compare_notes_kernel}) launcher.load(kernel);
  launcher.load(done_kernel);
  launcher.load(rest_kernel);
}

}  // namespace hybrid_ep
