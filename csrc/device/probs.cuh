// Moving probs, and their gradients, inside a mover's launch but outside its loop.
#pragma once

#include "device/warp.cuh"
#include "kernels/movers.h"

namespace hybrid_ep {

// The threads of a block that share a side job.
struct ThreadGroup {
  int index;
  int size;

  // Numbered from the last thread: with a short table, the first warps have the rows to move.
  __device__ static ThreadGroup whole_block() {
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

// The address of a route's prob in a window.
__device__ inline char* in_window(const Probs& p, int local_rank, int prob_index) {
  char* const window = p.window + local_rank * kWindowStride;
  if (!p.pitch) return window + int64_t{prob_index} * p.bytes;
  return window + prob_index / p.top_k * p.pitch + prob_index % p.top_k * p.bytes;
}

__device__ inline char* in_own_window(const Probs& p, int route) {
  return in_window(p, 0, p.prob_indices ? p.prob_indices[route] : route);
}

__device__ inline char* element(const Probs& p, char* array, int index) {
  return array + int64_t{index} * p.bytes;
}

// The address of an entry's prob in `by_row`, or null if its route was dropped.
__device__ inline char* in_rows(const Probs& p, int entry) {
  const int row = p.row_indices[entry];
  return row == kNoSource ? nullptr : element(p, p.by_row, row);
}

// Copies one scalar. A null `to` copies nothing, and a null `from` writes a zero.
struct ScalarMove {
  const char* from;
  char* to;
};

// Makes the moves [begin, end), several at a time so that their loads overlap.
template <typename Describe>
__device__ void move_scalars(int begin, int end, int bytes, ThreadGroup threads,
                             Describe describe) {
  constexpr int kInFlight = 4;
  for (int first = begin + threads.index; first < end; first += kInFlight * threads.size) {
    ScalarMove moves[kInFlight];
    uint64_t values[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      moves[k] = describe(min(first + k * threads.size, end - 1));
      if (first + k * threads.size >= end) moves[k].to = nullptr;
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
__device__ inline void scatter_probs(const Probs& p, ThreadGroup threads) {
  if (p.step == kStageProbs) {
    const BlockShare share(p.tokens * p.top_k);
    move_scalars(share.begin, share.end, p.bytes, threads, [&](int route) {
      const int routing_index = p.routing_indices[route];
      return ScalarMove{element(p, p.by_token, routing_index),
                        routing_index >= 0 ? in_own_window(p, route) : nullptr};
    });
  } else if (p.step == kPullProbs) {
    const BlockShare share(*p.entries);
    move_scalars(share.begin, share.end, p.bytes, threads, [&](int entry) {
      const Origin origin = p.origins[entry];
      const char* from = origin.local_rank == kLocal
                             ? element(p, p.by_token, origin.index)
                             : in_window(p, origin.local_rank, origin.index);
      return ScalarMove{from, in_rows(p, entry)};
    });
  }
}

// The whole block zeroes its share of `by_token`. A __syncthreads() must follow before `sum_probs`.
__device__ inline void clear_probs(const Probs& p) {
  if (p.step != kReturnProbs) return;
  const BlockShare share(p.tokens);
  const int end = share.end * p.columns;
  for (int routing_index = share.begin * p.columns + threadIdx.x; routing_index < end;
       routing_index += blockDim.x) {
    store_scalar(p.by_token, routing_index, p.bytes, 0);
  }
}

// The steps that go with `sum_rows`.
__device__ inline void sum_probs(const Probs& p, ThreadGroup threads) {
  if (p.step == kPushProbs) {
    const BlockShare share(*p.entries);
    move_scalars(share.begin, share.end, p.bytes, threads, [&](int entry) {
      const Origin origin = p.origins[entry];
      char* to =
          origin.local_rank == kLocal ? nullptr : in_window(p, origin.local_rank, origin.index);
      return ScalarMove{in_rows(p, entry), to};
    });
  } else if (p.step == kReturnProbs) {
    // The same tokens that this block cleared.
    const BlockShare share(p.tokens);
    move_scalars(share.begin * p.top_k, share.end * p.top_k, p.bytes, threads, [&](int route) {
      const int routing_index = p.routing_indices[route],
                row = p.sources ? p.sources[route] : kNoSource;
      const char* from = row >= 0 ? element(p, p.by_row, row) : in_own_window(p, route);
      return ScalarMove{from, routing_index >= 0 ? element(p, p.by_token, routing_index) : nullptr};
    });
  }
}

}  // namespace hybrid_ep
