// hybrid_ep._C. Takes addresses and sizes, never tensors, and checks nothing: see _C.pyi for the
// arguments, and hybrid_ep/_arguments.py for the checks.
#include <pybind11/pybind11.h>

#include "host/interrupts.h"
#include "host/memory.h"
#include "host/queue.h"
#include "kernels/barrier.h"
#include "kernels/movers.h"
#include "kernels/plan_internode.h"

namespace py = pybind11;
using namespace hybrid_ep;

namespace {

// Reads a Python tuple's items, in order, as the fields of a struct. Braced lists are evaluated
// left to right, so `Matrix{next, next}` takes the first item and then the second.
class Fields {
 public:
  explicit Fields(const py::tuple& tuple) : tuple_(tuple) {}

  template <typename T, typename = std::enable_if_t<std::is_scalar_v<T>>>
  operator T() {
    PyObject* const item = PyTuple_GetItem(tuple_.ptr(), index_++);
    if (!item) throw py::error_already_set();
    const long long value = PyLong_AsLongLong(item);
    if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
    if constexpr (std::is_pointer_v<T>) {
      return reinterpret_cast<T>(value);
    } else {
      return static_cast<T>(value);
    }
  }

 private:
  const py::tuple& tuple_;
  Py_ssize_t index_ = 0;
};

using Tuple = const py::tuple&;

Matrix matrix(Tuple tuple) {
  Fields next(tuple);
  return {next, next};
}

Table table(Tuple tuple) {
  Fields next(tuple);
  return {next, next, next, next, next};
}

Weights weights(Tuple tuple) {
  Fields next(tuple);
  return {next, next};
}

FailureCheck guard(Tuple tuple) {
  Fields next(tuple);
  return {next, {next, next, next}, {next, next, next}, {next, next, next}};
}

Probs probs(Tuple tuple) {
  if (tuple.empty()) return {};
  Fields next(tuple);
  return {next, next, next, next, next, next, next, next, next, next, next, next, next, next, next};
}

BarrierParams barrier(Tuple tuple, uint64_t signature, uint64_t plan) {
  Fields next(tuple);
  return {next, next, next, signature, reinterpret_cast<const uint64_t*>(plan),
          next, next, next, next};
}

Routing routing(Tuple tuple) {
  Fields next(tuple);
  return {next, next, next, next, next, next, next};
}

RoutingMetadata letters(Tuple tuple) {
  Fields next(tuple);
  return {next, next};
}

PublishParams publish(const PlanContext& context, Tuple source, Tuple fields) {
  if (source.empty()) return {context, {}, nullptr, nullptr};
  Fields next(fields);
  return {context, routing(source), next, next};
}

CountParams count(const PlanContext& context, Tuple fields) {
  Fields next(fields);
  return {context, {next, next, next}, next, next, next, next, {next, next, next, next}, next,
          next,    {next, next},       next};
}

FillParams fill(const PlanContext& context, Tuple fields) {
  Fields next(fields);
  return {context, {next, next, next}, next, next, next, next, next, next, next, next};
}

// A launch blocks once the device's queue is full, and the watchdog needs the GIL to free it.
template <typename Params>
void launch(Queue& queue, void (*launcher)(const Params&, const Launcher&),
            const std::common_type_t<Params>& params) {
  const py::gil_scoped_release unlocked;
  queue.recorded = false;
  launcher(params, queue.launcher);
}

ScatterParams scatter(Tuple work, Tuple local, Tuple windows, Tuple out, int row_bytes,
                      Tuple padding, Tuple side, Tuple results) {
  Fields next(padding);
  return {table(work),   {matrix(local), matrix(windows)}, matrix(out),
          row_bytes,     {next, next, next, next},         probs(side),
          guard(results)};
}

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
  const auto unlocked = py::call_guard<py::gil_scoped_release>();
  py::class_<Memory>(module, "Memory")
      .def(py::init<int>())
      .def_property_readonly("granularity", &Memory::granularity)
      .def("reserve", &Memory::reserve, unlocked)
      .def("unreserve", &Memory::unreserve, unlocked)
      .def("create", &Memory::create, unlocked)
      .def("create_on_host", &Memory::create_on_host, unlocked)
      .def("attach", &Memory::attach, unlocked)
      .def("create_on_fabric",
           [](Memory& self, uint64_t address, size_t bytes) {
             return unlocked_bytes([&] { return self.create_on_fabric(address, bytes); });
           })
      .def("attach_from_fabric", &Memory::attach_from_fabric, unlocked)
      .def("unmap", &Memory::unmap, unlocked)
      .def("write", &Memory::write, unlocked)
      .def("read", [](const Memory& self, uint64_t address, size_t bytes) {
        return unlocked_bytes([&] { return self.read(address, bytes); });
      });
}

