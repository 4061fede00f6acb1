// What Python passes to the back end. Each struct has the name and the fields' names of a record in
// hybrid_ep/_core/ or _cuda/tables.py, which describes them; bindings/records.h reads them by name.
#pragma once

#include <optional>
#include <variant>

#include "kernels/movers.h"

namespace hybrid_ep {

struct ElementType {
  int code;  // a `Type`, for the types that the kernels compute with
  int itemsize;
  int poison;
};

// A torch.Tensor, or None. A matrix's rows are contiguous; anything else is wholly contiguous.
struct Tensor {
  bool exists = false;
  char* data = nullptr;
  int64_t length = 0;   // of the first dimension
  int64_t columns = 1;  // of a matrix
  int64_t pitch = 0;    // bytes from one row to the next
  ElementType element{};

  explicit operator bool() const { return exists; }
  int row_bytes() const { return static_cast<int>(columns * element.itemsize); }
  Type type() const { return static_cast<Type>(element.code); }
  Matrix matrix(int64_t first_row = 0) const { return {data + first_row * pitch, pitch}; }

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

struct Config {
  int local_rank, local_ranks, node, nodes, num_experts, local_experts, max_tokens, top_k;
  double timeout;

  bool has_peers() const { return local_ranks * nodes > 1; }
};

struct Rounds {
  int most, tokens, span, buffer_rows, widest_pitch;
};

struct WindowSizes {
  int max_tokens, top_k, token_bytes, slots_per_token;
  int64_t routes, start;
  Rounds rounds;
};

struct Round {
  int number, first_token, tokens, own, forwarded, pitch;
  bool last;
};

struct Request {
  int64_t tokens, columns;
  int is_map, pad_multiple, static_rows, expert_capacity, zero_unused;

  bool is_static() const { return static_rows >= 0; }
};

struct TableSpace {
  int64_t rows, tokens;
};

struct Counts {
  Tensor tokens_per_expert, padded_tokens_per_expert, expert_offsets, overflowed;
};

struct Fp8 {
  Tensor row_scales;
};

struct Scaled {
  Tensor scales, row_scales;
};

struct ScaleColumns {
  Tensor row_scales;
};

struct Weighted {
  Tensor weights, saved_rows, dots;
};

struct Payload {
  Tensor x, rows, probs, row_probs;
  std::variant<std::monostate, Fp8, Scaled, ScaleColumns, Weighted> form;
  bool is_forward, in_place;

  template <typename Form>
  const Form* as() const {
    return std::get_if<Form>(&form);
  }
};

struct Reduction {
  Tensor rows, y, weights, row_probs, probs;
};

}  // namespace hybrid_ep
