// Planning. A route is one (token, expert) pair. Each rank sorts its own routes by destination
// into its window (`publish_routes`), and after the barrier reads only those meant for it
// (`count_rows`, `fill_tables`). So the work does not grow with the size of the group.
#pragma once

#include "counters.h"
#include "host/launch.h"
#include "tables.h"

namespace hybrid_ep {

constexpr int kPlanThreads = 1024;
constexpr int kMaxSortBlocks = 64;
constexpr int kNoRank = INT_MAX;

// The caller's routing.
struct Routing {
  const void* data;  // contiguous [tokens, columns]
  int id_bytes;      // 2, 4 or 8 for expert ids; 1 for a boolean map
  int tokens;        // 0 if the window is too small
  int columns;
  int top_k;  // routes kept for each token
  int tokens_wanted;
  int top_k_wanted;  // as far as the host knows
};

// What a routing asks for, even if the window is too small for it.
struct RequiredSize {
  int tokens;
  int top_k;       // the most routes of one token
  int bad_rank;    // in the group: the lowest with an expert id out of range, or kNoRank
  int64_t bad_id;  // its first such
};

// One route, as its destination sees it.
struct alignas(16) Record {
  int route;                  // token * width + column, at the source
  int place;                  // among the source's routes to this expert
  uint32_t token_index : 24;  // among the source's tokens that come to this rank
  uint32_t slot : 8;          // with a fanout: which of the token's slots is this rank's
  uint16_t expert;            // among the destination's experts
  uint16_t fanout;            // on a token's first route to this rank, how many it has; else 0
};

// What a source tells every rank.
struct Summary {
  RequiredSize required;
  int top_k;                           // routes a token in `Record::route`
  int first_record[kMaxNodeSize + 1];  // where each destination's records start
  int tokens_sent[kMaxNodeSize];       // tokens that go to each destination
};

// Where a round starts among one source's records for one destination.
struct alignas(8) Mark {
  int record;
  int token_index;
};

// How a rank's rows are laid out. Part of `Request` in hybrid_ep/_tables.py.
struct RowLayout {
  int pad_multiple;
  int num_rows;         // of a static plan; else -1
  int expert_capacity;  // or -1

  __host__ __device__ bool is_static() const { return num_rows >= 0; }
};

// Where things start in a plan's tables: the movers' ranges. Each of the first three has an element
// for every round, and one for the end.
struct Bounds {
  int* entries;
  int* pulls;
  int* pushes;
  int* idle;  // as `Padding::bounds`, and then the number of real rows
};

// What a static plan had to drop of this rank's routing, in pinned memory for `check()`. Mirrored
// by `Misrouting` in hybrid_ep/_failure.py.
struct Misrouting {
  int64_t bad_id;  // an id out of range, or 0
  int64_t top_k;   // the routes of a token that had too many, or 0
};

// From `count_rows` to `fill_tables`, a source each, starting at rank + 1 and ending with this one.
struct PeerRoutes {
  int first_record;
  int records;
  int tokens_received;
  int top_k;
};

// From `count_rows` to `fill_tables`, a local expert each.
struct Gap {
  int first_row;  // of its padding
  int num_rows;
  int before;  // padding rows of earlier experts
  int used;    // rows with padding, of this expert and earlier ones
};

// From `count_rows` to `fill_tables`.
struct Sizes {
  int num_rows;  // with padding
  int entries;
  int tokens_received;
  int padding;
};

// An exact plan's news for the host, in pinned memory: these words, and then each local expert's
// padded count. Read by `demand` in hybrid_ep/_cuda/planner.py.
enum HostCountsWord : int {
  kTokensWanted,
  kTopKWanted,
  kBadRank,  // the lowest with an id out of range, or -1
  kBadIdLow,
  kBadIdHigh,
  kNumRows,  // with padding
  kTokensReceived,
  kHostCountsWords,
};

// Each word has a value in its low half, and the plan's ticket in its high one. So it vouches for
// itself, and the host need not wait for a fence, which is a trip to its memory and back.
struct HostCounts {
  uint64_t* words;  // null for a static plan
  uint32_t sequence;
};

// The planning region of a window, as byte offsets from the window's start.
struct PlanRegion {
  int64_t summary;        // Summary; read by peers
  int64_t expert_counts;  // int[experts]; read by peers
  int64_t records;        // Record[routes]; read by peers
  int64_t targets;        // Target[routes], of 4 bytes
  int64_t block_counts;   // int[kMaxSortBlocks][experts + 2 * ranks + 2]
  int64_t sizes;          // Sizes
  int64_t peer_routes;    // Source[ranks]
  int64_t marks;          // Mark[ranks][rounds + 1]; read by peers
  int64_t marks_seen;     // Mark[rounds + 1][sources]
  int64_t first_rows;     // int[ranks][nodes][local experts]
  int64_t gaps;           // Gap[local experts]
  int64_t end;

