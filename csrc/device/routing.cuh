// Reading a routing, as expert ids or as a boolean map.
#pragma once

#include "kernels/plan.h"

namespace hybrid_ep {

// A set of local ranks, or of nodes.
struct BitSet {
  static_assert(kMaxNodeSize <= 128 && kMaxNodes <= 128);
  unsigned __int128 bits = 0;

  // True if the member is new.
  __device__ bool add(int member) {
    const unsigned __int128 before = bits;
    bits |= static_cast<unsigned __int128>(1) << member;
    return bits != before;
  }

  __device__ bool has(int member) const { return bits >> member & 1; }
};

// Divides by a count of experts, exactly for numbers of up to 15 bits.
struct Divider {
  uint32_t reciprocal;

  __device__ explicit Divider(int divisor) : reciprocal(ceil_div<uint32_t>(1u << 31, divisor)) {}
  __device__ int operator()(int expert) const { return __umulhi(2 * expert, reciprocal); }
};

__device__ inline int64_t read_id(const Routing& routing, int routing_index) {
  if (routing.id_bytes == 8) return static_cast<const int64_t*>(routing.data)[routing_index];
  if (routing.id_bytes == 4) return static_cast<const int32_t*>(routing.data)[routing_index];
  return static_cast<const int16_t*>(routing.data)[routing_index];
}

// Calls `found(column)` for each true element of one row of a boolean map, in order.
template <typename Found>
__device__ void for_each_true(const uint8_t* row, int columns, Found found) {
  // Branch-free packing into bits keeps the loads of 64 columns in flight together.
  const bool whole_words = (reinterpret_cast<uintptr_t>(row) | columns) % 8 == 0;
  for (int first = 0; first < columns; first += 64) {
    uint64_t bits = 0;
    if (whole_words) {
#pragma unroll
      for (int i = 0; i < 64; i += 8) {
        const uint64_t word =
            first + i < columns ? *reinterpret_cast<const uint64_t*>(row + first + i) : 0;
        // The top bit of each nonzero byte, then those eight bits side by side.
        constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
        const uint64_t tops = (((word & kLow) + kLow) | word) & ~kLow;
        bits |= (tops * 0x0002040810204081 >> 56) << i;
      }
    } else {
      for (int i = 0; i < min(64, columns - first); ++i) {
        bits |= static_cast<uint64_t>(row[first + i] != 0) << i;
      }
    }
    for (; bits; bits &= bits - 1) found(first + __ffsll(bits) - 1);
  }
}

// Calls `keep(route, expert, routing_index)` for each of a token's routes that fits, and returns
// their number. `max_routes` and `bad` are maxima in shared memory: of the routes of a token that
// had too many, and of INT_MAX - the routing index of an id that is out of range.
template <typename Keep>
__device__ int read_token(const Routing& routing, int experts, int token, int* max_routes, int* bad,
                          Keep keep) {
  const int first_index = token * routing.columns;
  int routes = 0;
  const auto found = [&](int expert, int column) {
    if (routes < routing.top_k) keep(routes, expert, first_index + column);
    ++routes;
  };
  if (routing.id_bytes == 1) {
    for_each_true(static_cast<const uint8_t*>(routing.data) + first_index, routing.columns,
                  [&](int expert) { found(expert, expert); });
    if (routes > routing.top_k) atomicMax(max_routes, routes);
  } else {
    for (int column = 0; column < routing.columns; ++column) {
      const int64_t id = read_id(routing, first_index + column);
      if (id >= 0 && id < experts) {
        found(static_cast<int>(id), column);
      } else if (id != -1) {
        atomicMax(bad, INT_MAX - (first_index + column));
      }
    }
  }
  return min(routes, routing.top_k);
}

// Makes a routing's required size from the two maxima of `read_token`.
__device__ inline RequiredSize required_size(const Routing& routing, int rank, int max_routes,
                                             int bad) {
  return {routing.tokens_wanted, max(routing.top_k_wanted, max_routes), bad ? rank : kNoRank,
          bad ? read_id(routing, INT_MAX - bad) : 0};
}

}  // namespace hybrid_ep