void bind_barrier(py::class_<Queue>& queue) {
  const auto step = [](auto launcher) {
    return [launcher](Queue& self, Tuple setup, uint64_t signature, uint64_t plan) {
      launch(self, launcher, barrier(setup, signature, plan));
    };
  };
  const auto with_notes = [](auto launcher) {
    return [launcher](Queue& self, Tuple setup, uint64_t signature, uint64_t plan, uint64_t notes) {
      launch(self, launcher,
             {barrier(setup, signature, plan), reinterpret_cast<Handshake*>(notes)});
    };
  };
  queue.def("wait_done", step(wait_done))
      .def("ready", step(ready))
      .def("lend", step(acquire_input));
  queue.def("done", [](Queue& self, Tuple setup, uint64_t signature, Tuple spans) {
    Fields next(spans);
    launch(self, done, {barrier(setup, signature, 0), {next, next, next}, {next, next, next}});
  });
  queue.def("leave", step(leave)).def("rest", [](Queue& self, Tuple setup, int64_t network_bytes) {
    launch(self, end_operation, {barrier(setup, 0, 0), network_bytes});
  });
  queue.def("write_notes", with_notes(write_handshake))
      .def("compare_notes", with_notes(check_handshake));
}

void bind_rail_planning(py::module_& module, py::class_<Queue>& queue) {
  module.def("letter_bytes", metadata_bytes);
  queue
      .def("split_routes",
           [](Queue& self, const PlanContext& context, Tuple source, Tuple out, Tuple fields) {
             Fields next(fields);
             launch(self, split_routes,
                    {context, routing(source), letters(out), next, next, next, next});
           })
      .def("join_routes",
           [](Queue& self, const PlanContext& context, Tuple sent, Tuple received, Tuple fields) {
             Fields next(fields);
             launch(self, join_routes,
                    {context, letters(sent), letters(received), next, next, next});
           })
      .def("mark_rounds",
           [](Queue& self, const PlanContext& context, Tuple received, int width, bool is_static) {
             launch(self, mark_rounds, {context, letters(received), width, is_static});
           });
}

void bind_planning(py::module_& module, py::class_<Queue>& queue) {
  module.def("planning_bytes", [](int ranks, int experts, int64_t routes, int rounds) {
    return PlanRegion(0, ranks, experts, routes, rounds).end;
  });
  py::class_<PlanContext>(module, "PlanContext").def(py::init([](Tuple fields, Tuple region) {
    Fields next(fields), size(region);
    const PlanRegion parts{size, size, size, size, size};
    return PlanContext{next, next, next, next, next, next, next, next, next, next, next, parts};
  }));
  queue
      .def("publish_routes",
           [](Queue& self, const PlanContext& context, Tuple source, Tuple fields) {
             launch(self, publish_routes, publish(context, source, fields));
           })
      .def("count_rows",
           [](Queue& self, const PlanContext& context, Tuple source, Tuple published,
              Tuple counted) {
             launch(self, count_rows,
                    {publish(context, source, published), count(context, counted)});
           })
      .def("fill_tables", [](Queue& self, const PlanContext& context,
                             Tuple fields) { launch(self, fill_tables, fill(context, fields)); })
      .def("complete_plan",
           [](Queue& self, const PlanContext& context, Tuple source, Tuple published, Tuple counted,
              Tuple filled) {
             launch(self, complete_plan,
                    {{publish(context, source, published), count(context, counted)},
                     fill(context, filled)});
           })
      .def(
          "await_news",
          [](Queue& self, uint64_t address, uint32_t ticket, int words, uint64_t failure) {
            return self.await({reinterpret_cast<uint64_t*>(address), ticket}, words,
                              &reinterpret_cast<const Status*>(failure)->failure);
          },
          py::call_guard<py::gil_scoped_release>());
}

