// A thread's place in its warp and in the grid.
#pragma once

#include <cstdint>

#include "tables.h"

namespace hybrid_ep {

constexpr uint32_t kAllLanes = 0xffffffffu;

__device__ inline int lane_id() { return threadIdx.x % 32; }
__device__ inline int warp_id() { return threadIdx.x / 32; }
__device__ inline bool is_last_warp() { return warp_id() == blockDim.x / 32 - 1; }
__device__ inline uint32_t lanes_below() { return (1u << lane_id()) - 1; }

// Numbered across the blocks first, so that a short list still spreads over every SM.
__device__ inline int grid_warp_id() { return warp_id() * gridDim.x + blockIdx.x; }
__device__ inline int grid_warps() { return blockDim.x / 32 * gridDim.x; }

__device__ inline int grid_thread_id() { return grid_warp_id() * 32 + lane_id(); }
__device__ inline int grid_threads() { return blockDim.x * gridDim.x; }

__device__ inline float warp_sum(float value) {
  for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// The sum over this lane and those below it.
__device__ inline int warp_prefix_sum(int value) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const int lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += lower;
  }
  return value;
}

// The part of a range that this block owns, when blocks own contiguous and equal shares.
struct BlockShare {
  int begin;
  int end;

  __device__ explicit BlockShare(int count) : BlockShare(Range{0, count}) {}

  __device__ explicit BlockShare(Range range) {
    const int share = (range.end - range.begin + gridDim.x - 1) / gridDim.x;
    begin = min(range.end, range.begin + static_cast<int>(blockIdx.x) * share);
    end = min(range.end, begin + share);
  }
};

}  // namespace hybrid_ep
