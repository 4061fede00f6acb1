// The index tables that planning writes and the movers read, and how windows are addressed.
#pragma once

#include <climits>
#include <cstdint>

namespace hybrid_ep {

constexpr int kMaxNodeSize = 128;
constexpr int kMaxNodes = 128;

// A local rank is a rank's number within its node, and `rank` alone is its number in the group.
// Local rank r's window is at `windows + r * kWindowStride`, so a window can grow without moving.
constexpr int64_t kWindowStride = int64_t{1} << 36;

// In one node, a rank's tokens are cut into this many equal slices, and a plan's tables are ordered
// by slice. A mover's chunk is a run of slices.
constexpr int kSlices = 32;

// In place of a local rank: the data is in the caller's own tensor, not in a window.
constexpr int kLocal = -1;

// A source of a reduction is a row (>= 0), slot s of this rank's window (~s), or kNoSource. A route
// that a static plan has dropped keeps its entry, with kNoSource for its row.
constexpr int kNoSource = INT_MIN;

// One token that this rank receives. Its sender is the rank that it comes from.
struct alignas(16) Item {
  int first;       // its first entry in the table's `entries`
  int count;       // how many rows it has on this rank
  int local_rank;  // the sender, or kLocal
  int index;       // the token (dispatch) or its slot (combine) at the sender
};

// Where a row's prob comes from, and where its gradient goes.
struct alignas(8) Origin {
  int local_rank;  // the sender, or kLocal
  int index;       // the route in the sender's window; for kLocal, the index into `probs`
};

// A copy of an expert, in a spare slot of another rank of its node.
struct alignas(16) Replica {
  int expert;  // among its owner's
  int16_t local_rank;
  int16_t slot;
  // Of the routes that this rank publishes, it takes the expert's from this source node and route
  // on, up to those of the next replica.
  int node;
  int route;
};

// A balanced plan's replicas in the whole node.
struct Replicas {
  Replica* list;     // [local ranks * spare experts], by expert and first row; null if unbalanced
  int* first;        // [the node's experts + 1]: where each one's start in `list`
  int* borrowed;     // [spare experts]: this rank's, each among its owner's experts, or -1
  int* routed_rows;  // [1]: of this rank's own experts, wherever they went
  int spare_experts;
};

// One of the caller's result tensors, which is filled with `poison` after a failure.
struct Span {
  char* data;  // [bytes]
  int64_t bytes;
  char poison;  // every byte of a NaN; zero for a type that has none
};

// A range of one of a plan's tables. It is in device memory, as the host may never learn it.
struct Range {
  int begin;
  int end;
};

// A mover's work list. Without `items`, item i is local token i, with entries [i * top_k, +top_k).
// Without `entries`, entry e is row e. An entry of kNoSource is skipped.
struct Table {
  const Item* items;   // [received tokens]
  const int* bounds;   // [slices + 1]: where each slice starts in `items`
  int slices;          // with `items`: kSlices, or 1 for a round between nodes
  const int* entries;  // with `items`, [entries] row indices; else [count, top_k] sources
  int count;           // the number of items; with `items`, only an upper bound
  int top_k;
};

}  // namespace hybrid_ep
