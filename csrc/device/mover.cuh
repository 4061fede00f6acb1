// What all mover kernels share: reading the table, padding, and the failure check. Peers write to
// windows while a kernel runs, so no pointer here or in a mover is `__restrict__`: that would let
// the compiler use the non-coherent load path.
#pragma once

#include "device/history.cuh"
#include "device/probs.cuh"
#include "device/ptx.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "kernels/movers.h"

namespace hybrid_ep {

// Narrows a table to its range, which only the device knows.
__device__ inline Table resolve(Table table) {
  if (table.items) {
    const Range range = *table.range;
    table.items += range.begin;
    table.count = range.end - range.begin;
  }
  return table;
}

// Past the end of the table, returns an item with no entries.
__device__ inline Item load_item(const Table& table, uint32_t index) {
  if (index >= static_cast<uint32_t>(table.count)) return {0, 0, kLocal, 0};
  if (table.items) return table.items[index];
  const int token = index;
  return {token * table.top_k, table.top_k, kLocal, token};
}

// The item's i-th entry, or kNoSource past its last.
__device__ inline int load_entry(const Table& table, const Item& item, int i) {
  if (i >= item.count) return kNoSource;
  return table.entries ? table.entries[item.first + i] : item.first + i;
}

__device__ inline const char* source_address(const SumParams& p, int source) {
  return source >= 0 ? p.rows.row(source) : p.slots.row(~source);
}

// Times a mover by its first thread, which stands for all since the work is spread evenly. It holds
// no register meanwhile. A thread of another warp counts the call.
class Stopwatch {
 public:
  __device__ explicit Stopwatch(const CounterUpdate& update) : update_(update) {
    if (!update.counters || blockIdx.x != 0) return;
    if (threadIdx.x == 0) atomicAdd(&update.counters->mover_ns, -static_cast<Counter>(now_ns()));
    if (threadIdx.x != blockDim.x / 2 || !update.calls) return;
    atomicAdd(&update.counters->calls, Counter{1});
    if (update.is_forward)
      atomicAdd(&update.counters->rows_received, static_cast<Counter>(*update.rows));
    if (update.history)
      record_call(*update.history, *update.counters, update.rows, update.is_forward);
  }

  __device__ ~Stopwatch() {
    if (!update_.counters || blockIdx.x != 0 || threadIdx.x != 0) return;
    const Counter now = now_ns();
    atomicAdd(&update_.counters->mover_ns, now);
    update_.counters->stepped = now;
  }

 private:
  const CounterUpdate& update_;
};

// After a failure, poisons the results and returns true: the kernel must then return at once.
__device__ inline bool poison_if_failed(const FailureCheck& check) {
  if (!check.failed || !*check.failed) return false;
  poison(check.rows);
  poison(check.scalars);
  return true;
}

// Zeroes the padding, a warp for each row. Side jobs start from the last warp, because with a short
// table the first warps have the rows to move.
template <int kBytes>
__device__ void zero_rows(const Padding& padding, const Matrix& out, int row_bytes) {
  if (!padding.count) return;
  const int end = padding.bounds[padding.zero_unused ? 2 : 1];
  for (int i = padding.bounds[0] + grid_warps() - 1 - grid_warp_id(); i < end; i += grid_warps()) {
    auto* const row = reinterpret_cast<Word<kBytes>*>(out.row(padding.row_indices[i]));
    for (int word = lane_id(); word < row_bytes / kBytes; word += 32) row[word] = {};
  }
}

// `scalars` has an element for each row, or is null.
__device__ inline void zero_scalars(const Padding& padding, char* scalars, int bytes) {
  if (!padding.count || !scalars) return;
  // Skips the very last warps, which are busy moving the real probs.
  const int thread = (grid_threads() * 3 / 4 + grid_thread_id()) % grid_threads();
  const int end = padding.bounds[2];
  for (int i = padding.bounds[0] + thread; i < end; i += grid_threads()) {
    store_scalar(scalars, padding.row_indices[i], bytes, 0);
  }
}

// Everything that a scatter does besides moving rows.
template <int kBytes>
__device__ void scatter_side_jobs(const ScatterParams& p) {
  scatter_probs(p.probs, ThreadGroup::whole_block());
  zero_scalars(p.padding, p.probs.step == kPullProbs ? p.probs.by_row : nullptr, p.probs.bytes);
  zero_rows<kBytes>(p.padding, p.out, p.row_bytes);
}

// Rows wider than a worker can hold are cut into equal chunks. A unit of work is one chunk of one
// item. Units fit 32 bits: a row that is cut is kilobytes long, and every item has one in memory.
struct Chunking {
  int chunks;
  int chunk_bytes;
  int row_bytes;

  __host__ __device__ Chunking(int row_bytes, int max_chunk_bytes, int multiple)
      : chunks(ceil_div(row_bytes, max_chunk_bytes)),
        chunk_bytes(chunks ? round_up(ceil_div(row_bytes, chunks), multiple) : 0),
        row_bytes(row_bytes) {}

  int64_t most_units(const Table& table) const { return int64_t{table.count} * chunks; }
  __device__ uint32_t units(const Table& table) const {
    return static_cast<uint32_t>(table.count) * chunks;
  }
  __device__ uint32_t item(uint32_t unit) const { return chunks <= 1 ? unit : unit / chunks; }
  __device__ int offset(uint32_t unit) const {
    return chunks <= 1 ? 0 : unit % chunks * chunk_bytes;
  }
  __device__ int bytes(uint32_t unit) const { return min(chunk_bytes, row_bytes - offset(unit)); }
};

// One chunk of a row in a warp's registers: kWords accesses a lane, all in flight together.
template <int kBytes, int kWords>
struct Chunk {
  static constexpr int kMaxBytes = 32 * kWords * kBytes;
  Word<kBytes> words[kWords];

  // Words past `bytes` become zero.
  __device__ void load(const char* from, int bytes) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int at = (i * 32 + lane_id()) * kBytes;
      words[i] = at < bytes ? *reinterpret_cast<const Word<kBytes>*>(from + at) : Word<kBytes>{};
    }
  }

  __device__ void store(char* to, int bytes) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int at = (i * 32 + lane_id()) * kBytes;
      if (at < bytes) *reinterpret_cast<Word<kBytes>*>(to + at) = words[i];
    }
  }
};

}  // namespace hybrid_ep
