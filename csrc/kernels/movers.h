// The two row movers. `scatter_rows` copies one row to many, and `sum_rows` reduces many to one.
// One launch makes all of an operation's writes (stage or push) and reads (pull or sum of slots),
// and moves its probs. device/schedule.cuh has the order.
#pragma once

#include "kernels/barrier.h"

namespace hybrid_ep {

// Mirrored by `TYPE_CODES` in hybrid_ep/_core/dtypes.py. Rows have one of the first three types.
enum Type : int { kBfloat16, kFloat16, kFloat32, kFloat64 };

// How tokens are quantised on their way. Mirrored in hybrid_ep/_core/dtypes.py, which describes it.
enum Recipe : int { kNoRecipe, kFp32Scales, kBlockwise, kMxfp8 };

inline bool scales_are_powers(Recipe recipe) { return recipe == kBlockwise || recipe == kMxfp8; }

struct Matrix {
  char* data;     // [rows, pitch]
  int64_t pitch;  // bytes from one row to the next

  __host__ __device__ char* row(int index) const { return data + index * pitch; }
};

// The tokens' side of a move: the caller's tensor, or the rows region of any rank's window.
struct Places {
  Matrix local;
  Matrix windows;  // in local rank 0's window

  __host__ __device__ char* of(const Item& item) const {
    if (item.local_rank == kLocal) return local.row(item.index);
    return windows.row(item.index) + item.local_rank * kWindowStride;
  }
};

// What a mover adds to the statistics, besides its time.
struct CounterUpdate {
  Counters* counters;      // [1]; null to count nothing, not even the time
  History* history;        // [1]; null for a lone rank
  const int* rows;         // [1]: the real rows that a dispatch or a combine's backward pass brings
  const int* routed_rows;  // [1]: and would bring, without balancing
  int calls;
  bool is_forward;  // a dispatch
};

// Which probs move along with a table's rows.
enum ProbStep : int {
  kNoProbs,
  kStageProbs,   // by_token -> this rank's window
  kPullProbs,    // windows and by_token -> by_row
  kPushProbs,    // by_row -> windows
  kReturnProbs,  // this rank's window and by_row -> by_token, with zeros where there is no route
};

// Probs, or their gradients. They are moved as bytes, never rounded.
struct Probs {
  ProbStep step;
  int bytes;       // the size of one prob
  char* by_token;  // [tokens, columns]
  char* by_row;    // [rows]
  char* window;    // [tokens, top_k]: this rank's to stage and return, else local rank 0's
  int64_t pitch;   // internode: bytes from one token's probs to the next token's; else 0
  int tokens;
  int columns;
  int top_k;
  const Range* entries;        // [1]: the part of `origins` and `row_indices` to move
  const int* routing_indices;  // [tokens, top_k]: each route's index in `by_token`, or -1
  const int* sources;          // [tokens, top_k]; null if no route returns from `by_row`
  const int* prob_indices;     // [tokens, top_k]: indices in `window`; null for the identity
  const Origin* origins;       // [entries]
  const int* row_indices;      // [entries]
};

struct Weights {
  void* data;  // [rows], or null
  Type type;

  __host__ __device__ int bytes() const { return type == kFloat64 ? 8 : type == kFloat32 ? 4 : 2; }
};

// The rows that no route fills: padding, and a static plan's unused rows. All get a zero prob.
struct Padding {
  const int* row_indices;  // [bounds[2]]
  const int* bounds;       // [3]: padding is [0] to [1] of `row_indices`, unused rows [1] to [2]
  int count;               // an upper bound; 0 if this launch leaves these rows alone
  bool zero_unused;
};

// A mover's two lists of jobs. Peers read what the writes leave, and the reads need what peers have
// written. A mover that does not signal has only reads, whatever those move.
enum Side : int { kReads, kWrites };

// What the self-test slows a mover down by.
struct Delays {
  int64_t jitter_ns;  // the longest of many random delays
  int64_t stall_ns;   // once, between signalling the middle chunk and reading it
};

// What every mover is given.
struct Mover {
  Table tables[2];  // by Side
  Probs probs[2];
  BarrierParams barrier;
  bool signals;            // it tells the peers of each chunk that it writes, and waits for theirs
  bool pulls_inputs;       // it reads tokens that a peer which has failed may overwrite
  const int* most_tokens;  // [1]: of any rank, which sets the number of chunks
  int known_tokens;        // in its place, if that is null; 0 for one chunk
  int chunk_tokens;        // the fewest that are worth a chunk
  Delays delays;
  Span results[3];  // the caller's, which a failure fills with poison
  CounterUpdate update;

