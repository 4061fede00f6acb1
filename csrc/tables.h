// The index tables that planning writes and the movers read, and how windows are addressed.
#pragma once

#include <climits>
#include <cstdint>

namespace hybrid_ep {

constexpr int kMaxNodeSize = 128;
constexpr int kMaxNodes = 128;

// Unless it says otherwise, a rank in csrc/ is a position in the node.
// Rank r's window is mapped at `windows + r * kWindowStride`, so it can grow without moving.
constexpr int64_t kWindowStride = int64_t{1} << 36;

// In place of a rank: the caller's own tensor, not a window.
constexpr int kLocal = -1;

// A term of a sum is a row (>= 0), slot s of this rank's window (~s), or nothing. A route that a
// static plan has dropped keeps its entry, with this for its row.
constexpr int kNoSource = INT_MIN;

// One token's visit to this rank.
struct alignas(16) Item {
  int first;       // its first entry in the table's `entries`
  int count;       // how many rows it has here
  int local_rank;  // the source, or kLocal
  int index;       // the token (dispatch) or its slot (combine) at the source
};

// Where a row's prob comes from, and where its gradient goes.
struct alignas(8) Origin {
  int local_rank;  // the source, or kLocal
  int index;       // the route in the source's window; for kLocal, the cell of `probs`
};

// One of the caller's results, to be marked after a failure.
struct Span {
  char* data;
  int64_t bytes;
  char poison;  // every byte of a NaN; zero for a type that has none
};

// A stretch of one of a plan's tables. It is on the device, as the host may never learn it.
struct Range {
  int begin;
  int end;
};

// A mover's work list. Without `items`, item i is local token i with entries [i * width, +width).
// Without `entries`, entry e is row e. An entry of kNoTerm is skipped.
struct Table {
  const Item* items;
  const Range* range;  // of `items`
  const int* entries;
  int count;  // with `items`, only a bound
  int top_k;
};

}  // namespace hybrid_ep