  PlanRegion(int64_t start, int local_ranks, int experts, int64_t routes, int64_t rounds)
      : end(start) {
    summary = take(sizeof(Summary));
    expert_counts = take(sizeof(int) * experts);
    records = take(sizeof(Record) * routes);
    targets = take(sizeof(int) * routes);
    block_counts = take(sizeof(int) * kMaxSortBlocks * (experts + 2 * local_ranks + 2));
    sizes = take(sizeof(Sizes));
    peer_routes = take(sizeof(PeerRoutes) * local_ranks);
    marks = take(sizeof(Mark) * local_ranks * (rounds + 1));
    marks_seen = take(sizeof(Mark) * local_ranks * (rounds + 1));
    first_rows = take(sizeof(int) * experts);
    gaps = take(sizeof(Gap) * (experts / local_ranks));
  }

 private:
  int64_t take(int64_t bytes) {
    const int64_t start = end;
    end += round_up<int64_t>(bytes, 128);
    return start;
  }
};

// What every planning kernel knows.
struct PlanContext {
  char* windows;
  int local_rank;
  int local_ranks;
  int experts;
  int slots_per_token;
  int node;
  int nodes;
  int rounds;  // 0 in one node; these three are `Banks` in hybrid_ep/_layout.py
  int round_tokens;
  int buffer_rows;
  int top_k;
  PlanRegion region;

  __host__ __device__ int local_experts() const { return experts / (local_ranks * nodes); }
  __host__ __device__ bool alone() const { return local_ranks * nodes == 1; }
  __host__ __device__ int span() const { return nodes * round_tokens; }

  template <typename T>
  __host__ __device__ T* at(int of_local_rank, int64_t offset) const {
    return reinterpret_cast<T*>(windows + of_local_rank * kWindowStride + offset);
  }
};

struct PublishParams {
  PlanContext context;
  Routing routing;
  int* routing_indices;  // out, [tokens, width]: the route's element of `routing`, or -1
  int* sources;  // out, [tokens, width]: the slots to sum; `fill_tables` adds this rank's rows
};

struct CountParams {
  PlanContext context;
  RowLayout row_layout;
  int64_t* tokens_per_expert;         // out
  int64_t* padded_tokens_per_expert;  // out
  int* expert_offsets;                // out
  uint64_t* identity;                 // out: the epoch at which the plan was made
  Bounds bounds;                      // out
  bool* overflowed;                   // out, for a static plan
  Misrouting* misrouting;             // likewise
  HostCounts host_counts;             // out
  Counters* counters;
};

// It may be launched before the host knows the sizes. If they pass the space, it does nothing.
struct FillParams {
  PlanContext context;
  RowLayout row_layout;
  int space_for_rows;
  int space_for_tokens;
  int* routing_indices;
  int* sources;
  Item* pulls;       // out, [visits]
  Item* pushes;      // out, [remote visits]
  Origin* origins;   // out, [entries]
  int* row_indices;  // out: each entry's row, then the rows that are padding, then the unused ones
};

// A rank that is alone publishes nothing beforehand, since no barrier follows.
struct SizingParams {
  PublishParams publish;  // only for such a rank
  CountParams count;
};

void publish_routes(const PublishParams& params, const Launcher& launcher);
void count_rows(const SizingParams& params, const Launcher& launcher);
void fill_tables(const FillParams& params, const Launcher& launcher);

// The steps of a static plan that no barrier parts. A small batch takes them in one launch.
struct CompleteParams {
  SizingParams sizing;
  FillParams fill;
};
void complete_plan(const CompleteParams& params, const Launcher& launcher);

void load_plan(const Launcher& launcher);

}  // namespace hybrid_ep
