// Intranode planning. A route is one (token, expert) pair. As a sender, each rank counts its routes
// and sorts them by destination into its window. As a destination, it reads only the counts and the
// routes that are meant for it. So a rank's work does not grow with the size of the group.
#pragma once

#include "kernels/barrier.h"

namespace hybrid_ep {

constexpr int kPlanThreads = 1024;
constexpr int kNoRank = INT_MAX;

// The caller's routing.
struct Routing {
  const void* data;  // contiguous [tokens, columns]
  int id_bytes;      // 2, 4 or 8 for expert ids; 1 for a boolean map
  int tokens;        // 0 if the window is too small
  int columns;
  int top_k;  // routes kept for each token
  int tokens_wanted;
  int top_k_wanted;  // the routes that a token needs, as far as the host knows
};

// The size that a routing needs, even if the window is too small for it.
struct RequiredSize {
  int tokens;
  int top_k;       // the most routes of one token
  int bad_rank;    // the lowest rank of the group with an expert id out of range, or kNoRank
  int64_t bad_id;  // that rank's first such id
};

// One route, as its destination sees it.
struct alignas(16) Record {
  int route;                  // token * top_k + column, at the sender
  int place;                  // its index among the sender's routes to this expert
  uint32_t token_index : 24;  // its token's index among those sent to this rank
  uint32_t slot : 8;          // with a fanout: which of the token's slots is this rank's
  uint16_t expert;            // its index among the destination's experts
  uint16_t fanout;            // the token's routes to this rank, on the first of them; else 0
};

// What a sender publishes to every rank of its node.
struct Summary {
  RequiredSize required;
  int top_k;                           // the stride of tokens in `Record::route`
  int slice_tokens;                    // the tokens in each of its slices
  int first_record[kMaxNodeSize + 1];  // where each destination's records start
  int tokens_sent[kMaxNodeSize];       // tokens that go to each destination
};

// Where a round starts among one sender's records and tokens for one destination.
struct alignas(8) Mark {
  int record;
  int token_index;
};

// How a rank's rows are laid out. Part of `Request` in hybrid_ep/_core/tables.py.
struct RowLayout {
  int pad_multiple;
  int num_rows;         // of a static plan; else -1
  int expert_capacity;  // or -1

  __host__ __device__ bool is_static() const { return num_rows >= 0; }
};

// Where each round, or in one node each slice, starts in a plan's tables.
struct Bounds {
  int* entries;      // [rounds + 1]; in one node, only the two ends
  int* pulls;        // [rounds + 1] or [kSlices + 1]
  int* pushes;       // likewise
  int* idle;         // [4]: `Padding::bounds`, and then the number of real rows
  int* most_tokens;  // [1]: of any sender
};

// What a static plan had to drop of this rank's routing, in pinned memory for `check()`. Mirrored
// by `Misrouting` in hybrid_ep/_core/status.py.
struct Misrouting {
  int64_t bad_id;  // an id out of range, or 0
  int64_t top_k;   // the routes of a token that had too many, or 0
};

// What one sender routes to this rank. `count_rows` leaves one for each sender for `fill_tables`,
// starting at the next local rank and ending with this one.
struct PeerRoutes {
  int first_record;
  int records;
  int top_k;
  int slice_tokens;
};

// One local expert's padding. `count_rows` leaves one for each expert for `fill_tables`.
struct Gap {
  int first_row;
  int num_rows;
  int before;  // padding rows of earlier experts
  int used;    // rows with padding, of this expert and earlier ones
};

// The totals that `count_rows` leaves for `fill_tables`.
struct Sizes {
  int num_rows;  // with padding
  int entries;
  int tokens_received;
  int padding;
};

// The host-visible counts of an exact plan, in pinned memory: these words, and then each local
// expert's padded count.
enum HostCountsWord : int {
  kTokensWanted,
  kTopKWanted,
  kBadRank,  // the lowest rank with an expert id out of range, or -1
  kBadIdLow,
  kBadIdHigh,
  kNumRows,  // with padding
  kTokensReceived,
  kHostCountsWords,
};

// Each word has a value in its low half and the plan's sequence number in its high half. So the
// host can tell that a word is fresh without a fence, which would cost a round trip to its memory.
struct HostCounts {
  uint64_t* words;  // [kHostCountsWords + local experts]; null for a static plan
  uint32_t sequence;
};

// The planning region of a window, as byte offsets from the window's start.
struct PlanRegion {
  int64_t summary;        // Summary; read by peers
  int64_t expert_counts;  // int[experts]; read by peers
  int64_t records;        // Record[routes]; read by peers
  int64_t by_slice;       // int[local_ranks][kSlices]: tokens that go to each; read by peers
  int64_t block_counts;   // int[kSlices][experts + 2 * local_ranks + 2]
  int64_t sizes;          // Sizes
  int64_t peer_routes;    // PeerRoutes[local_ranks]
  int64_t marks;          // Mark[local_ranks][rounds + 1]; read by peers
  int64_t marks_seen;     // Mark[rounds + 1][senders]
  int64_t first_rows;     // int[local_ranks][nodes][local experts]
  int64_t gaps;           // Gap[local experts]
  int64_t routed_counts;  // the sum of `block_counts` before balancing; read by peers
  int64_t end;

