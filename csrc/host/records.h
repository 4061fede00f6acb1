// What Python passes to the back end. Each struct has the name and the fields' names of a record in
// hybrid_ep/_core/ or _cuda/tables.py, which describes them; bindings/records.h reads them by name.
#pragma once

#include <optional>
#include <variant>
#include <vector>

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
  int local_rank, local_ranks, node, nodes, num_experts, local_experts, spare_experts, max_tokens,
      top_k;
  double timeout;

  bool has_peers() const { return local_ranks * nodes > 1; }
};

struct Rounds {
  int most, tokens, span, buffer_rows, widest_pitch;
};

struct WindowSizes {
  int max_tokens, top_k, token_bytes, slots_per_token;
  int64_t routes, start, replica_bytes;
  Rounds rounds;
};

enum class Action {
  kMeet,
  kSendHandshake,
  kCheckHandshake,
  kClose,
  kStart,
  kFinish,
  kStage,
  kPull,
  kPushAndSum,
  kSumNodes,
  kSplitRoutes,
  kJoinRoutes,
  kCompletePlan,
  kReplicate
};

struct Step {
  Action action;
  int round;
  bool meets;
};

struct Program {
  std::vector<Step> steps;
  int rounds;
};

struct Request {
  int64_t tokens, columns;
  int is_map, pad_multiple, static_rows, expert_capacity, zero_unused, min_replica_rows;

  bool is_static() const { return static_rows >= 0; }
  bool is_balanced() const { return min_replica_rows >= 0; }
};

struct TableSpace {
  int64_t rows, tokens;
};

struct Counts {
  Tensor tokens_per_expert, padded_tokens_per_expert, expert_offsets, overflowed, expert_ids;
};

struct Fp8 {
  Recipe recipe;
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
  Recipe recipe;
};

struct Payload {
  Tensor x, rows, probs, row_probs;
  std::variant<std::monostate, Fp8, Scaled, ScaleColumns, Weighted> form;
  bool is_forward, in_place;

  template <typename Form>
  const Form* as() const {
    return std::get_if<Form>(&form);
  }

  Recipe recipe() const {
    if (const auto* fp8 = as<Fp8>()) return fp8->recipe;
    if (const auto* weighted = as<Weighted>()) return weighted->recipe;
    return kNoRecipe;
  }
};

struct Reduction {
  Tensor rows, y, weights, row_probs, probs;
};

struct Replication {
  std::vector<uintptr_t> experts;
  int first_expert;
  Tensor replicas;
  bool returns;
  Tensor result;
};

}  // namespace hybrid_ep
