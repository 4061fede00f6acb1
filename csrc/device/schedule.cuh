// The order of a mover's jobs, and how its warps take them. Every kind of mover shares this.
//
// The ranks cut an operation into the same number of chunks. Phase p has the writes of chunk p,
// woven evenly among the reads of chunk p - lag, so the link works while the SMs stage or sum. A
// read waits until every peer has signalled its chunk, and no write comes after a read that needs
// it. Warps draw jobs by ticket, in this order, so any one block can do all the work: SMs that
// another kernel holds cannot deadlock us.
//
// tests/nodes/model/mover.pml has these steps, and spin checks them. Change the two together.
#pragma once

#include "device/barrier.cuh"
#include "kernels/movers.h"

namespace hybrid_ep {

constexpr int kMaxLag = 8;
constexpr int kEndPhase = kMaxChunks + kMaxLag;

// A warp's next piece of work. A unit is one piece of one item, and a job a batch of units.
struct Job {
  uint32_t unit;  // the first
  int16_t phase;
  int16_t side;

  __device__ bool is_end() const { return phase == kEndPhase; }
};

// How a kernel divides its work and its warps. Its last warp is the herald; the others work.
struct Division {
  int pieces;  // of one item
  int batch;   // units in one job: a power of two
  int queues;  // warps of one block that draw jobs
};

// A block's copy of the order, in shared memory, and what its warps tell each other.
struct Schedule {
  struct Phase {
    uint32_t first_job;
    uint32_t first_write;
    uint64_t write_share;  // of its jobs, times 2^32
  };

  uint64_t passed[kMaxChunks];    // mbarriers: every worker has made its writes of the chunk
  uint64_t released[kMaxChunks];  // every peer has signalled the chunk
  uint64_t finished;              // every worker has finished
  uint32_t written[kMaxChunks];   // this block's jobs
  Phase phases[kEndPhase + 1];
  Range tables[2];  // the items of each
  int chunks;       // that are signalled: 0 if the mover does not signal
  int lag;
  bool failed;  // before this block began; then it has no jobs

  // The workers do this, and the herald `build`s, before a __syncthreads(). A warp sets up one
  // mbarrier at a time, so one warp would take microseconds over them all.
  __device__ void set_up_barriers(const Mover& m) {
    const int workers = blockDim.x / 32 - 1;
    if (lane_id() != 0) return;
    if (warp_id() == workers - 1) SharedBarrier::at(finished).init(workers);
#pragma unroll 1
    for (int chunk = warp_id(); m.signals && chunk < kMaxChunks; chunk += workers) {
      SharedBarrier::at(passed[chunk]).init(workers);
      SharedBarrier::at(released[chunk]).init(1);
    }
  }

  __device__ void build(const Mover& m, const Division& division) {
    const int lane = lane_id();
    static_assert(kSlices == 32 && kMaxChunks == 32);
    // All of these loads are in flight together.
    const int starts[] = {slice_start(m.tables[0], 0), slice_start(m.tables[1], 0)};
    const int ends[] = {slice_start(m.tables[0], lane + 1), slice_start(m.tables[1], lane + 1)};
    const int most_tokens = m.most_tokens ? *m.most_tokens : m.known_tokens;
    const bool is_failed = __any_sync(kAllLanes, has_failed(m.barrier));
    written[lane] = 0;
    Range items[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      items[side] = {starts[side], is_failed ? starts[side] : ends[side]};
      if (lane == 31) tables[side] = items[side];
    }
    const bool is_one_chunk = most_tokens / 2 < m.chunk_tokens;
    const int cuts = is_one_chunk ? 1 : min(most_tokens / m.chunk_tokens, kMaxChunks);
    is_one_chunk ? order_one_chunk(items, division) : weave(items, division, cuts);
    if (lane != 0) return;
    chunks = m.signals && !is_failed ? cuts : 0, failed = is_failed;
  }

  // A worker then has no more than a few jobs.
  __device__ bool is_short(const Division& division) const {
    return phases[kEndPhase].first_job <= 2 * gridDim.x * division.queues;
  }

  __device__ uint32_t writes_in(int chunk) const {
    return phases[chunk + 1].first_write - phases[chunk].first_write;
  }

