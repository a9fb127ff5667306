#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "core/fail.h"
#include "runtime/storage/dense_copy.h"
#include "runtime/storage/host_space.h"
#include "shared_runtime.h"

namespace pullback::python {
namespace {

using namespace runtime;
using FieldPointer = std::shared_ptr<Field>;
using Array = nb::ndarray<nb::c_contig, nb::device::cpu>;
using ReadOnlyArray = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

// What a DLPack capsule held. Python checks its device, its type and its strides.
struct Exported {
  explicit Exported(const nb::capsule& capsule) {
    const bool has_flags = PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0;
    nb::ndarray<> writable;
    const bool is_writable = nb::try_cast(capsule, writable, /*convert=*/false);
    if (is_writable) array = nb::ndarray<nb::ro>(writable);
    if (!is_writable && !nb::try_cast(capsule, array, /*convert=*/false))
      throw nb::type_error("its capsule is not DLPack's, or has been used");
    if (has_flags) read_only = !is_writable;
  }

  nb::ndarray<nb::ro> array;
  std::optional<bool> read_only;  // An old capsule cannot say.
};

void require_fit(const Field& field, Plane plane, size_t given, int component = -1) {
  const size_t bytes =
      field.layout().cells() * (component < 0 ? field.layout().components() : 1) * size_of(field.type_on(plane));
  if (given != bytes) fail<InternalError>("{} has {} bytes but the array has {}", field.name(), bytes, given);
}

// Only a kernel's own stores write to it, and the front end refuses those for a read-only array.
template <class Source>
std::shared_ptr<std::byte> memory_of(const Source& array, const std::string& name, Type type) {
  auto* data = const_cast<std::byte*>(static_cast<const std::byte*>(array.data()));
  if (reinterpret_cast<uintptr_t>(data) % size_of(type) != 0)
    fail("{} is not aligned to its elements; pass a copy", name);
  return {data, [array](std::byte*) {}};
}

template <class Source>
std::vector<int64_t> shape_of(const Source& array) {
  return {array.shape_ptr(), array.shape_ptr() + array.ndim()};
}

template <class Source>
FieldPointer borrow_in(std::shared_ptr<MemorySpace> space, const std::string& name, Type type, const Source& array,
                       const std::vector<int64_t>& shape, bool is_fortran, bool exclusive) {
  std::vector<int> nesting(shape.size());
  std::iota(nesting.begin(), nesting.end(), 0);
  if (is_fortran) std::ranges::reverse(nesting);
  auto field =
      std::make_shared<Field>(name, type, compiler::Layout(shape, std::vector<int64_t>(shape.size()), nesting, 1),
                              std::move(space), memory_of(array, name, type), exclusive);
  require_fit(*field, Plane::Primal, array.nbytes());
  return field;
}

// An array in Fortran's order comes as its transpose.
FieldPointer borrow(const std::string& name, Type type, const ReadOnlyArray& array, bool transposed, bool exclusive) {
  std::vector<int64_t> shape = shape_of(array);
  if (transposed) std::ranges::reverse(shape);
  return borrow_in(host_space(), name, type, array, shape, transposed, exclusive);
}

FieldPointer borrow_on_gpu(SharedRuntime& shared, const std::string& name, Type type, const Exported& exported,
                           bool is_fortran, bool exclusive) {
  if (!shared.uses_cuda) fail<InternalError>("{} is on a GPU but kernels run on the CPU", name);
  std::shared_ptr<MemorySpace> space;
  shared.look([&](Session& core) { space = core.device().space(); });
  return borrow_in(std::move(space), name, type, exported.array, shape_of(exported.array), is_fortran, exclusive);
}

template <class Source>
void borrow_gradient(Field& field, const Source& array, bool is_on_host) {
  if (is_on_host != field.space().is_host) fail("{0}.grad must be on the same device as {0}", field.name());
  require_fit(field, Plane::Gradient, array.nbytes());
  field.borrow_gradient(memory_of(array, field.name() + ".grad", field.type_on(Plane::Gradient)));
}

// Where a gradient is computed, seeded or a mixture of both, for the copy of a field. Each box has a range for each
// axis.
using Boxes = std::vector<std::vector<std::pair<int32_t, int32_t>>>;
using GradientMarks = std::tuple<Boxes, Boxes, Boxes>;

Boxes to_ranges(std::span<const Box> boxes) {
  Boxes found;
  for (const Box& box : boxes) {
    auto& ranges = found.emplace_back();
    for (const Box::Side& side : std::span(box.sides).first(box.rank)) ranges.emplace_back(side.begin, side.end);
  }
  return found;
}

Box to_box(const Field& field, const Boxes::value_type& ranges) {
  const Box whole = Box::whole(field.layout());
  Box box = whole;
  if (std::ssize(ranges) != box.rank) fail("a box has {} axes but {} has {}", ranges.size(), field.name(), box.rank);
  std::ranges::transform(ranges, box.sides.begin(), [](auto range) { return Box::Side{range.first, range.second}; });
  if (std::ranges::any_of(ranges, [](auto range) { return range.first >= range.second; }) || !whole.contains(box))
    fail("a box is empty or lies outside {}", field.name());
  return box;
}

GradientMarks gradient_marks(const Field& field) {
  const Field::GradientState& state = field.gradient_state;
  return {to_ranges(state.computed.boxes()), to_ranges(state.seeds), to_ranges(state.mixed.boxes())};
}

void set_gradient_marks(Field& field, const GradientMarks& marks) {
  const auto& [computed, seeds, mixed] = marks;
  Field::GradientState state;
  for (const auto& ranges : computed) state.computed.add(to_box(field, ranges));
  for (const auto& ranges : seeds) state.add_seed(to_box(field, ranges));
  for (const auto& ranges : mixed) state.mixed.add(to_box(field, ranges));
  state.mixed_by = "the program, before the field was copied.";
  field.gradient_state = std::move(state);
}

void bind_exported(nb::module_& module) {
  nb::class_<Exported>(module, "Exported")
      .def(nb::init<const nb::capsule&>())
      .def_ro("read_only", &Exported::read_only)
      .def_prop_ro("address", [](const Exported& self) { return reinterpret_cast<uintptr_t>(self.array.data()); })
      .def_prop_ro("encoding",
                   [](const Exported& self) {
                     const nb::dlpack::dtype type = self.array.dtype();
                     return std::tuple(type.code, type.bits, type.lanes);
                   })
      .def_prop_ro("shape", [](const Exported& self) { return shape_of(self.array); })
      .def_prop_ro("strides", [](const Exported& self) {
        return std::vector<int64_t>(self.array.stride_ptr(), self.array.stride_ptr() + self.array.ndim());
      });
}

// One plane of a field, or one component of that, as Python reads and writes it.
//
// `locate`, `get` and `set` take only the common keys and values. They leave the rest to Python, by giving None or
// false, as they do everything inside a kernel and once the field is gone.
class Elements {
 public:
  Elements() = default;
  Elements(std::shared_ptr<SharedRuntime> runtime, FieldPointer field, Plane plane, int component)
      : runtime_(std::move(runtime)), field_(std::move(field)), plane_(plane), component_(component) {}

