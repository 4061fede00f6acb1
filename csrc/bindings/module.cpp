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

cudaStream_t as_stream(uintptr_t handle) { return reinterpret_cast<cudaStream_t>(handle); }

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

void bind_operations(py::class_<Backend>& backend) {
  backend
      .def(
          "plan",
          [](Backend& self, uintptr_t stream, uint64_t signature, const WindowLayout& layout,
             const Request& request, const Tensor& routing, const Tensor& memory,
             const TableSpace& space, const Counts& counts, const Allocate& allocate) {
            PlanTables tables(layout, request, memory, space);
            self.plan(as_stream(stream), signature, tables, routing, counts, allocate);
            return tables;
          },
          "stream"_a, "signature"_a, "layout"_a, "request"_a, "routing"_a, "memory"_a, "space"_a,
          "counts"_a, "allocate"_a, kUnlocked)
      .def(
          "dispatch",
          [](Backend& self, uintptr_t stream, uint64_t signature, const PlanTables& tables,
             const Payload& payload) {
            self.dispatch(as_stream(stream), signature, tables, payload);
          },
          "stream"_a, "signature"_a, "tables"_a, "payload"_a, kUnlocked)
      .def(
          "combine",
          [](Backend& self, uintptr_t stream, uint64_t signature, const PlanTables& tables,
             const Reduction& reduction) {
            self.combine(as_stream(stream), signature, tables, reduction);
          },
          "stream"_a, "signature"_a, "tables"_a, "reduction"_a, kUnlocked);
}

void bind_barrier(py::class_<Backend>& backend) {
  const auto with_tables = [&](const char* name, auto step) {
    backend.def(
        name,
        [step](Backend& self, uint64_t signature, Tables tables) {
          (self.*step)(signature, tables.native);
        },
        "signature"_a, "tables"_a, kUnlocked);
  };
  with_tables("ready", &Backend::ready);
  with_tables("write_handshake", &Backend::write_handshake);
  with_tables("check_handshake", &Backend::check_handshake);
  backend.def("wait_done", &Backend::wait_done, "signature"_a, kUnlocked)
      .def(
          "done", [](Backend& self) { self.done(); }, kUnlocked)
      .def("acquire_input", &Backend::acquire_input, "signature"_a, kUnlocked)
      .def("leave", &Backend::leave, "signature"_a, kUnlocked)
      .def("end_operation", &Backend::end_operation, "network_bytes"_a, kUnlocked);
}

void bind_planning(py::class_<Backend>& backend) {
  const py::arg tables("tables");
  backend.def("publish_routes", &Backend::publish_routes, tables, "routing"_a, kUnlocked)
      .def("split_routes", &Backend::split_routes, tables, "routing"_a, "metadata"_a, kUnlocked)
      .def("join_routes", &Backend::join_routes, tables, "sent"_a, "received"_a, "forwarded"_a,
           "round_counts"_a, kUnlocked)
      .def("complete_plan", &Backend::complete_plan, tables, "counts"_a, "allocate"_a, kUnlocked);
}

template <typename Rows>
void bind_mover(py::class_<Backend>& backend, const char* name, const char* rows_name,
                void (Movers::*move)(const Hop&, const Rows&, const Launcher&) const) {
  backend.def(
      name,
      [=](Backend& self, Tables tables, const Rows& rows, std::optional<Round> round, int pitch) {
        const Hop hop = self.movers.hop(*tables.native, rows, round, pitch);
        (self.movers.*move)(hop, rows, self.step(name));
      },
      "tables"_a.none(false), py::arg(rows_name), "this"_a = py::none(), "pitch"_a = 0, kUnlocked);
}

void bind_movers(py::class_<Backend>& backend) {
  bind_mover(backend, "stage", "payload", &Movers::stage);
  bind_mover(backend, "pull", "payload", &Movers::pull);
  bind_mover(backend, "push", "reduction", &Movers::push);
  bind_mover(backend, "sum_slots", "reduction", &Movers::sum_slots);
  bind_mover(backend, "sum_nodes", "reduction", &Movers::sum_nodes);
  backend
      .def(
          "transfer_offsets",
          [](const Backend&, Tables tables, const Round& round, int64_t pitch) {
            const WindowLayout& layout = tables.native->layout;
            return std::pair(
                layout.staged + layout.send_row(round.number) * pitch,
                layout.staged + (layout.receive_row(round.number) + round.own) * pitch);
          },
          "tables"_a.none(false), "this"_a, "pitch"_a)
      .def_readwrite("before_step", &Backend::before_step)
      .def_property(
          "keeps_statistics", [](const Backend& self) { return self.movers.keeps_statistics; },
          [](Backend& self, bool keeps) { self.movers.keeps_statistics = keeps; })
      .def_property(
          "tma", [](const Backend& self) { return self.context.tma(); },
          [](Backend& self, bool tma) { self.context.set_tma(tma); });
}

void bind_backend(py::module_& module) {
  py::class_<Backend> backend(module, "Backend");
  backend
      .def(py::init([](const Config& config, int device, uintptr_t windows, const Tensor& pinned,
                       const Tensor& interrupts, int sms, bool pdl, std::function<void()> on_wait) {
             return new Backend(config, device, reinterpret_cast<char*>(windows), pinned,
                                interrupts, sms, pdl, std::move(on_wait));
           }),
           "config"_a, py::kw_only(), "device"_a, "windows"_a, "pinned"_a, "interrupts"_a, "sms"_a,
           "pdl"_a, "on_wait"_a)
      .def(
          "begin", [](Backend& self, uintptr_t stream) { return self.begin(as_stream(stream)); },
          "stream"_a, kUnlocked)
      .def("end", &Backend::end, kUnlocked)
      .def(
          "is_capturing",
          [](const Backend& self, uintptr_t stream) {
            return self.context.is_capturing(as_stream(stream));
          },
          "stream"_a)
      .def("idle", [](const Backend& self) { return self.context.idle(); })
      .def_property_readonly("was_captured",
                             [](const Backend& self) { return self.context.was_captured(); });
  bind_operations(backend);
  bind_barrier(backend);
  bind_planning(backend);
  bind_movers(backend);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_exception<CudaError>(module, "CudaError", PyExc_OSError);
  // Where Python finds what it reads or sends: in the pinned memory, and in a window.
  module.def("pinned_bytes", &Pinned::bytes, "config"_a);
  module.attr("STATUS_OFFSET") = offsetof(Pinned, status);
  module.attr("MISROUTING_OFFSET") = offsetof(Pinned, misrouting);
  module.attr("COUNTERS_OFFSET") = offsetof(WindowHeader, counters);
  module.attr("HANDSHAKES_OFFSET") = offsetof(WindowHeader, handshakes);
  module.attr("HANDSHAKE_BYTES") = sizeof(Handshake);
  // What Python has too, since it runs without the extension. A test holds the two together.
  module.attr("MAX_LOCAL_RANKS") = kMaxNodeSize;
  module.attr("MAX_NODES") = kMaxNodes;
  module.attr("WINDOW_STRIDE") = kWindowStride;
  module.attr("HEADER_BYTES") = kHeaderBytes;
  module.attr("BLOCK_VALUES") = kBlockValues;
  module.attr("COUNTERS_BYTES") = sizeof(Counters);
  module.attr("STATUS_BYTES") = sizeof(Status);

  bind_memory(module);
  bind_layouts(module);
  bind_backend(module);
}