  // A whole warp finds the phase that a job is in.
  __device__ int phase_of(uint32_t job) const {
    const int lane = lane_id();
    const bool has_begun[] = {
        job >= phases[1 + lane].first_job,
        lane + 33 <= kEndPhase && job >= phases[min(33 + lane, kEndPhase)].first_job};
    return __popc(__ballot_sync(kAllLanes, has_begun[0])) +
           __popc(__ballot_sync(kAllLanes, has_begun[1]));
  }

  // Past the end of the table, an item with no entries and a negative index.
  __device__ Item item(const Mover& m, int side, uint32_t index) const {
    const Table& table = m.tables[side];
    const auto [first, end] = tables[side];
    if (index >= static_cast<uint32_t>(end - first)) return {0, 0, kLocal, -1};
    if (table.items) return table.items[first + index];
    const int token = index;
    return {token * table.top_k, table.top_k, kLocal, token};
  }

  // A worker says that it has made all its writes of the phases from `first` up to `end`.
  __device__ void pass(int first, int end) {
    __syncwarp();
    if (lane_id() != 0) return;
#pragma unroll 1
    for (int chunk = first; chunk < min(end, chunks); ++chunk) {
      SharedBarrier::at(passed[chunk]).arrive();
    }
  }

  // A worker says that it has made all its stores.
  __device__ void finish() {
    __syncwarp();
    if (lane_id() == 0) SharedBarrier::at(finished).arrive();
  }

 private:
  // Of the items up to the end of so many slices. Lane s has those up to the end of slice s.
  __device__ static uint32_t count_jobs(Range items, int slices, const Division& division,
                                        bool rounds_up) {
    const uint32_t count = __shfl_sync(kAllLanes, items.end - items.begin, slices - 1);
    return (count * division.pieces + rounds_up * (division.batch - 1)) >>
           (__ffs(division.batch) - 1);
  }

  // All the writes, then all the reads. It divides nothing: a small batch's time is all latency.
  __device__ void order_one_chunk(const Range (&items)[2], const Division& division) {
    const uint32_t writes = count_jobs(items[kWrites], kSlices, division, true);
    const uint32_t reads = count_jobs(items[kReads], kSlices, division, true);
    const int lane = lane_id();
    phases[lane] =
        lane == 0 ? Phase{0, 0, 1ull << 32} : Phase{writes + (lane > 1) * reads, writes, 0};
    if (32 + lane <= kEndPhase) phases[32 + lane] = {writes + reads, writes, 0};
    if (lane == 0) lag = 1;
  }

  __device__ void weave(const Range (&items)[2], const Division& division, int cuts) {
    const int lane = lane_id(), slices = min(lane + 1, cuts) * kSlices / cuts;
    // Up to the end of this lane's chunk. A job that spans two chunks is written with the first,
    // and read with the second.
    const uint32_t jobs[] = {count_jobs(items[kReads], slices, division, slices == kSlices),
                             count_jobs(items[kWrites], slices, division, true)};
    const auto jobs_before = [&](Side side, int chunk) {
      const uint32_t count = __shfl_sync(kAllLanes, jobs[side], min(chunk, kMaxChunks) - 1);
      return chunk > 0 ? count : 0;
    };
    // Two phases hide a signal's way, unless the grid has about a phase's jobs in hand at once.
    const uint32_t all = jobs_before(kWrites, cuts) + jobs_before(kReads, cuts);
    const int behind = min(2 + 2 * gridDim.x * division.queues * cuts / (all + 1), kMaxLag);
    if (lane == 0) lag = behind;
#pragma unroll 1
    for (int first = 0; first <= kEndPhase; first += 32) {
      const int phase = first + lane;
      const uint32_t first_write = jobs_before(kWrites, phase);
      const uint32_t first_read = jobs_before(kReads, phase - behind);
      const uint64_t writes = jobs_before(kWrites, phase + 1) - first_write;
      const uint32_t reads = jobs_before(kReads, phase - behind + 1) - first_read;
      if (phase > kEndPhase) break;
      phases[phase] = {first_write + first_read, first_write,
                       !reads    ? 1ull << 32
                       : !writes ? 0
                                 : (writes << 32) / (writes + reads)};
    }
  }

