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

// A file closes itself if an asynchronous exception keeps it from the caller. A bare descriptor
// would hold the allocation for good.
template <int (Memory::*kCreate)(uint64_t, size_t, bool)>
py::object create_as_file(Memory& self, uint64_t address, size_t bytes, bool shared) {
  const py::object file = py::module_::import("io").attr("FileIO");
  int descriptor;
  {
    const py::gil_scoped_release unlocked;
    descriptor = (self.*kCreate)(address, bytes, shared);
  }
  return shared ? file(descriptor) : py::none();
}

void bind_memory(py::module_& module) {
  py::class_<Memory>(module, "Memory")
      .def(py::init<int>())
      .def_property_readonly("granularity", &Memory::granularity)
      .def("reserve", &Memory::reserve, kUnlocked)
      .def("unreserve", &Memory::unreserve, kUnlocked)
      .def("create", create_as_file<&Memory::create>)
      .def("create_on_host", create_as_file<&Memory::create_on_host>)
      .def("attach", &Memory::attach, kUnlocked)
      .def("create_on_fabric",
           [](Memory& self, uint64_t address, size_t bytes) {
             return unlocked_bytes([&] { return self.create_on_fabric(address, bytes); });
           })
      .def("attach_from_fabric", &Memory::attach_from_fabric, kUnlocked)
      .def("unmap", &Memory::unmap, kUnlocked)
      .def("move", &Memory::move, kUnlocked)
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
      .def_readonly("replica_pitch", &WindowLayout::replica_pitch)
      .def_property_readonly("transfers", &WindowLayout::transfers)
      .def_property_readonly("table_words", &WindowLayout::table_words);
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

void bind_networks(py::module_& module) {
  py::class_<Nccl>(module, "Nccl")
      .def(py::init<const std::string&>(), "path"_a, kUnlocked)
      .def_property_readonly("version", &Nccl::version)
      .def("make_id",
           [](const Nccl& self) { return unlocked_bytes([&] { return self.make_id(); }); });
  py::class_<Communicator, std::shared_ptr<Communicator>>(module, "Communicator")
      .def(py::init<const Nccl&, int, int>(), "nccl"_a, "rank"_a, "ranks"_a)
      .def("join", &Communicator::join, "id"_a, "channels"_a, "host_puts"_a, kUnlocked)
      .def("poll", &Communicator::poll, kUnlocked)
      .def("abort", &Communicator::abort, kUnlocked)
      .def("close", &Communicator::close, kUnlocked);
  py::class_<Network, std::shared_ptr<Network>>(module, "Network");
  py::class_<SendReceive, Network, std::shared_ptr<SendReceive>>(module, "SendReceive")
      .def(py::init<std::shared_ptr<Communicator>, int>(), "communicator"_a, "device"_a)
      .def("try_transfer", &SendReceive::try_transfer, "source"_a, "target"_a, kUnlocked);
  py::class_<Puts, Network, std::shared_ptr<Puts>>(module, "Puts")
      .def_static("open", &Puts::open, "communicator"_a, "device"_a, kUnlocked)
      .def("register_window", &Puts::register_window, "address"_a, "nbytes"_a, kUnlocked)
      .def("deregister_window", &Puts::deregister_window, kUnlocked)
      .def("close", &Puts::close, kUnlocked)
      .def_property_readonly("kind", &Puts::kind);
  py::class_<Program>(module, "Program")
      .def(py::init<std::vector<Step>, int>(), "steps"_a, "rounds"_a);
}

// For a test that plays the network itself: the offsets and sizes of what a round sends to each
// node, and of what it receives. With no pitch, they are those of the plan's metadata.
auto list_parts(const Backend& self, const PlanTables& tables, int round, int64_t pitch) {
  const auto kind = pitch ? Transfers::kDispatch : Transfers::kPlan;
  const Transfers t = self.transfers(kind, tables, round + 1, pitch);
  std::array<std::vector<std::pair<int64_t, int64_t>>, 2> parts;
  for (int node = 0; node < t.nodes; ++node) {
    for (int side : {0, 1}) {
      const Part part = side ? t.target(round, node) : t.source(round, node);
      parts[side].emplace_back(t.offset(part.first_row), node == t.node ? 0 : part.rows * t.pitch);
    }
  }
  return parts;
}

void bind_backend(py::module_& module) {
  const py::arg stream("stream"), signature("signature"), tables("tables"), program("program");
  py::class_<Backend>(module, "Backend")
      .def(py::init<const Config&, int, uintptr_t, const Tensor&, const Tensor&, int,
                    std::function<void()>>(),
           "config"_a, py::kw_only(), "device"_a, "windows"_a, "pinned"_a, "interrupts"_a, "sms"_a,
           "on_wait"_a)
      .def("plan", &Backend::plan, stream, signature, "layout"_a, "request"_a, "routing"_a,
           "memory"_a, "space"_a, "counts"_a, "allocate"_a, kUnlocked)
      .def("dispatch", &Backend::dispatch, stream, signature, tables, "payload"_a, kUnlocked)
      .def("combine", &Backend::combine, stream, signature, tables, "reduction"_a, kUnlocked)
      .def("replicate", &Backend::replicate, stream, signature, tables, "moved"_a, "passes"_a,
           kUnlocked)
      .def("plan_between", &Backend::plan_between, stream, signature, program, tables, "routing"_a,
           "forwarded"_a, "round_counts"_a, "counts"_a, "allocate"_a, kUnlocked)
      .def("dispatch_between", &Backend::dispatch_between, stream, signature, program, tables,
           "payload"_a, "pitch"_a, kUnlocked)
      .def("combine_between", &Backend::combine_between, stream, signature, program, tables,
           "reduction"_a, "pitch"_a, kUnlocked)
      .def("replicate_between", &Backend::replicate_between, stream, signature, program, tables,
           "moved"_a, kUnlocked)
      .def("list_parts", list_parts, tables, "round"_a, "pitch"_a)
      .def("meet", &Backend::meet, stream, signature, kUnlocked)
      .def("acquire_input", &Backend::acquire_input, stream, signature, "is_shared"_a, kUnlocked)
      .def("leave", &Backend::leave, stream, signature, kUnlocked)
      .def_readwrite("network", &Backend::network)
      .def("is_capturing", &Backend::is_capturing, stream)
      .def("idle", &Backend::idle, kUnlocked)
      .def_property_readonly("was_captured", &Backend::was_captured)
      .def_property("tma", &Backend::tma, &Backend::set_tma)
      .def(
          "keep_statistics", [](Backend& self, bool on) { self.node.keeps_statistics = on; },
          "on"_a)
      .def("simulate", [](Backend& self) { self.node.meets = false; })
      .def(
          "stress",
          [](Backend& self, int chunk_bytes, int64_t jitter_ns, int64_t stall_ns) {
            self.node.chunk_bytes = chunk_bytes, self.node.delays = {jitter_ns, stall_ns};
          },
          "chunk_bytes"_a, "jitter_ns"_a = 0, "stall_ns"_a = 0)
      .def_readwrite("before_step", &Backend::before_step);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_exception<CudaError>(module, "CudaError", PyExc_OSError);
  py::register_exception<NcclError>(module, "NcclError", PyExc_RuntimeError);
  module.attr("GIN_VERSION") = Puts::built_with();
  // Where Python finds what it reads or sends: in the pinned memory, and in a window.
  module.def("pinned_bytes", &Pinned::bytes, "config"_a);
  module.attr("STATUS_OFFSET") = offsetof(Pinned, status);
  module.attr("MISROUTING_OFFSET") = offsetof(Pinned, misrouting);
  module.attr("ABORTED_OFFSET") = offsetof(Control, aborted);
  module.attr("COUNTERS_OFFSET") = offsetof(WindowHeader, counters);
  module.attr("HISTORY_OFFSET") = offsetof(WindowHeader, history);
  module.attr("HANDSHAKES_OFFSET") = sizeof(WindowHeader);
  module.attr("REGISTRATION_OFFSET") = offsetof(Control, registration);
  module.attr("HANDSHAKE_BYTES") = sizeof(Handshake);
  // What Python has too, since it runs without the extension. A test holds the two together.
  module.attr("MAX_LOCAL_RANKS") = kMaxNodeSize;
  module.attr("MAX_NODES") = kMaxNodes;
  module.attr("WINDOW_STRIDE") = kWindowStride;
  module.attr("HEADER_BYTES") = kHeaderBytes;
  module.attr("SLICES") = kSlices;
  module.attr("CHUNK_BYTES") = kChunkBytes;
  module.attr("BLOCK_VALUES") = kBlockValues;
  module.attr("REPLICA_PIECE_BYTES") = kReplicaPieceBytes;
  module.attr("MAX_LISTED_EXPERTS") = kMaxListedExperts;
  module.attr("HISTORY_BYTES") = sizeof(History);
  module.attr("COUNTERS_BYTES") = sizeof(Counters);
  module.attr("STATUS_BYTES") = sizeof(Status);

  bind_memory(module);
  bind_layouts(module);
  bind_networks(module);
  bind_backend(module);
}
