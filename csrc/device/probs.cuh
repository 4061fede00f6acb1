// Moving probs, and their gradients, inside a mover's launch but outside its loop.
#pragma once

#include "device/warp.cuh"
#include "kernels/movers.h"

namespace hybrid_ep {

// The threads of a block that share a side job.
struct Crew {
  int member;
  int size;

  __device__ static Crew whole_block() {
    return {static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x)};
  }
};

__device__ inline uint64_t load_scalar(const char* array, int index, int bytes) {
  if (bytes == 4) return reinterpret_cast<const uint32_t*>(array)[index];
  if (bytes == 2) return reinterpret_cast<const uint16_t*>(array)[index];
  if (bytes == 8) return reinterpret_cast<const uint64_t*>(array)[index];
  return reinterpret_cast<const uint8_t*>(array)[index];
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

// to[to_index] = from[from_index]; nothing if `to` is null.
struct ScalarMove {
  const char* from;
  char* to;
  int from_index;
  int to_index;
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
      values[k] = moves[k].to ? load_scalar(moves[k].from, moves[k].from_index, bytes) : 0;
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (moves[k].to) store_scalar(moves[k].to, moves[k].to_index, bytes, values[k]);
    }
  }
}

// The steps that go with `scatter_rows`.
__device__ inline void scatter_probs(const Probs& p, Crew crew) {
  if (p.step == kStageProbs) {
    const BlockShare share(p.tokens * p.width);
    move_scalars(share.begin, share.end, p.bytes, crew, [&](int route) {
      const int cell = p.cells[route];
      return ScalarMove{p.by_token, cell >= 0 ? p.window : nullptr, cell, route};
    });
  } else if (p.step == kPullProbs) {
    const BlockShare share(p.entries);
    move_scalars(share.begin, share.end, p.bytes, crew, [&](int entry) {
      const Origin origin = p.origins[entry];
      const char* from =
          origin.rank == kLocal ? p.by_token : p.window + origin.rank * kWindowStride;
      return ScalarMove{from, p.by_row, origin.index, p.rows[entry]};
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
    const BlockShare share(p.entries);
    move_scalars(share.begin, share.end, p.bytes, crew, [&](int entry) {
      const Origin origin = p.origins[entry];
      char* to = origin.rank == kLocal ? nullptr : p.window + origin.rank * kWindowStride;
      return ScalarMove{p.by_row, to, p.rows[entry], origin.index};
    });
  } else if (p.step == kReturnProbs) {
    // The same tokens that this block cleared.
    const BlockShare share(p.tokens);
    move_scalars(share.begin * p.width, share.end * p.width, p.bytes, crew, [&](int route) {
      const int cell = p.cells[route], row = p.terms[route];
      char* to = cell >= 0 ? p.by_token : nullptr;
      return row >= 0 ? ScalarMove{p.by_row, to, row, cell} : ScalarMove{p.window, to, route, cell};
    });
  }
}

}  // namespace hybrid_ep
