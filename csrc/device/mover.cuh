// What every mover kernel does the same way: read its table, pad, and honour a failure.
// Windows change under a running kernel's feet, so no pointer here or in a mover is `__restrict__`:
// that would let the compiler use the non-coherent load path.
#pragma once

#include "device/probs.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "kernels/movers.h"

namespace hybrid_ep {

// Past the end of the table, an item with no entries.
__device__ inline Item load_item(const Table& table, uint32_t index) {
  if (index >= static_cast<uint32_t>(table.count)) return {0, 0, kLocal, 0};
  if (table.items) return table.items[index];
  const int token = index;
  return {token * table.width, table.width, kLocal, token};
}

// The item's i-th entry, or kNoTerm past its last.
__device__ inline int load_entry(const Table& table, const Item& item, int i) {
  if (i >= item.count) return kNoTerm;
  return table.entries ? table.entries[item.first + i] : item.first + i;
}

__device__ inline const char* term_address(const SumParams& p, int term) {
  return term >= 0 ? p.rows.row(term) : p.slots.row(~term);
}

// True if the kernel must return at once. All ones is NaN in every float type.
__device__ inline bool poison_if_failed(const Guard& guard) {
  if (!guard.failed || !*guard.failed) return false;
  const auto fill = [](const Span& span) {
    for (int64_t i = grid_thread_id(); i < span.bytes; i += grid_threads()) span.data[i] = -1;
  };
  fill(guard.rows);
  fill(guard.scalars);
  return true;
}

// A warp for each row of padding. `scalars` has an element of `scalar_bytes` a row, or is null.
template <int kBytes>
__device__ void zero_padding(const ScatterParams& p, char* scalars, int scalar_bytes) {
  // From the last warp down: with a short table, the first ones have the rows to move.
  for (int i = grid_warps() - 1 - grid_warp_id(); i < p.padding.count; i += grid_warps()) {
    const int row = p.padding.rows[i];
    auto* const out = reinterpret_cast<Word<kBytes>*>(p.out.row(row));
    for (int word = lane_id(); word < p.row_bytes / kBytes; word += 32) out[word] = {};
    if (scalars && lane_id() == 0) store_scalar(scalars, row, scalar_bytes, 0);
  }
}

// Everything that a scatter does besides moving rows.
template <int kBytes>
__device__ void scatter_side_jobs(const ScatterParams& p) {
  zero_padding<kBytes>(p, p.probs.step == kPullProbs ? p.probs.by_row : nullptr, p.probs.bytes);
  scatter_probs(p.probs, Crew::whole_block());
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

  __host__ __device__ uint32_t units(const Table& table) const {
    return static_cast<uint32_t>(table.count) * chunks;
  }
  __device__ uint32_t item(uint32_t unit) const { return chunks == 1 ? unit : unit / chunks; }
  __device__ int offset(uint32_t unit) const {
    return chunks == 1 ? 0 : unit % chunks * chunk_bytes;
  }
  __device__ int bytes(uint32_t unit) const { return min(chunk_bytes, row_bytes - offset(unit)); }
};

// A warp's hold on one chunk of a row: kWords accesses a lane, all in flight together.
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