void bind_movers(py::class_<Queue>& queue) {
  queue
      .def("scatter_rows",
           [](Queue& self, Tuple work, Tuple local, Tuple windows, Tuple out, int row_bytes,
              Tuple padding, Tuple side, Tuple results) {
             launch(self, scatter_rows,
                    scatter(work, local, windows, out, row_bytes, padding, side, results));
           })
      .def("scatter_rows_fp8",
           [](Queue& self, Tuple work, Tuple local, Tuple windows, Tuple out, int row_bytes,
              Tuple padding, Tuple side, Tuple results, Tuple fields) {
             Fields next(fields);
             launch(self, scatter_rows_fp8,
                    {scatter(work, local, windows, out, row_bytes, padding, side, results),
                     next,
                     next,
                     next,
                     next,
                     {next, next},
                     {next, next, next}});
           })
      .def("scatter_rows_weighted",
           [](Queue& self, Tuple work, Tuple local, Tuple windows, Tuple out, int row_bytes,
              Tuple padding, Tuple results, int type, Tuple factors, Tuple rows, Tuple dots) {
             launch(self, scatter_rows_weighted,
                    {scatter(work, local, windows, out, row_bytes, padding, py::tuple(), results),
                     static_cast<Type>(type), weights(factors), matrix(rows), weights(dots)});
           })
      .def("sum_rows",
           [](Queue& self, Tuple work, Tuple rows, Tuple slots, Tuple local, Tuple windows,
              int row_bytes, int type, Tuple factors, Tuple side, Tuple results) {
             launch(self, sum_rows,
                    {table(work),
                     matrix(rows),
                     matrix(slots),
                     {matrix(local), matrix(windows)},
                     row_bytes,
                     static_cast<Type>(type),
                     weights(factors),
                     probs(side),
                     guard(results)});
           });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_exception<CudaError>(module, "CudaError", PyExc_OSError);
  // What Python mirrors, so that a test can hold the two sides together.
  module.attr("MAX_NODE_SIZE") = kMaxNodeSize;
  module.attr("MAX_NODES") = kMaxNodes;
  module.attr("NOTE_BYTES") = sizeof(Handshake);
  module.attr("WINDOW_STRIDE") = kWindowStride;
  module.attr("CONTROL_BYTES") = sizeof(Control);
  module.attr("FAILED_OFFSET") = offsetof(Control, failed);
  module.attr("COUNTERS_BYTES") = sizeof(Counters);
  module.attr("FAILURE_BYTES") = sizeof(Status);
  module.attr("BLOCK_VALUES") = kBlockValues;
  module.attr("NEWS_WORDS") = int{kHostCountsWords};

  module.def("count_interrupts", count_interrupts);
  bind_memory(module);
  py::class_<Queue> queue(module, "Queue");
  queue.def(py::init<int, int, bool>())
      .def("begin", &Queue::begin, py::call_guard<py::gil_scoped_release>())
      .def("end", &Queue::end, py::call_guard<py::gil_scoped_release>())
      .def("idle", &Queue::idle)
      .def_readonly("was_captured", &Queue::was_captured)
      .def_property(
          "bulk", [](const Queue& self) { return self.launcher.tma; },
          [](Queue& self, bool bulk) { self.launcher.tma = bulk && self.has_bulk; });
  bind_barrier(queue);
  bind_planning(module, queue);
  bind_rail_planning(module, queue);
  bind_movers(queue);
}
