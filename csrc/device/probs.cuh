// Moving probs, and their gradients, in batches. A mover's herald does it, beside the rows.
#pragma once

#include "device/warp.cuh"
#include "kernels/movers.h"

namespace hybrid_ep {

constexpr int kProbsInFlight = 4;  // of one lane
constexpr int kProbsBatch = 32 * kProbsInFlight;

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

// The address of a route's prob in a window, counted from the one that `window` is in.
__device__ inline char* in_window(const Probs& p, int local_rank, int prob_index) {
  char* const window = p.window + local_rank * kWindowStride;
  if (!p.pitch) return window + int64_t{prob_index} * p.bytes;
  return window + prob_index / p.top_k * p.pitch + prob_index % p.top_k * p.bytes;
}

__device__ inline char* element(const Probs& p, char* array, int index) {
  return array + int64_t{index} * p.bytes;
}

// The two places between which a prob moves. Either may be null: nothing is written there, and what
// is read there is zero.
struct ProbEnds {
  char* token_end;
  char* row_end;
};

__device__ inline ProbEnds ends_of_route(const Probs& p, int route) {
  const int routing_index = p.routing_indices[route];
  const int row = p.sources ? p.sources[route] : kNoSource;
  const int prob_index = p.prob_indices ? p.prob_indices[route] : route;
  if (routing_index < 0) return {};
  return {element(p, p.by_token, routing_index),
          row >= 0 ? element(p, p.by_row, row) : in_window(p, 0, prob_index)};
}

__device__ inline ProbEnds ends_of_entry(const Probs& p, int entry) {
  const Origin origin = p.origins[entry];
  const int row = p.row_indices[entry];
  char* const own = p.by_token ? element(p, p.by_token, origin.index) : nullptr;
  return {origin.local_rank == kLocal ? own : in_window(p, origin.local_rank, origin.index),
          row == kNoSource ? nullptr : element(p, p.by_row, row)};
}

__device__ inline bool goes_by_route(const Probs& p) {
  return p.step == kStageProbs || p.step == kReturnProbs;
}

// The routes or entries whose probs move.
__device__ inline Range all_probs(const Probs& p) {
  if (p.step == kNoProbs) return {};
  return goes_by_route(p) ? Range{0, p.tokens * p.top_k} : *p.entries;
}

// This block's share of them. Of routes, it has those of the tokens that it clears.
__device__ inline Range block_probs(const Probs& p) {
  const int each = goes_by_route(p) ? p.top_k : 1;
  const BlockShare share(goes_by_route(p) ? Range{0, p.tokens} : all_probs(p));
  return {share.begin * each, share.end * each};
}

// A whole warp moves the first batch of a range, with its loads in flight together.
__device__ inline void move_probs(const Probs& p, Range range) {
  const auto index = [&](int k) { return range.begin + k * 32 + lane_id(); };
  ProbEnds ends[kProbsInFlight];
  if (goes_by_route(p)) {
#pragma unroll
    for (int k = 0; k < kProbsInFlight; ++k)
      ends[k] = ends_of_route(p, min(index(k), range.end - 1));
  } else {
#pragma unroll
    for (int k = 0; k < kProbsInFlight; ++k)
      ends[k] = ends_of_entry(p, min(index(k), range.end - 1));
  }
  const bool outward = p.step == kStageProbs || p.step == kPullProbs;
  uint64_t values[kProbsInFlight];
  char* targets[kProbsInFlight];
#pragma unroll
  for (int k = 0; k < kProbsInFlight; ++k) {
    const char* const from = outward ? ends[k].token_end : ends[k].row_end;
    targets[k] = index(k) >= range.end ? nullptr : outward ? ends[k].row_end : ends[k].token_end;
    values[k] = targets[k] && from ? load_scalar(from, p.bytes) : 0;
  }
#pragma unroll
  for (int k = 0; k < kProbsInFlight; ++k) {
    if (targets[k]) store_scalar(targets[k], 0, p.bytes, values[k]);
  }
}

// The whole block zeroes its share of `by_token`. A __syncthreads() must follow before it is
// filled.
__device__ inline void clear_probs(const Probs& p) {
  if (p.step != kReturnProbs) return;
  const BlockShare share(p.tokens);
  const int end = share.end * p.columns;
  for (int routing_index = share.begin * p.columns + threadIdx.x; routing_index < end;
       routing_index += blockDim.x) {
    store_scalar(p.by_token, routing_index, p.bytes, 0);
  }
}

}  // namespace hybrid_ep