  // The plane and the component stay, for a call that is under way.
  void release() {
    runtime_.reset();
    field_.reset();
  }

  nb::object locate(nb::handle key) const {
    const int64_t cell = find(key);
    return cell < 0 ? nb::none() : nb::object(nb::int_(cell));
  }

  nb::object get(nb::handle key) const {
    const int64_t cell = find(key);
    return cell < 0 ? nb::none() : read(cell, 0);
  }

  bool set(nb::handle key, nb::handle value) const {
    if (!field_) return false;
    const bool is_sequence = PyList_CheckExact(value.ptr()) != 0 || PyTuple_CheckExact(value.ptr()) != 0;
    PyObject* const only = value.ptr();
    const std::span<PyObject* const> numbers(is_sequence ? PySequence_Fast_ITEMS(only) : &only,
                                             is_sequence ? PySequence_Fast_GET_SIZE(only) : 1);
    const auto is_number = [](PyObject* each) { return PyFloat_Check(each) != 0 || PyLong_CheckExact(each) != 0; };
    if (std::ssize(numbers) != width() || is_sequence != (width() > 1) || !std::ranges::all_of(numbers, is_number))
      return false;
    const int64_t cell = find(key);
    if (cell >= 0) store(cell, 0, numbers);
    return cell >= 0;
  }

  nb::object read(int64_t cell, int component) const {
    if (!field_) return nb::none();
    const Elements held = *this;
    Scalar value;
    NumberPointer number;
    held.runtime_->look(
        [&](Session& core) { value = core.read(held.field_, plane_, cell, first() + component, &number); });
    const Type type = held.field_->type_on(plane_);
    return number ? to_tracked(value.as_double(type), std::move(number)) : to_python(type, value);
  }

  void write(int64_t cell, int component, const nb::sequence& numbers) const { store(cell, component, numbers); }

  // Raises as `write` would for these, which are not tracked.
  void check(const nb::sequence& numbers) const {
    for (const nb::handle number : numbers) to_element(hold().field_->type_on(plane_), number);
  }

  void fill(const nb::sequence& numbers) const {
    const Values values = convert(numbers);
    if (!values.tracked.empty()) return store(kAllCells, 0, values);
    use([&](Session& core, const FieldPointer& field) {
      core.fill({.field = field,
                 .plane = plane_,
                 .cell = kAllCells,
                 .component = component_,
                 .values = values.scalars,
                 .position = &values.position,
                 .is_literal = values.are_literals});
    });
  }