  __device__ static int slice_start(const Table& table, int slice) {
    if (table.items) return table.bounds[min(slice, table.slices)];
    return min(table.count, slice * ceil_div(table.count, kSlices));
  }
};

__device__ inline void pause(int64_t ns) {
  const int64_t end = now_ns() + ns;
  while (now_ns() < end) __nanosleep(100);
  __syncwarp();
}

// In the self-test, one call in sixteen takes a random time.
__device__ inline void dawdle(const Mover& m) {
  if (!m.delays.jitter_ns) return;
  const uint32_t hash = __shfl_sync(kAllLanes, static_cast<uint32_t>(clock()), 0) * 0x9E3779B1u;
  if (hash >> 28 == 0) pause(m.delays.jitter_ns >> (hash >> 25));
}

// In lane 0, the next ticket of one of the grid's queues.
__device__ inline uint32_t draw_ticket(const Mover& m, int queue) {
  return lane_id() == 0 ? atomicAdd(&own_control(m.barrier).tally.tickets[queue], 1) : 0;
}

// A warp that draws jobs. They are dealt to one queue for each such warp of a block, and warp w of
// every block draws from queue w. So a short list still spreads over the SMs.
class Worker {
 public:
  // Before the schedule is built, so that the first ticket is on its way meanwhile. A warp whose
  // `queue` is out of range draws nothing.
  __device__ Worker(const Mover& m, Schedule& schedule, const Division& division, int queue)
      : m_(m),
        schedule_(schedule),
        division_(division),
        queue_(queue),
        ticket_(m.signals && 0 <= queue && queue < division.queues ? draw_ticket(m, queue)
                                                                   : blockIdx.x) {}

  // Jobs may be drawn ahead of their turn, but must all be begun, in order.
  __device__ Job draw() {
    const uint32_t ticket = __shfl_sync(kAllLanes, ticket_, 0), blocks = gridDim.x;
    // A mover that nobody waits for needs no tickets.
    ticket_ = m_.signals ? draw_ticket(m_, queue_) : ticket + blocks;
    const uint32_t job = (ticket / blocks * division_.queues + queue_) * blocks + ticket % blocks;
    const int number = schedule_.phase_of(job);
    const Schedule::Phase phase = schedule_.phases[number];
    const uint32_t place = number < kEndPhase ? job - phase.first_job : 0;
    const uint64_t share = place * phase.write_share + UINT32_MAX;
    const uint32_t writes = share >> 32;
    const bool is_write = number < kEndPhase && (share + phase.write_share) >> 32 > writes;
    const uint32_t index = is_write ? phase.first_write + writes
                                    : phase.first_job - phase.first_write + place - writes;
    return {index * division_.batch, static_cast<int16_t>(number),
            static_cast<int16_t>(is_write ? kWrites : kReads)};
  }

  // Before a job's loads; false if it is the end. If the job is of a later phase, this first calls
  // `flush(has_written)`, after which the warp's stores must be ordered before what it does next.
  template <bool kUsesTma = true, typename Flush>
  __device__ bool begin(const Job& job, Flush flush) {
    if (job.phase > phase_) {
      flush(written_ > 0);
      if (written_ && lane_id() == 0) atomicAdd(&schedule_.written[phase_], written_);
      schedule_.pass(phase_, job.phase);
      phase_ = job.phase, written_ = 0, may_read_ = !m_.signals;
    }
    if (job.is_end()) return false;
    if (job.side == kWrites) {
      ++written_;
    } else if (!may_read_) {
      SharedBarrier::at(schedule_.released[phase_ - schedule_.lag]).wait(0);
#if HYBRID_EP_HAS_TMA
      // Orders the peers' writes, which the herald has acquired, before TMA's loads.
      if (kUsesTma) fence_global_proxy();
#endif
      may_read_ = true;
    }
    dawdle(m_);
    return true;
  }

  __device__ bool begin(const Job& job) {
    return begin</*kUsesTma=*/false>(job, [](bool) {});
  }

 private:
  const Mover& m_;
  Schedule& schedule_;
  const Division& division_;
  const uint32_t queue_;
  uint32_t ticket_;
  int phase_ = 0;
  uint32_t written_ = 0;  // jobs of this phase
  bool may_read_ = false;
};

#if HYBRID_EP_HAS_TMA

// The `flush` of a warp that writes with TMA.
__device__ inline void flush_tma_stores(bool has_written = true) {
  if (!has_written) return;
  wait_tma_stores_written();
  fence_global_proxy();
}

#endif

}  // namespace hybrid_ep
