// Reads Python's records and tensors into the structs of host/records.h, each field by its name.
// A tensor is read through its Python methods, so the extension needs no libtorch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <unordered_map>

#include "host/layout.h"

namespace hybrid_ep {

inline pybind11::object owned(PyObject* result) {
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

}  // namespace hybrid_ep

// Looking an attribute up by an interned string is several times faster than by a C string.
#define HYBRID_EP_NAME(name)                                             \
  [] {                                                                   \
    static PyObject* const interned = PyUnicode_InternFromString(#name); \
    return interned;                                                     \
  }()
#define HYBRID_EP_GET(object, name) \
  ::hybrid_ep::owned(PyObject_GetAttr((object).ptr(), HYBRID_EP_NAME(name)))
#define HYBRID_EP_CALL(object, name) \
  ::hybrid_ep::owned(PyObject_CallMethodNoArgs((object).ptr(), HYBRID_EP_NAME(name)))

// Accepts only an instance of the Python class of the same name.
#define RECORD(Type, ...)                                                   \
  template <>                                                               \
  struct type_caster<hybrid_ep::Type> {                                     \
    PYBIND11_TYPE_CASTER(hybrid_ep::Type, const_name(#Type));               \
    bool load(handle source, bool) {                                        \
      if (std::strcmp(Py_TYPE(source.ptr())->tp_name, #Type)) return false; \
      __VA_ARGS__;                                                          \
      return true;                                                          \
    }                                                                       \
  }
#define FIELD(name) value.name = HYBRID_EP_GET(source, name).cast<decltype(value.name)>()

namespace pybind11::detail {

template <>
struct type_caster<hybrid_ep::Recipe> {
  PYBIND11_TYPE_CASTER(hybrid_ep::Recipe, const_name("Recipe"));

  bool load(handle source, bool) {
    value = static_cast<hybrid_ep::Recipe>(source.cast<int>());
    return true;
  }
};

RECORD(ElementType, FIELD(code), FIELD(itemsize), FIELD(poison));

template <>
struct type_caster<hybrid_ep::Tensor> {
  PYBIND11_TYPE_CASTER(hybrid_ep::Tensor, const_name("Tensor | None"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    value.exists = true;
    value.data = static_cast<char*>(PyLong_AsVoidPtr(HYBRID_EP_CALL(source, data_ptr).ptr()));
    value.element = element_type(HYBRID_EP_GET(source, dtype));
    const tuple shape = HYBRID_EP_GET(source, shape);
    value.length = shape.empty() ? 1 : item(shape, 0);
    if (shape.size() == 2) {
      value.columns = item(shape, 1);
      value.pitch = item(HYBRID_EP_CALL(source, stride), 0) * value.element.itemsize;
    }
    return true;
  }

  static int64_t item(const tuple& sizes, int index) { return sizes[index].cast<int64_t>(); }

  // Torch's dtypes are never freed, and the GIL guards the table.
  static hybrid_ep::ElementType element_type(handle dtype) {
    static std::unordered_map<PyObject*, hybrid_ep::ElementType> known;
    if (const auto found = known.find(dtype.ptr()); found != known.end()) return found->second;
    const object types = module_::import("hybrid_ep._core.dtypes").attr("ELEMENT_TYPES");
    const auto element = types[dtype].cast<hybrid_ep::ElementType>();
    return known[dtype.ptr()] = element;
  }
};

// By its name, so that the two lists need not have one order.
template <>
struct type_caster<hybrid_ep::Action> {
  PYBIND11_TYPE_CASTER(hybrid_ep::Action, const_name("Action"));

  bool load(handle source, bool) {
    using A = hybrid_ep::Action;
    static const std::unordered_map<std::string, A> known{{"MEET", A::kMeet},
                                                          {"SEND_HANDSHAKE", A::kSendHandshake},
                                                          {"CHECK_HANDSHAKE", A::kCheckHandshake},
                                                          {"CLOSE", A::kClose},
                                                          {"START", A::kStart},
                                                          {"FINISH", A::kFinish},
                                                          {"STAGE", A::kStage},
                                                          {"PULL", A::kPull},
                                                          {"PUSH_AND_SUM", A::kPushAndSum},
                                                          {"SUM_NODES", A::kSumNodes},
                                                          {"SPLIT_ROUTES", A::kSplitRoutes},
                                                          {"JOIN_ROUTES", A::kJoinRoutes},
                                                          {"COMPLETE_PLAN", A::kCompletePlan},
                                                          {"REPLICATE", A::kReplicate}};
    value = known.at(HYBRID_EP_GET(source, name).cast<std::string>());
    return true;
  }
};

RECORD(Config, FIELD(local_rank), FIELD(local_ranks), FIELD(node), FIELD(nodes), FIELD(num_experts),
       FIELD(local_experts), FIELD(spare_experts), FIELD(max_tokens), FIELD(top_k), FIELD(timeout));
RECORD(Rounds, FIELD(most), FIELD(tokens), FIELD(span), FIELD(buffer_rows), FIELD(widest_pitch));
RECORD(WindowSizes, FIELD(max_tokens), FIELD(top_k), FIELD(token_bytes), FIELD(slots_per_token),
       FIELD(routes), FIELD(start), FIELD(replica_bytes), FIELD(rounds));
RECORD(Step, FIELD(action), FIELD(round), FIELD(meets));
RECORD(Request, FIELD(tokens), FIELD(columns), FIELD(is_map), FIELD(pad_multiple),
       FIELD(static_rows), FIELD(expert_capacity), FIELD(zero_unused), FIELD(min_replica_rows));
RECORD(TableSpace, FIELD(rows), FIELD(tokens));
RECORD(Counts, FIELD(tokens_per_expert), FIELD(padded_tokens_per_expert), FIELD(expert_offsets),
       FIELD(overflowed), FIELD(expert_ids));
RECORD(Fp8, FIELD(recipe), FIELD(row_scales));
RECORD(Scaled, FIELD(scales), FIELD(row_scales));
RECORD(ScaleColumns, FIELD(row_scales));
RECORD(Weighted, FIELD(weights), FIELD(saved_rows), FIELD(dots), FIELD(recipe));
RECORD(Payload, FIELD(x), FIELD(rows), FIELD(probs), FIELD(row_probs), FIELD(form),
       FIELD(is_forward), FIELD(in_place));
RECORD(Reduction, FIELD(rows), FIELD(y), FIELD(weights), FIELD(row_probs), FIELD(probs));
RECORD(Replication, FIELD(experts), FIELD(first_expert), FIELD(replicas), FIELD(returns),
       FIELD(result));

}  // namespace pybind11::detail

#undef FIELD
#undef RECORD
