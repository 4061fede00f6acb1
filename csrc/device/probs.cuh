// Moving probs, and their gradients, inside a mover's launch but outside its loop.
#pragma once

#include "device/warp.cuh"
#include "kernels/movers.h"

namespace hybrid_ep {

// The threads of a block that share a side job.
struct Crew {
  int member;
  int size;

  // From the last thread down: with a short table, the first warps have the rows to move.
  __device__ static Crew whole_block() {
    return {static_cast<int>(blockDim.x - 1 - threadIdx.x), static_cast<int>(blockDim.x)};
  }
};

__device__ inline uint64_t load_scalar(const char* at, int bytes) {
  if (bytes == 4) return *reinterpret_cast<const uint32_t*>(at);
  if (bytes == 2) return *reinterpret_cast<const uint16_t*>(at);
  if (bytes == 8) return *reinterpret_cast<const uint64_t*>(at);
  return *reinterpret_cast<const uint8_t*>(at);
}

__device__ inline void store_scalar(char* array, int index, int bytes, uint64_t value) {
  if (bytes == 4) {
    reinterpret_cast<uint32_t*>(array)[index] = value;
  } else if (bytes == 2) {
    reinterpret_cast<uint16_t*>(array)[index] = value;
  } else if (bytes == 8) {
    reinterpret_cast<uint64_t*>(array)[index] = value;
  } else {
    reinterpret_cast<uint8_t*>(array)[index] = value;
  }
}

// A route's scalar in a window.
__device__ inline char* in_window(const Probs& p, int rank, int spot) {
  char* const window = p.window + rank * kWindowStride;
  if (!p.pitch) return window + int64_t{spot} * p.bytes;
  return window + spot / p.width * p.pitch + spot % p.width * p.bytes;
}

__device__ inline char* in_own_window(const Probs& p, int route) {
  return in_window(p, 0, p.spots ? p.spots[route] : route);
}

__device__ inline char* element(const Probs& p, char* array, int index) {
  return array + int64_t{index} * p.bytes;
}

// Null if the entry's route was dropped.
__device__ inline char* in_rows(const Probs& p, int entry) {
  const int row = p.rows[entry];
  return row == kNoTerm ? nullptr : element(p, p.by_row, row);
}

// Nothing, if `to` is null; a zero, if `from` is.
struct ScalarMove {
  const char* from;
  char* to;
};

// Makes the moves [begin, end), several at a time so that their loads overlap.
template <typename Describe>
__device__ void move_scalars(int begin, int end, int bytes, Crew crew, Describe describe) {
  constexpr int kInFlight = 4;
  for (int first = begin + crew.member; first < end; first += kInFlight * crew.size) {
    ScalarMove moves[kInFlight];
    uint64_t values[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      moves[k] = describe(min(first + k * crew.size, end - 1));
      if (first + k * crew.size >= end) moves[k].to = nullptr;
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      values[k] = moves[k].to && moves[k].from ? load_scalar(moves[k].from, bytes) : 0;
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (moves[k].to) store_scalar(moves[k].to, 0, bytes, values[k]);
    }
  }
}

// The steps that go with `scatter_rows`.
__device__ inline void scatter_probs(const Probs& p, Crew crew) {
  if (p.step == kStageProbs) {
    const BlockShare share(p.tokens * p.width);
    move_scalars(share.begin, share.end, p.bytes, crew, [&](int route) {
      const int cell = p.cells[route];
      return ScalarMove{element(p, p.by_token, cell),
                        cell >= 0 ? in_own_window(p, route) : nullptr};
    });
  } else if (p.step == kPullProbs) {
    const BlockShare share(*p.entries);
    move_scalars(share.begin, share.end, p.bytes, crew, [&](int entry) {
      const Origin origin = p.origins[entry];
      const char* from = origin.rank == kLocal ? element(p, p.by_token, origin.index)
                                               : in_window(p, origin.rank, origin.index);
      return ScalarMove{from, in_rows(p, entry)};
    });
  }
}

// By the whole block, with a __syncthreads() between this and `sum_probs`.
__device__ inline void clear_probs(const Probs& p) {
  if (p.step != kReturnProbs) return;
  const BlockShare share(p.tokens);
  const int end = share.end * p.columns;
  for (int cell = share.begin * p.columns + threadIdx.x; cell < end; cell += blockDim.x) {
    store_scalar(p.by_token, cell, p.bytes, 0);
  }
}

// The steps that go with `sum_rows`.
__device__ inline void sum_probs(const Probs& p, Crew crew) {
  if (p.step == kPushProbs) {
    const BlockShare share(*p.entries);
    move_scalars(share.begin, share.end, p.bytes, crew, [&](int entry) {
      const Origin origin = p.origins[entry];
      char* to = origin.rank == kLocal ? nullptr : in_window(p, origin.rank, origin.index);
      return ScalarMove{in_rows(p, entry), to};
    });
  } else if (p.step == kReturnProbs) {
    // The same tokens that this block cleared.
    const BlockShare share(p.tokens);
    move_scalars(share.begin * p.width, share.end * p.width, p.bytes, crew, [&](int route) {
      const int cell = p.cells[route], row = p.terms ? p.terms[route] : kNoTerm;
      const char* from = row >= 0 ? element(p, p.by_row, row) : in_own_window(p, route);
      return ScalarMove{from, cell >= 0 ? element(p, p.by_token, cell) : nullptr};
    });
  }
}

}  // namespace hybrid_ep
