// Scripts, through which launches take part in PyTorch's transforms and second derivatives.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "deferred.h"
#include "runtime/replay/recorder.h"
#include "runtime/replay/replayer.h"
#include "shared_runtime.h"

namespace pullback::python {
namespace {

using namespace runtime;
using FieldPointer = std::shared_ptr<Field>;
using Arrays = std::vector<FieldPointer>;
// A box as Python has it: a side for each axis of the contents of a port, the components' first.
using Sides = std::vector<std::pair<int32_t, int32_t>>;

Sides sides_of(const Field& field, const Box& box) {
  Sides sides = {{0, field.layout().components()}};
  for (const int axis : field.layout().nesting()) sides.emplace_back(box.sides[axis].begin, box.sides[axis].end);
  return sides;
}

Box box_from(const Field& field, const Sides& sides) {
  Box box = Box::whole(field.layout());
  size_t next = 1;
  for (const int axis : field.layout().nesting()) {
    const auto [begin, end] = sides.at(next++);
    box.sides[axis] = {begin, end};
  }
  return box;
}

struct HeldReplayer {
  explicit HeldReplayer(std::shared_ptr<SharedRuntime> shared) : runtime(std::move(shared)) {
    runtime->look([&](Session& core) { replayer = std::make_unique<Replayer>(core); });
  }

  std::shared_ptr<SharedRuntime> runtime;
  std::unique_ptr<Replayer> replayer;
};

// Python makes, uses and finishes it within a turn.
struct HeldRecorder {
  explicit HeldRecorder(HeldReplayer& held) : runtime(held.runtime) {
    runtime->use([&](Session& core) { recorder = std::make_unique<Recorder>(core, held.replayer->uses); });
  }

  std::shared_ptr<SharedRuntime> runtime;
  std::unique_ptr<Recorder> recorder;
};

void bind_script(nb::module_& module) {
  nb::class_<Port>(module, "Port")
      .def_ro("field", &Port::field)
      .def_ro("carries", &Port::carries)
      .def_ro("reads_first_values", &Port::reads_first_values)
      .def_prop_ro("is_array", [](const Port& self) { return self.field->is_external(); })
      .def_prop_ro("type", [](const Port& self) { return working_type(self.field->type()); })
      .def_prop_ro("cut", [](const Port& self) { return self.cut ? std::optional(*self.cut) : std::nullopt; })
      .def_prop_ro("touched", [](const Port& self) { return sides_of(*self.field, self.touched); })
      .def_prop_ro("written", [](const Port& self) {
        return self.written ? std::optional(sides_of(*self.field, *self.written)) : std::nullopt;
      });
  nb::class_<Script>(module, "Script")
      .def_prop_ro(
          "ports", [](const Script& self) { return self.ports; }, nb::rv_policy::move)
      .def_ro("imported", &Script::imported)
      .def_ro("first_slot", &Script::first_slot)
      .def_ro("end_slot", &Script::end_slot)
      .def_ro("draws", &Script::draws)
      .def_ro("no_replay", &Script::no_replay);
}

void bind_recorder(nb::module_& module) {
  nb::class_<CellCopies>(module, "CellCopies").def(nb::new_([] { return std::make_shared<CellCopies>(); }));
  nb::class_<HeldRecorder>(module, "Recorder")
      .def(nb::init<HeldReplayer&>())
      .def("expect_variation", [](HeldRecorder& self) { self.recorder->expect_variation(); })
      .def("pass_tangents", [](HeldRecorder& self, bool passes) { self.recorder->passes_tangents = passes; })
      .def("refuse_replay", [](HeldRecorder& self, const std::string& why) { self.recorder->refuse_replay(why); })
      .def("note_look",
           [](HeldRecorder& self, nb::handle tracked) {
             const Handed handed = self.runtime->take(tracked, /*is_float=*/true, 0, "a comparison");
             self.recorder->note_look(handed.number, nb::cast<double>(handed.plain));
           })
      .def(
          "begin_segment",
          [](HeldRecorder& self, std::optional<size_t> memory_limit) {
            self.runtime->use([&](Session& core) {
              core.begin_tape(nullptr,
                              {.retain_grad = false, .memory_limit = memory_limit, .host_writes_inputs = false});
            });
          },
          nb::arg().none())
      .def("end_segment",
           [](HeldRecorder& self, ArrayCopies unchanged) {
             std::pair<std::shared_ptr<DeferredTape>, std::shared_ptr<Script>> ended;
             self.runtime->use([&](Session& core) {
               ended.first = core.defer_tape();
               ended.second = self.recorder->cut(unchanged);
               ended.first->let_go_of_arrays(unchanged);
             });
             return ended;
           })
      .def("finish", [](HeldRecorder& self) { self.recorder.reset(); });
}

void bind_replayer(nb::module_& module) {
  nb::enum_<Derivative>(module, "Derivative")
      .value("reverse", Derivative::Reverse)
      .value("forward", Derivative::Forward);
  nb::class_<HeldReplayer>(module, "Replayer")
      .def(nb::init<std::shared_ptr<SharedRuntime>>())
      .def(
          "run",
          [](HeldReplayer& self, const Script& script, std::vector<Derivative> derivatives, uint64_t draw_offset,
             bool may_differ, std::optional<size_t> memory_limit, const Arrays& inputs, const Arrays& outputs) {
            const Replayer::Request request{std::move(derivatives), draw_offset, may_differ, memory_limit};
            self.runtime->use([&](Session&) { self.replayer->run(script, request, inputs, outputs); });
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none())
      .def("recall",
           [](HeldReplayer& self, const Port& port, Field& array) {
             self.runtime->use(
                 [&](Session&) { copy_to_array(port.first_values->recall(port.touched), *port.field, array); });
           })
      .def("load",
           [](HeldReplayer& self, const Field& field, const Sides& sides, Field& array) {
             self.runtime->use(
                 [&](Session&) { copy_to_array(CellCopy::of(field, box_from(field, sides)), field, array); });
           })
      .def("store",
           [](HeldReplayer& self, Field& field, const Sides& sides, const Field& array) {
             self.runtime->use([&](Session&) {
               field.prepare_to_change();
               copy_from_array(array, field, field.memory(), box_from(field, sides));
             });
           })
      .def("as_adjoints",
           [](HeldReplayer& self, const FieldPointer& field, const Sides& sides, const Field& array,
              HeldAdjoints& adjoints) {
             self.runtime->use([&](Session&) {
               const Field& gradient = field->require(Plane::Gradient);
               const Block& plane = adjoints.planes[field] = gradient.allocate_alike(MemorySpace::Contents::Zeros);
               copy_from_array(array, gradient, plane, box_from(*field, sides));
             });
           })
      .def("take_over", [](HeldReplayer& self, Field& array) {
        const Box whole = Box::whole(array.layout());
        self.runtime->use([&](Session&) { array.memory() = CellCopy::of(array, whole).contents; });
      });
}

}  // namespace

void bind_replay(nb::module_& module) {
  bind_script(module);
  bind_replayer(module);
  bind_recorder(module);
}

}  // namespace pullback::python