  int64_t most_items() const { return std::max(tables[kReads].count, tables[kWrites].count); }
};

// A few bytes that travel with each token, and go to a matrix of their own.
struct Scales {
  Places from;
  Matrix out[2];  // by Side
  int bytes;      // 0 if there are none
  int alignment;
};

// out[entry] = from[item], for each entry of each item; padding becomes zero.
struct ScatterParams {
  Mover mover;
  Places from;
  Matrix out[2];  // by Side
  int row_bytes;
  Scales scales;
  Padding padding;
};

// to[item] = the sum of its sources, in fp32 and in the table's order. Slots are not weighted.
struct SumParams {
  Mover mover;
  Matrix rows;
  Matrix slots;
  Places to;
  int row_bytes;
  int most_sources;  // of an item
  Type type;
  Weights weights;
};

// The backward pass of a weighted sum: scatters each token times the row's weight, and writes
// dots[entry] = token . rows[entry].
struct WeightedScatterParams {
  ScatterParams scatter;
  Type type;
  Weights weights;
  Matrix rows;
  Weights dots;  // null if not wanted; then `rows` is not read
};

// A scatter that quantises tokens to FP8 on their way. In a window, a quantised token is its e4m3
// values and, from the next multiple of 16 bytes, a word of scales for each block of values.
constexpr int kBlockValues = 128;
struct Fp8ScatterParams {
  ScatterParams scatter;  // `row_bytes` is that of `out[kReads]`
  Type type;              // of the values before quantisation and after dequantisation
  int hidden;             // values in a token
  bool local_is_fp8;      // else a local token is quantised here
  bool dequantises;       // the rows are of `type`; else they are e4m3, with their scales
  Recipe recipe;
};

// A weighted scatter whose tokens travel as FP8. Each is restored to its type before both products.
struct WeightedFp8ScatterParams {
  Fp8ScatterParams fp8;  // which dequantises
  Weights weights;
  Matrix rows;
  Weights dots;  // null if not wanted; then `rows` is not read
};

// The widest access, up to 16 bytes, that suits rows of this size in all these matrices.
inline int common_alignment(int row_bytes, std::initializer_list<Matrix> matrices) {
  uint64_t bits = row_bytes | 16;
  for (const Matrix& matrix : matrices) {
    bits |= reinterpret_cast<uintptr_t>(matrix.data) | matrix.pitch;
  }
  return static_cast<int>(bits & -bits);
}

inline int common_alignment(const ScatterParams& p, Matrix other = {}) {
  return common_alignment(p.row_bytes, {p.from.local, p.from.windows, p.out[0], p.out[1], other});
}

void scatter_rows_tma(const ScatterParams& params, const Launcher& launcher);
void scatter_rows_vectorized(const ScatterParams& params, int alignment, const Launcher& launcher);
void sum_rows_tma(const SumParams& params, const Launcher& launcher);
void sum_rows_vectorized(const SumParams& params, int alignment, const Launcher& launcher);
bool suits_fp8_tma(const Fp8ScatterParams& params, const Launcher& launcher);
void scatter_rows_fp8_tma(const Fp8ScatterParams& params, const Launcher& launcher);
void scatter_rows_fp8_vectorized(const Fp8ScatterParams& params, const Launcher& launcher);
void scatter_rows_weighted(const WeightedScatterParams& params, const Launcher& launcher);
void scatter_rows_weighted_fp8(const WeightedFp8ScatterParams& params, const Launcher& launcher);

inline void scatter_rows(const ScatterParams& p, const Launcher& launcher) {
  const int alignment = common_alignment(p);
  if (launcher.tma && alignment == 16 && p.row_bytes > 0) return scatter_rows_tma(p, launcher);
  scatter_rows_vectorized(p, alignment, launcher);
}

inline void scatter_rows_fp8(const Fp8ScatterParams& p, const Launcher& launcher) {
  if (suits_fp8_tma(p, launcher)) return scatter_rows_fp8_tma(p, launcher);
  scatter_rows_fp8_vectorized(p, launcher);
}

inline void sum_rows(const SumParams& p, const Launcher& launcher) {
  const int alignment = common_alignment(p.row_bytes, {p.rows, p.slots, p.to.local, p.to.windows});
  if (launcher.tma && alignment == 16 && p.row_bytes > 0) return sum_rows_tma(p, launcher);
  sum_rows_vectorized(p, alignment, launcher);
}

// Returns whether the machine code that this GPU runs was built with TMA.
bool load_scatter_tma(const Launcher& launcher);
void load_scatter_fp8_tma(const Launcher& launcher);
void load_scatter_fp8_vectorized(const Launcher& launcher);
void load_scatter_vectorized(const Launcher& launcher);
void load_scatter_weighted(const Launcher& launcher);
void load_scatter_weighted_fp8(const Launcher& launcher);
void load_sum_tma(const Launcher& launcher);
void load_sum_vectorized(const Launcher& launcher);

}  // namespace hybrid_ep
