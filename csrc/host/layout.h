// Where things lie in a window, and in the memory of a plan's tables. Python learns only sizes, and
// the few offsets of what it has to view: the zero-copy input, the counters and the transfers.
#pragma once

#include <array>
#include <vector>

#include "host/records.h"
#include "kernels/handshake.h"
#include "kernels/plan_internode.h"
#include "kernels/replicate.h"

namespace hybrid_ep {

// The start of every window. Between nodes the `Handshakes` follow, past `kHeaderBytes` if need be.
struct WindowHeader {
  Control control;
  Counters counters;
  History history;
};
constexpr int64_t kHeaderBytes = 81920;
static_assert(sizeof(WindowHeader) <= kHeaderBytes);

// The least that a chunk holds of the largest batch. A smaller one is not worth its signal.
constexpr int kChunkBytes = 128 * 14336;

// The windows of a node, as one of its ranks sees them.
struct Node : Config {
  char* windows;                  // local rank 0's
  int chunk_bytes = kChunkBytes;  // must be the same on every rank
  Delays delays{};
  bool keeps_statistics = true;  // in the movers; the benchmark measures what they cost
  bool meets = true;             // not if the benchmark plays all the ranks, one after another

  char* own_window() const { return windows + local_rank * kWindowStride; }
  WindowHeader* header() const { return reinterpret_cast<WindowHeader*>(own_window()); }
  Handshakes handshakes() const { return {reinterpret_cast<Handshake*>(header() + 1), nodes}; }
  History* history() const { return has_peers() ? &header()->history : nullptr; }
};

// Bytes from one slot to the next in one node: whole 32-byte sectors, so that none is shared.
inline int64_t slot_pitch(int64_t row_bytes) { return round_up<int64_t>(row_bytes, 32); }

// Offsets from the start of a window, the same on every rank of the node.
//
// In one node: the header, the first layout's planning, staged tokens, slots, probs, and a larger
// layout's planning. So staged tokens have a place that only staging writes, and no earlier layout
// has rows where a later one plans.
// Between nodes: the header, then two receive buffers, two send buffers and the slots, all counted
// in rows of the operation's pitch. The routing metadata and planning lie on top of them.
// Replicas pass through the slots in one node, and between nodes through all of the rows.
struct WindowLayout {
  WindowLayout(const Config& config, const WindowSizes& sizes);

  int64_t receive_row(int round) const { return round % 2 * sizes.rounds.buffer_rows; }
  int64_t slots_row() const { return 4 * sizes.rounds.buffer_rows; }

  // The offsets that the network reads and writes; none in one node.
  std::pair<int64_t, int64_t> transfers() const;
  // A plan's tables need so many int32 words, and so many more for each of this rank's tokens and
  // for each row and token of their `TableSpace`.
  std::array<int64_t, 4> table_words() const;

  // Of those that every plan has: its `Replicas`, in whole 16-byte units.
  int64_t replica_words() const;

  WindowSizes sizes;
  int local_ranks, local_experts, spare_experts;
  bool has_slots;
  int64_t staged = 0;  // between nodes, the first row
  int64_t slots = 0;
  int64_t probs = 0;
  int64_t replicas = 0;
  int64_t replica_pitch = 0;   // the bytes of each replica that one pass moves
  int64_t metadata_bytes = 0;  // for each node, to send and then received, from `staged` on
  int64_t nbytes = 0;
  PlanRegion planning{};
};

// The addresses of a plan's index tables, which tables.h and kernels/plan.h describe.
struct PlanTables {
  PlanTables(const WindowLayout& layout, const Request& request, const Tensor& memory,
             const TableSpace& space);

  // Puts the tables of what comes to this rank at `start`, and returns their end.
  int* place_received(int* start, const TableSpace& new_space);

  WindowLayout layout;
  Request request;
  int top_k;        // routes kept for each token
  Routing routing;  // until the plan is complete
  uint64_t* identity;
  Bounds bounds;
  int blocks;  // of rows: one for each local expert and, in a balanced plan, each spare slot
  Replicas replicas{};

  // The routes that this rank has published to its node. Between nodes they are its rail's.
  int* routing_indices;
  int* sources;
  // Between nodes, this rank's own routes: the tables of `SplitParams`.
  int* own_routing_indices;
  int* own_sources;
  int* own_prob_indices;
  int* round_counts;  // as `Transfers::counts`

  // What comes to this rank.
  TableSpace space;
  Item* pulls;
  Item* pushes;
  Origin* origins;
  int* row_indices;
  int num_rows;  // these two are bounds, until an exact plan has its counts
  int tokens_received;

  // What an exact plan has told the host. After a failure it means nothing.
  RequiredSize required{};
  std::vector<int> split_sizes;
  std::vector<int> host_round_counts;
  bool is_filled = false;  // not if the routings were invalid, or too large for the layout
};

}  // namespace hybrid_ep
