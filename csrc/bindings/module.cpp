// hybrid_ep._C, which _C.pyi declares. The arguments' values are checked in
// hybrid_ep/_arguments.py.
#include <pybind11/functional.h>

#include "bindings/records.h"
#include "host/backend.h"
#include "host/memory.h"

namespace py = pybind11;
using namespace hybrid_ep;
using namespace py::literals;

namespace {

// A launch blocks once the device's queue is full, and the watchdog needs the GIL to free it.
constexpr py::call_guard<py::gil_scoped_release> kUnlocked;

// The call may wait for the device, and the watchdog needs the GIL meanwhile.
template <typename Call>
py::bytes unlocked_bytes(Call call) {
  std::string bytes;
  {
    const py::gil_scoped_release unlocked;
    bytes = call();
  }
  return py::bytes(bytes);
}

void bind_memory(py::module_& module) {
  py::class_<Memory>(module, "Memory")
      .def(py::init<int>())
      .def_property_readonly("granularity", &Memory::granularity)
      .def("reserve", &Memory::reserve, kUnlocked)
      .def("unreserve", &Memory::unreserve, kUnlocked)
      .def("create", &Memory::create, kUnlocked)
      .def("create_on_host", &Memory::create_on_host, kUnlocked)
      .def("attach", &Memory::attach, kUnlocked)
      .def("create_on_fabric",
           [](Memory& self, uint64_t address, size_t bytes) {
             return unlocked_bytes([&] { return self.create_on_fabric(address, bytes); });
           })
      .def("attach_from_fabric", &Memory::attach_from_fabric, kUnlocked)
      .def("unmap", &Memory::unmap, kUnlocked)
      .def("write", &Memory::write, kUnlocked)
      .def("read", [](const Memory& self, uint64_t address, size_t bytes) {
        return unlocked_bytes([&] { return self.read(address, bytes); });
      });
}

void bind_layouts(py::module_& module) {
  py::class_<WindowLayout>(module, "WindowLayout")
      .def(py::init<const Config&, const WindowSizes&>(), "config"_a, "sizes"_a)
      .def_readonly("nbytes", &WindowLayout::nbytes)
      .def_readonly("staged", &WindowLayout::staged)
      .def_property_readonly("transfers", &WindowLayout::transfers)
      .def_property_readonly("table_words", &WindowLayout::table_words)
      .def_property_readonly("metadata_bytes", [](const WindowLayout& self) {
        return metadata_bytes(self.sizes.rounds.most, self.sizes.rounds.tokens, self.sizes.top_k);
      });
  py::class_<RequiredSize>(module, "RequiredSize")
      .def_readonly("tokens", &RequiredSize::tokens)
      .def_readonly("top_k", &RequiredSize::top_k)
      .def_readonly("bad_rank", &RequiredSize::bad_rank)
      .def_readonly("bad_id", &RequiredSize::bad_id);
  py::class_<PlanTables>(module, "PlanTables")
      .def(py::init<const WindowLayout&, const Request&, const Tensor&, const TableSpace&>(),
           "layout"_a, "request"_a, "memory"_a, "space"_a)
      .def_readonly("is_filled", &PlanTables::is_filled)
      .def_readonly("num_rows", &PlanTables::num_rows)
      .def_readonly("tokens_received", &PlanTables::tokens_received)
      .def_readonly("split_sizes", &PlanTables::split_sizes)
      .def_readonly("required", &PlanTables::required);
}

template <auto kMove, typename Rows>
void bind_mover(py::class_<Backend>& backend, const char* name, const char* rows_name) {
  const auto move = [name](Backend& self, Tables tables, const Rows& rows,
                           std::optional<Round> round) {
    kMove(make_hop(self.node, *tables.native, rows, round), rows, self.step(name));
  };
  backend.def(name, move, "tables"_a.none(false), py::arg(rows_name), "this"_a = py::none(),
              kUnlocked);
}

std::pair<int64_t, int64_t> transfer_offsets(const Backend&, Tables tables, const Round& round) {
  const WindowLayout& layout = tables.native->layout;
  return {layout.staged + layout.send_row(round.number) * round.pitch,
          layout.staged + (layout.receive_row(round.number) + round.own) * round.pitch};
}

void bind_backend(py::module_& module) {
  const py::arg stream("stream"), signature("signature"), tables("tables");
  py::class_<Backend> backend(module, "Backend");
  backend
      .def(py::init<const Config&, int, uintptr_t, const Tensor&, const Tensor&, int, bool,
                    std::function<void()>>(),
           "config"_a, py::kw_only(), "device"_a, "windows"_a, "pinned"_a, "interrupts"_a, "sms"_a,
           "pdl"_a, "on_wait"_a)
      .def("plan", &Backend::plan, stream, signature, "layout"_a, "request"_a, "routing"_a,
           "memory"_a, "space"_a, "counts"_a, "allocate"_a, kUnlocked)
      .def("dispatch", &Backend::dispatch, stream, signature, tables, "payload"_a, kUnlocked)
      .def("combine", &Backend::combine, stream, signature, tables, "reduction"_a, kUnlocked)
      .def("break_off", &Backend::break_off, stream, signature, kUnlocked)
      .def("is_capturing", &Backend::is_capturing, stream)
      .def("idle", &Backend::idle, kUnlocked)
      .def_property_readonly("was_captured", &Backend::was_captured)
      .def_property("tma", &Backend::tma, &Backend::set_tma)
      .def(
          "keep_statistics", [](Backend& self, bool on) { self.node.keeps_statistics = on; },
          "on"_a)
      .def_readwrite("before_step", &Backend::before_step);

  // The single steps.
  backend.def("begin", &Backend::begin, stream, kUnlocked)
      .def("end", &Backend::end, kUnlocked)
      .def("wait_done", &Backend::wait_done, signature, kUnlocked)
      .def("ready", &Backend::ready, signature, tables, kUnlocked)
      .def("done", &Backend::done, kUnlocked)
      .def("acquire_input", &Backend::acquire_input, signature, kUnlocked)
      .def("leave", &Backend::leave, signature, kUnlocked)
      .def("write_handshake", &Backend::write_handshake, signature, tables, kUnlocked)
      .def("check_handshake", &Backend::check_handshake, signature, tables, kUnlocked)
      .def("end_operation", &Backend::end_operation, "network_bytes"_a, kUnlocked)
      .def("publish_routes", &Backend::publish_routes, tables, "routing"_a, kUnlocked)
      .def("split_routes", &Backend::split_routes, tables, "routing"_a, "metadata"_a, kUnlocked)
      .def("join_routes", &Backend::join_routes, tables, "sent"_a, "received"_a, "forwarded"_a,
           "round_counts"_a, kUnlocked)
      .def("complete_plan", &Backend::complete_plan, tables, "counts"_a, "allocate"_a, kUnlocked)
      .def("transfer_offsets", transfer_offsets, "tables"_a.none(false), "this"_a);
  bind_mover<stage, Payload>(backend, "stage", "payload");
  bind_mover<pull, Payload>(backend, "pull", "payload");
  bind_mover<push, Reduction>(backend, "push", "reduction");
  bind_mover<sum_slots, Reduction>(backend, "sum_slots", "reduction");
  bind_mover<sum_nodes, Reduction>(backend, "sum_nodes", "reduction");
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_exception<CudaError>(module, "CudaError", PyExc_OSError);
  // Where Python finds what it reads or sends: in the pinned memory, and in a window.
  module.def("pinned_bytes", &Pinned::bytes, "config"_a);
  module.attr("STATUS_OFFSET") = offsetof(Pinned, status);
  module.attr("MISROUTING_OFFSET") = offsetof(Pinned, misrouting);
  module.attr("ABORTED_OFFSET") = offsetof(Control, aborted);
  module.attr("COUNTERS_OFFSET") = offsetof(WindowHeader, counters);
  module.attr("HISTORY_OFFSET") = offsetof(WindowHeader, history);
  module.attr("HANDSHAKES_OFFSET") = offsetof(WindowHeader, handshakes);
  module.attr("HANDSHAKE_BYTES") = sizeof(Handshake);
  // What Python has too, since it runs without the extension. A test holds the two together.
  module.attr("MAX_LOCAL_RANKS") = kMaxNodeSize;
  module.attr("MAX_NODES") = kMaxNodes;
  module.attr("WINDOW_STRIDE") = kWindowStride;
  module.attr("HEADER_BYTES") = kHeaderBytes;
  module.attr("BLOCK_VALUES") = kBlockValues;
  module.attr("HISTORY_BYTES") = sizeof(History);
  module.attr("COUNTERS_BYTES") = sizeof(Counters);
  module.attr("STATUS_BYTES") = sizeof(Status);

  bind_memory(module);
  bind_layouts(module);
  bind_backend(module);
}
