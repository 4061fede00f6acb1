// The two row movers. `scatter_rows` copies one row to many, and `sum_rows` adds many into one.
// With different tables they stage, pull, push and sum slots. Probs ride along in the same launch.
#pragma once

#include "counters.h"
#include "host/launch.h"
#include "tables.h"

namespace hybrid_ep {

// Mirrored by `TYPE_CODES` in hybrid_ep/_types.py. Rows are one of the first three.
enum Type : int { kBfloat16, kFloat16, kFloat32, kFloat64 };

struct Matrix {
  char* data;
  int64_t pitch;  // bytes from one row to the next

  __host__ __device__ char* row(int index) const { return data + index * pitch; }
};

// The tokens' side of a move: the caller's tensor, or the rows region of any rank's window.
struct Places {
  Matrix local;
  Matrix windows;  // in rank 0's window

  __host__ __device__ char* of(const Item& item) const {
    if (item.local_rank == kLocal) return local.row(item.index);
    return windows.row(item.index) + item.local_rank * kWindowStride;
  }
};

// What a mover adds to the statistics, besides its time.
struct CounterUpdate {
  Counters* counters;  // null for nothing at all
  int calls;
  const int* rows_received;  // or null
};

// After a failed barrier, a mover fills the caller's results with poison and moves nothing.
struct FailureCheck {
  const uint32_t* failed;  // null if there is no peer to fail
  Span rows;
  Span scalars;
  CounterUpdate update;
};

// Mirrored in hybrid_ep/_cuda/structs.py.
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
  int bytes;       // of one element
  char* by_token;  // [tokens, columns]
  char* by_row;    // [rows]
  char* window;    // the scalars region: this rank's to stage and return, else rank 0's
  int64_t pitch;   // in a bank, bytes from one token's probs to the next's; else 0
  int tokens;
  int columns;
  int top_k;
  const Range* entries;  // of `origins` and `rows`
  const int* routing_indices;
  const int* sources;       // null if no route returns from `by_row`
  const int* prob_indices;  // each route's place in the window; null if that is its own number
  const Origin* origins;
  const int* row_indices;
};

struct Weights {
  void* data;  // [rows], or null
  Type type;
};

// The rows that no route fills. All get a zero prob.
struct Padding {
  const int* row_indices;
  const int* bounds;  // in `rows`: the start of the padding, that of the unused rows, and their end
  int count;          // a bound; 0 if this launch leaves them alone
  bool zero_unused;
};

// out[entry] = from[item], for each entry of each item; padding becomes zero.
struct ScatterParams {
  Table table;
  Places from;
  Matrix out;
  int row_bytes;
  Padding padding;
  Probs probs;
  FailureCheck check;
};

// to[item] = the sum of its terms, in fp32 and in the table's order. Weights apply to rows only.
struct SumParams {
  Table table;
  Matrix rows;
  Matrix slots;
  Places to;
  int row_bytes;
  Type type;
  Weights weights;
  Probs probs;
  FailureCheck check;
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

// A scatter of tokens that are quantised on their way. In a window, a quantised token is its e4m3
// values and, from the next multiple of 16 bytes, an fp32 scale for each block of them.
constexpr int kBlockValues = 128;
struct Fp8ScatterParams {
  ScatterParams scatter;  // `row_bytes` is that of `out`
  Type type;              // of values before they are quantised, and after they are restored
  int hidden;             // values in a token
  bool local_is_fp8;      // else a local token is quantised here
  bool dequantises;       // `out` is of `type`; else of e4m3, with these scales:
  Matrix scales;
  Span scales_span;
};

// The widest access, up to 16 bytes, that suits rows of this size in all these matrices.
inline int common_alignment(int row_bytes, std::initializer_list<Matrix> matrices) {
  uint64_t bits = row_bytes | 16;
  for (const Matrix& matrix : matrices) {
    bits |= reinterpret_cast<uintptr_t>(matrix.data) | matrix.pitch;
  }
  return static_cast<int>(bits & -bits);
}

void scatter_rows_tma(const ScatterParams& params, const Launcher& launcher);
void scatter_rows_vectorized(const ScatterParams& params, int alignment, const Launcher& launcher);
void sum_rows_tma(const SumParams& params, const Launcher& launcher);
void sum_rows_vectorized(const SumParams& params, int alignment, const Launcher& launcher);
bool suits_fp8_tma(const Fp8ScatterParams& params, const Launcher& launcher);
void scatter_rows_fp8_tma(const Fp8ScatterParams& params, const Launcher& launcher);
void scatter_rows_fp8_vectorized(const Fp8ScatterParams& params, const Launcher& launcher);
void scatter_rows_weighted(const WeightedScatterParams& params, const Launcher& launcher);

inline void scatter_rows(const ScatterParams& p, const Launcher& launcher) {
  const int alignment = common_alignment(p.row_bytes, {p.from.local, p.from.windows, p.out});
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

// Returns whether the code that this card runs was built with bulk copies.
bool load_scatter_tma(const Launcher& launcher);
void load_scatter_fp8_tma(const Launcher& launcher);
void load_scatter_fp8_vectorized(const Launcher& launcher);
void load_scatter_vectorized(const Launcher& launcher);
void load_scatter_weighted(const Launcher& launcher);
void load_sum_tma(const Launcher& launcher);
void load_sum_vectorized(const Launcher& launcher);

}  // namespace hybrid_ep