  PlanRegion() = default;
  // `slots` are the whole group's spare ones.
  PlanRegion(int64_t start, int local_ranks, int real_experts, int slots, int64_t routes,
             int64_t rounds)
      : end(start) {
    const int experts = real_experts + slots;
    summary = take(sizeof(Summary));
    expert_counts = take(sizeof(int) * experts);
    records = take(sizeof(Record) * routes);
    by_slice = take(sizeof(int) * local_ranks * kSlices);
    block_counts = take(sizeof(int) * kSlices * (experts + 2 * local_ranks + 2));
    sizes = take(sizeof(Sizes));
    peer_routes = take(sizeof(PeerRoutes) * local_ranks);
    marks = take(sizeof(Mark) * local_ranks * (rounds + 1));
    marks_seen = take(sizeof(Mark) * local_ranks * (rounds + 1));
    first_rows = take(sizeof(int) * experts);
    gaps = take(sizeof(Gap) * (experts / local_ranks));
    routed_counts = take(slots ? sizeof(int) * (real_experts + 2 * local_ranks + 2) : 0);
  }

 private:
  int64_t take(int64_t bytes) {
    const int64_t start = end;
    end += round_up<int64_t>(bytes, 128);
    return start;
  }
};

// What every planning kernel knows.
struct PlanContext : BarrierParams {
  bool meets;   // the kernels are the barrier too; not for a lone rank, nor between nodes
  int experts;  // once a plan is balanced, each spare slot counts as one of its rank's
  int slots_per_token;
  int node;
  // These three are `Rounds` in hybrid_ep/_core/layout.py.
  int rounds;  // 0 in a group of one node
  int round_tokens;
  int buffer_rows;  // of one send or receive buffer
  int top_k;
  PlanRegion region;

  __host__ __device__ int local_experts() const { return experts / (local_ranks * nodes); }
  // The most tokens that one round brings to a forwarder.
  __host__ __device__ int span() const { return nodes * round_tokens; }

  template <typename T>
  __host__ __device__ T* at(int of_local_rank, int64_t offset) const {
    return reinterpret_cast<T*>(windows + of_local_rank * kWindowStride + offset);
  }
};

struct PublishParams {
  PlanContext context;
  Routing routing;
  int* routing_indices;  // out, [tokens, top_k]: the route's index in `routing`, or -1
  int* sources;          // out, [tokens, top_k]: slots to sum; `fill_tables` adds own rows

  __host__ __device__ int slice_tokens() const { return ceil_div(routing.tokens, kSlices); }
};

struct BalanceParams {
  PublishParams publish;  // as if the plan were not balanced
  int min_replica_rows;
  Replicas replicas;    // out
  int64_t* expert_ids;  // out, [local experts + spare experts]
};

struct CountParams {
  PlanContext context;
  RowLayout row_layout;
  int64_t* tokens_per_expert;         // out, [local experts]
  int64_t* padded_tokens_per_expert;  // out, [local experts]
  int* expert_offsets;                // out, [local experts]: where each expert's rows end
  uint64_t* identity;                 // out, [1]: the epoch at which the plan was made
  Bounds bounds;                      // out
  bool* overflowed;                   // out, [1]; only for a static plan
  Misrouting* misrouting;             // out, [1], pinned; only for a static plan
  HostCounts host_counts;             // out
  History* history;                   // [1]; null for a lone rank
};

// `fill_tables` may be launched before the host knows the sizes. If they exceed the space that is
// given here, it does nothing.
struct FillParams {
  PlanContext context;
  RowLayout row_layout;
  int space_for_rows;
  int space_for_tokens;
  int* routing_indices;  // [tokens, top_k], from the sort; dropped own routes become -1
  int* sources;          // [tokens, top_k], from the sort; own routes get their rows
  Bounds bounds;         // out, in one node: `pulls` and `pushes`
  Item* pulls;           // out, [tokens received]
  Item* pushes;          // out, [tokens received from peers]
  Origin* origins;       // out, [entries]
  int* row_indices;      // out, [entries + idle rows]: entries' rows, padding rows, unused rows
};

struct PlanParams {
  PublishParams publish;
  CountParams count;
  FillParams fill;
};

// Chooses a balanced plan's replicas, from counts that the node shares, and then counts the
// routes to each block. These three launches take the place of the first of either of the next two.
void balance_routes(const BalanceParams& params, const Launcher& launcher);
// A whole plan in a group of one node: four launches, or one for a small batch.
void plan_in_node(const PlanParams& params, bool is_balanced, const Launcher& launcher);
// Between nodes, a barrier separates the sender's steps from the destination's.
void publish_routes(const PublishParams& params, bool is_balanced, const Launcher& launcher);
void complete_plan(const PlanParams& params, const Launcher& launcher);
// The last step again, with more space.
void fill_tables(const FillParams& params, const Launcher& launcher);

void load_plan(const Launcher& launcher);

}  // namespace hybrid_ep
