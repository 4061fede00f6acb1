// The herald is the last warp of a mover's block. It does all that is not moving rows: it signals
// chunks and waits for the peers', moves the probs, keeps the statistics, and marks a failure. So
// no worker ever fences at the system's scope, or reads a clock.
#pragma once

#include "device/history.cuh"
#include "device/probs.cuh"
#include "device/schedule.cuh"

namespace hybrid_ep {

constexpr int kProbsQueue = 31;

// Adds to a count. True if that completes it: then the warp has acquired the other blocks' work.
__device__ inline bool completes(uint32_t& count, uint32_t amount, uint32_t total) {
  const bool is_last = lane_id() == 0 && amount && add_acq_rel(&count, amount) + amount == total;
  __syncwarp();
  return __any_sync(kAllLanes, is_last);
}

// The probs that peers read go out with the middle chunk, a few batches with each chunk until then.
// The heralds draw those batches by ticket. Each reads its own share, after that chunk.
//
// A herald reports each chunk that its workers have passed, and releases each that the peers have
// signalled. Reports come first, so that several signals can be on their way at once.
__device__ inline void herald_chunks(const Mover& m, Schedule& schedule) {
  const BarrierParams& p = m.barrier;
  const int chunks = schedule.chunks, middle = (chunks + 1) / 2 - 1;
  uint32_t ticket = chunks ? draw_ticket(m, kProbsQueue) : 0;
  const uint64_t epoch = chunks ? own_control(p).epoch : 0;
  const Range to_write = all_probs(m.probs[kWrites]);
  Range to_read = block_probs(m.probs[kReads]);
  const uint32_t batches = ceil_div(to_write.end - to_write.begin, kProbsBatch);
  const int most_probs =
      max((to_write.end - to_write.begin) / int(gridDim.x), to_read.end - to_read.begin);
  const int each_step = most_probs / (kProbsBatch * max(1, chunks / 2)) + 1;
  // One herald adds one to every count, so that a chunk with no writes is signalled too.
  const bool is_first = __shfl_sync(kAllLanes, ticket, 0) == 0;
  uint32_t batches_written = 0;
  bool is_healthy = true;

#pragma unroll 1
  for (int reported = 0, released = 0;;) {
    const SharedBarrier passed = SharedBarrier::at(schedule.passed[reported % kMaxChunks]);
    const bool reports =
        reported < chunks && (reported == released || __all_sync(kAllLanes, passed.is_complete(0)));
    const bool moves_all = reports ? reported == middle : released == chunks;
    const bool moves_probs = reports ? reported <= middle : released > middle;
#pragma unroll 1
    for (int moved = 0; moves_probs && (moves_all || moved < each_step); ++moved) {
      Range batch = to_read;
      if (reports) {
        const uint32_t drawn = __shfl_sync(kAllLanes, ticket, 0);
        if (drawn >= batches) break;
        batch = {to_write.begin + static_cast<int>(drawn) * kProbsBatch, to_write.end};
        ticket = draw_ticket(m, kProbsQueue), ++batches_written;
      } else {
        if (batch.begin >= batch.end) break;
        to_read.begin += kProbsBatch;
      }
      dawdle(m);
      move_probs(m.probs[reports ? kWrites : kReads], batch);
    }
    if (released == chunks) return;

    if (reports) {
      const int chunk = reported++;
      passed.wait(0);
      __syncwarp();
      const uint32_t written = lane_id() == 0 ? atomicExch(&schedule.written[chunk], 0) : 0;
      const uint32_t own = written + is_first + (chunk == middle ? batches_written : 0);
      const uint32_t all = schedule.writes_in(chunk) + 1 + (chunk == middle ? batches : 0);
      if (completes(own_control(p).tally.written[chunk], own, all)) {
        signal_chunks(p, epoch, chunk, chunk);
      }
      if (m.delays.stall_ns && chunk == middle) pause(m.delays.stall_ns);
    } else {
      // After a failure the workers run on, through data that means nothing, to a poisoned result.
      is_healthy = is_healthy && await_chunk(p, epoch, released);
      if (lane_id() == 0) SharedBarrier::at(schedule.released[released]).arrive();
      ++released;
    }
  }
}

// Tells the peers that their zero-copy inputs are free, and fails if one has changed too soon.
// Returns whether this rank has failed, now or before.
__device__ inline bool end_pulling(const BarrierParams& p) {
  Control& mine = own_control(p);
  const uint64_t epoch = mine.epoch;
  if (__any_sync(kAllLanes, has_failed(p))) return true;
  // Orders the grid's reads before those of the flags, and before the news that they are over.
  fence_system();
  const bool is_invalid = refuse_invalidated(p);
  if (p.nodes == 1) {
    // Even after an invalid input, or a third rank would wait for this one and blame it.
    tell_peers(p, [&](Mailbox& box) { store_relaxed(&box.pulled, epoch); });
    if (lane_id() == 0) mine.pulled = epoch;
  }
  return is_invalid;
}

// The last block to finish does this, so that no row is written after the poison.
__device__ inline void end_mover(const Mover& m) {
  const BarrierParams& p = m.barrier;
  Tally& tally = own_control(p).tally;
  if (!completes(tally.finished, 1, gridDim.x)) return;
  tally.tickets[lane_id()] = tally.written[lane_id()] = 0;
  if (lane_id() == 0) tally.finished = 0;
  const bool failed = m.pulls_inputs ? end_pulling(p) : __any_sync(kAllLanes, has_failed(p));
#pragma unroll 1
  for (int i = 0; failed && i < 3; ++i) poison(m.results[i]);
}

__device__ inline void count_call(const CounterUpdate& update) {
  atomicAdd(&update.counters->calls, Counter{1});
  if (update.is_forward)
    atomicAdd(&update.counters->rows_received, static_cast<Counter>(*update.rows));
  if (update.history)
    record_call(*update.history, *update.counters, update.rows, update.routed_rows,
                update.is_forward);
}

// Every thread of a mover calls this first, after it has waited for the previous kernel. It returns
// false in the herald, whose work is then done. Every other warp must end with `schedule.finish()`.
__device__ inline bool begin_mover(const Mover& m, Schedule& schedule, const Division& division) {
  // The first block's time stands for all, since the work is spread evenly.
  Counters* const counters = blockIdx.x == 0 ? m.update.counters : nullptr;
  if (is_last_warp()) {
    if (counters && lane_id() == 0) atomicAdd(&counters->mover_ns, -static_cast<Counter>(now_ns()));
    schedule.build(m, division);
  } else {
    schedule.set_up_barriers(m);
  }
  clear_probs(m.probs[kReads]);
  __syncthreads();
  if (!is_last_warp()) return true;

  // In the last block, which a short list gives the least to do.
  if (m.update.counters && m.update.calls && blockIdx.x == gridDim.x - 1 && lane_id() == 0) {
    count_call(m.update);
  }
  __syncwarp();
  if (!schedule.failed) herald_chunks(m, schedule);
  SharedBarrier::at(schedule.finished).wait(0);
  __syncwarp();
  let_next_kernel_start();
  if (counters && lane_id() == 0) {
    const Counter now = now_ns();
    atomicAdd(&counters->mover_ns, now);
    counters->stepped = now;
  }
  // Only such a mover can fail on its way, so the blocks of any other agree on `failed`.
  if (m.signals || m.pulls_inputs || schedule.failed) end_mover(m);
  return false;
}

}  // namespace hybrid_ep
