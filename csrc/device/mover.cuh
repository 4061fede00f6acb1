// What the workers of all movers share: tables, pieces of rows, scales and padding. Peers write to
// windows while a kernel runs, so no pointer here or in a mover is `__restrict__`: that would let
// the compiler use the non-coherent load path.
#pragma once

#include "device/herald.cuh"
#include "device/vector.cuh"

namespace hybrid_ep {

// Of a block's shared memory, what a mover leaves for its schedule and a few words of its own.
constexpr int kScheduleBytes = 2048;
static_assert(sizeof(Schedule) + 32 * sizeof(uint64_t) + 128 <= kScheduleBytes);

// The item's i-th entry, or kNoSource past its last.
__device__ inline int load_entry(const Table& table, const Item& item, int i) {
  if (i >= item.count) return kNoSource;
  return table.entries ? table.entries[item.first + i] : item.first + i;
}

__device__ inline const char* source_address(const SumParams& p, int source) {
  return source >= 0 ? p.rows.row(source) : p.slots.row(~source);
}

// Calls `use` with a value of the widest built-in type that suits the alignment.
template <typename Use>
__device__ void with_word(int alignment, Use use) {
  if (alignment == 16) return use(Word<16>{});
  if (alignment >= 4) return use(Word<4>{});
  use(Word<1>{});
}

// `lanes` lanes, of which this is `lane`, copy an item's scales to each of its rows.
__device__ inline void scatter_scales(const ScatterParams& p, int side, const Item& item, int lane,
                                      int lanes) {
  const Scales& scales = p.scales;
  if (!scales.bytes || !item.count) return;
  with_word(scales.alignment, [&](auto word) {
    using Unit = decltype(word);
#pragma unroll 1
    for (int at = lane; at * sizeof(Unit) < scales.bytes; at += lanes) {
      word = reinterpret_cast<const Unit*>(scales.from.of(item))[at];
#pragma unroll 1
      for (int i = 0; i < item.count; ++i) {
        const int row = load_entry(p.mover.tables[side], item, i);
        if (row != kNoSource) reinterpret_cast<Unit*>(scales.out[side].row(row))[at] = word;
      }
    }
  });
}

template <typename Unit>
__device__ void zero_row(char* row, int bytes) {
  for (int at = lane_id(); at * sizeof(Unit) < bytes; at += 32)
    reinterpret_cast<Unit*>(row)[at] = {};
}

// The workers zero the rows that no route fills, their scales, and an element of `scalars` for each
// if there are any. They start from the last, because with a short table the first have the jobs.
template <int kBytes>
__device__ void zero_padding(const ScatterParams& p, const Schedule& schedule, char* scalars,
                             int scalar_bytes) {
  const Padding& padding = p.padding;
  if (!padding.count || schedule.failed) return;
  const int workers = grid_warps() - gridDim.x, worker = workers - 1 - grid_warp_id();
  const int first = padding.bounds[0], unused = padding.bounds[1], end = padding.bounds[2];
#pragma unroll 1
  for (int i = first + worker; i < (padding.zero_unused ? end : unused); i += workers) {
    const int row = padding.row_indices[i];
    // Any sooner, these stores would hold up the loads and the fences that the peers wait for.
    if (schedule.chunks) SharedBarrier::at(schedule.released[0]).wait(0);
    zero_row<Word<kBytes>>(p.out[kReads].row(row), p.row_bytes);
    if (!p.scales.out[kReads].data) continue;
    with_word(p.scales.alignment, [&](auto word) {
      zero_row<decltype(word)>(p.scales.out[kReads].row(row), p.scales.bytes);
    });
  }
#pragma unroll 1
  for (int i = first + worker * 32 + lane_id(); scalars && i < end; i += workers * 32) {
    store_scalar(scalars, padding.row_indices[i], scalar_bytes, 0);
  }
}

template <int kBytes>
__device__ void zero_padding(const ScatterParams& p, const Schedule& schedule) {
  const Probs& probs = p.mover.probs[kReads];
  zero_padding<kBytes>(p, schedule, probs.by_row, probs.bytes);
}

// Rows wider than a worker can hold are cut into equal pieces. Units fit 32 bits: a row that is cut
// is kilobytes long, and every item has one in memory.
struct Pieces {
  int count;
  int piece_bytes;
  int row_bytes;
  uint64_t reciprocal;  // of `count`, times 2^64

  Pieces(int row_bytes, int max_piece_bytes, int multiple)
      : count(std::max(1, ceil_div(row_bytes, max_piece_bytes))),
        piece_bytes(round_up(ceil_div(row_bytes, count), multiple)),
        row_bytes(row_bytes),
        reciprocal(UINT64_MAX / count + 1) {}

  __device__ uint32_t item(uint32_t unit) const {
    return count == 1 ? unit : __umul64hi(unit, reciprocal);
  }
  __device__ int offset(uint32_t unit) const { return (unit - item(unit) * count) * piece_bytes; }
  __device__ int bytes(uint32_t unit) const { return min(piece_bytes, row_bytes - offset(unit)); }
};

// The units in a job: up to `most`, to spread the cost of drawing it, while each of so many queues
// still gets enough jobs to end at about the same time.
inline int choose_batch(int64_t units, int queues, int most) {
  constexpr int kFewestJobs = 16;
  int batch = 1;
  while (2 * batch <= most && 2 * batch * kFewestJobs * queues <= units) batch *= 2;
  return batch;
}

// One piece of a row in a warp's registers: kWords accesses a lane, all in flight together.
template <int kBytes, int kWords>
struct Piece {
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