  void copy_in(const ReadOnlyArray& source) const {
    const compiler::SourcePosition position = is_seeded_again() ? position_of_caller() : compiler::SourcePosition{};
    use([&](Session& core, const FieldPointer& field) {
      require_fit(*field, plane_, source.nbytes(), component_);
      core.write({.field = field,
                  .plane = plane_,
                  .cell = kAllCells,
                  .component = component_,
                  .array = static_cast<const std::byte*>(source.data()),

                  .position = &position});
    });
  }

  // As `Session::note_copy`.
  bool note_copy() const {
    const Elements held = hold();
    bool loses = false;
    held.runtime_->look([&](Session& core) { loses = core.note_copy(held.field_, plane_, component_); });
    return loses;
  }

  void copy_out(const Array& target) const {
    const Elements held = hold();
    held.runtime_->look([&](Session& core) {
      require_fit(*held.field_, plane_, target.nbytes(), component_);
      core.shown(*held.field_, plane_).copy_out(static_cast<std::byte*>(target.data()), component_);
    });
  }

  // These three stay on the device, and do not wait.
  void copy_in_on_gpu(const Exported& source) const {
    use([&](Session& core, const FieldPointer& field) { write_dense(core, field, block_of(*field, source)); });
  }

  void copy_out_on_gpu(const Exported& target) const {
    const Elements held = hold();
    held.runtime_->look([&](Session& core) {
      copy_to_dense(core.shown(*held.field_, plane_), block_of(*held.field_, target), component_);
    });
  }

  void copy_from(const Elements& other) const {
    const Elements source = other.hold();
    use([&](Session& core, const FieldPointer& field) {
      const size_t bytes =
          source.field_->layout().cells() * source.width() * size_of(source.field_->type_on(source.plane_));
      require_fit(*field, plane_, bytes, component_);
      const Block dense = field->space().allocate(bytes, MemorySpace::Contents::Unset);
      copy_to_dense(core.shown(*source.field_, source.plane_), dense, source.component_);
      write_dense(core, field, dense);
    });
  }

 private:
  struct Values {
    std::vector<Scalar> scalars;
    std::vector<NumberPointer> tracked;  // Up to the last that is.
    bool are_literals;
    compiler::SourcePosition position;
  };

  Block block_of(const Field& field, const Exported& exported) const {
    if (field.space().is_host) fail<InternalError>("{} is not on a GPU", field.name());
    require_fit(field, plane_, exported.array.nbytes(), component_);
    return {memory_of(exported.array, "the tensor", field.type_on(plane_)), exported.array.nbytes(),
            /*is_borrowed=*/true};
  }

  void write_dense(Session& core, const FieldPointer& field, const Block& dense) const {
    core.write({.field = field, .plane = plane_, .cell = kAllCells, .component = component_, .dense = &dense});
  }

  int first() const { return std::max(component_, 0); }
  int width() const { return component_ < 0 ? field_->layout().components() : 1; }

  // Another thread may release this at any call of Python, and while we wait for our turn.
  Elements hold() const {
    if (!field_) fail("the field is gone, since ti.init or ti.reset was called");
    return *this;
  }

  template <class Action>
  void use(const Action& action) const {
    const Elements held = hold();
    held.runtime_->use([&](Session& core) { action(core, held.field_); });
  }

  bool is_seeded_again() const { return plane_ == Plane::Gradient && !hold().field_->gradient_state.read.empty(); }

  // What only a few writes need to know is worked out for those alone.
  template <class Numbers>
  Values convert(const Numbers& numbers) const {
    const Elements held = hold();
    const Type type = held.field_->type_on(plane_);
    const Session& session = held.runtime_->session();
    Values values{.are_literals = is_seeded_again() || (session.region() != 0 && !session.tracks())};
    for (const nb::handle number : numbers) {
      Handed handed = held.runtime_->take(number, is_float(type), values.scalars.size(), held.field_->name());
      values.scalars.push_back(to_element(type, handed.plain));
      values.are_literals = values.are_literals && is_literal(number);
      if (!handed.number || handed.number->region != session.region()) continue;
      values.tracked.resize(values.scalars.size());
      values.tracked.back() = std::move(handed.number);
    }
    if (is_seeded_again() || (!values.tracked.empty() && !held.field_->has_gradient()))
      values.position = position_of_caller();
    return values;
  }

  template <class Numbers>
  void store(int64_t cell, int component, const Numbers& numbers) const {
    store(cell, component, convert(numbers));
  }

  void store(int64_t cell, int component, const Values& values) const {
    use([&](Session& core, const FieldPointer& field) {
      for (size_t i = 0; i < values.scalars.size(); ++i) {
        core.write({.field = field,
                    .plane = plane_,
                    .cell = cell,
                    .component = first() + component++,
                    .values = {&values.scalars[i], 1},
                    .number = i < values.tracked.size() ? values.tracked[i] : nullptr,
                    .position = &values.position,
                    .is_literal = values.are_literals});
      }
    });
  }

  int64_t find(nb::handle key) const {
    if (!field_ || is_building()) return -1;
    PyObject* const only = key.ptr();
    const bool is_tuple = PyTuple_CheckExact(only) != 0;
    const std::span<PyObject* const> parts(is_tuple ? PySequence_Fast_ITEMS(only) : &only, is_tuple
                                                                                               ? PyTuple_GET_SIZE(only)
                                                                                           : key.is_none() ? 0
                                                                                                           : 1);
    std::array<int64_t, compiler::kMaxAxes> indices{};
    if (parts.size() > indices.size()) return -1;
    for (size_t axis = 0; axis < parts.size(); ++axis) {
      if (PyIndex_Check(parts[axis]) == 0) return -1;
      indices[axis] = PyNumber_AsSsize_t(parts[axis], nullptr);
      if (indices[axis] != -1 || PyErr_Occurred() == nullptr) continue;
      PyErr_Clear();
      return -1;
    }
    if (!field_) return -1;  // An index may have run Python code.
    runtime_->used = true;
    const std::span<const int64_t> given(indices.data(), parts.size());
    const int64_t cell = field_->locate(given, runtime_->index_checks == compiler::IndexChecks::Axes);
    if (given.size() > 1 && runtime_->index_checks == compiler::IndexChecks::Address) warn_if_stray(given);
    return cell;
  }

  void warn_if_stray(std::span<const int64_t> indices) const {
    const auto is_on = [](int64_t index, const compiler::Layout::Axis& axis) {
      return index >= axis.first && index < int64_t{axis.first} + axis.extent;
    };
    if (std::ranges::equal(indices, field_->layout().axes(), is_on) || !runtime_->strayed.insert(field_->name()).second)
      return;
    warn("an index of " + field_->name() +
         " leaves its axis. As in Taichi, that means another element of the field; "
         "check_out_of_bound=True makes it an error, and False allows it");
  }

  std::shared_ptr<SharedRuntime> runtime_;
  FieldPointer field_;
  Plane plane_ = Plane::Primal;
  int component_ = -1;
};

}  // namespace

void bind_fields(nb::module_& module) {
  bind_exported(module);
  nb::class_<Field>(module, "Field")
      .def_prop_rw("name", &Field::name, &Field::rename)
      .def_rw("stops_gradient", &Field::stops_gradient)
      .def_prop_ro("has_gradient", &Field::has_gradient)
      .def_prop_ro("has_dual", [](Field& self) { return self.find(Plane::Dual) != nullptr; })
      .def_prop_rw("gradient_marks", &gradient_marks, &set_gradient_marks)
      .def_prop_ro(
          "declaration", [](const Field& self) { return self.buffer(); }, nb::rv_policy::move)
      .def("add_gradient", &Field::add_gradient)
      .def("require_plane", [](Field& self, Plane plane) { self.require(plane); })
      .def(
          "borrow_gradient",
          [](Field& self, const ReadOnlyArray& array) { borrow_gradient(self, array, /*is_on_host=*/true); },
          nb::arg().noconvert())
      .def("borrow_gradient_on_gpu",
           [](Field& self, const Exported& exported) { borrow_gradient(self, exported.array, /*is_on_host=*/false); })
      .def("mark_gradient", [](Field& self, bool is_seed) {
        if (is_seed) return self.gradient_state.add_seed(Box::whole(self.layout()));
        self.gradient_state.computed.add(Box::whole(self.layout()));
      });
  module.def("borrow", &borrow, nb::arg(), nb::arg(), nb::arg().noconvert(), nb::arg(), nb::arg());
  module.def("borrow_on_gpu", &borrow_on_gpu);

  nb::class_<Elements>(module, "Elements")
      .def(nb::init<>())
      .def(nb::init<std::shared_ptr<SharedRuntime>, FieldPointer, Plane, int>())
      .def("release", &Elements::release)
      .def("locate", &Elements::locate, nb::arg().none())
      .def("get", &Elements::get, nb::arg().none())
      .def("set", &Elements::set, nb::arg().none(), nb::arg().none())
      .def("read", &Elements::read)
      .def("write", &Elements::write)
      .def("check", &Elements::check)
      .def("fill", &Elements::fill)
      .def("copy_from", &Elements::copy_from)
      .def("copy_in_on_gpu", &Elements::copy_in_on_gpu)
      .def("copy_out_on_gpu", &Elements::copy_out_on_gpu)
      .def("note_copy", &Elements::note_copy)
      .def("copy_in", &Elements::copy_in)
      .def("copy_out", &Elements::copy_out, nb::arg().noconvert());
}

}  // namespace pullback::python
