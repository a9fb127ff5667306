#include "guards.h"

#include <nanobind/stl/vector.h>
#include <structmember.h>

#include <bit>

#include "shared_runtime.h"

namespace pullback::python {
namespace {

PyObject** referent_of(nb::handle watch) { return &reinterpret_cast<PyWeakReference*>(watch.ptr())->wr_object; }
bool is_gone(nb::handle watch) { return *referent_of(watch) == Py_None; }

Py_ssize_t index_in(PyObject* sequence, Py_ssize_t index) { return index < 0 ? index + Py_SIZE(sequence) : index; }

PyObject** slot_of(PyObject* object, Py_ssize_t offset) {
  return reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset);
}

PyCellObject* cell_of(PyObject* function, Py_ssize_t index) {
  return reinterpret_cast<PyCellObject*>(PyTuple_GET_ITEM(PyFunction_GET_CLOSURE(function), index));
}

PyTypeObject* class_of(PyObject* object) {
  return PyType_Check(object) ? reinterpret_cast<PyTypeObject*>(object) : Py_TYPE(object);
}

// A value that cannot be read is absent: translating the kernel again reports why, with its line.
PyObject* or_absent(PyObject* value) {
  if (value != nullptr) return value;
  if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  PyErr_Clear();
  return nullptr;
}

template <class Action>
auto running_python(const Action& action) {
  try {
    return action();
  } catch (...) {
    sleep_for_good();
  }
}

bool is_equal(PyObject* value, PyObject* constant) {
  if (value == constant) return true;
  // By bits, since zeros of two signs give different code, and NaN equals nothing.
  if (PyFloat_Check(value) && PyFloat_Check(constant))
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(value)) == std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(constant));
  if (Py_TYPE(value) != Py_TYPE(constant)) return false;
  const nb::object answer =
      nb::steal(or_absent(running_python([&] { return PyObject_RichCompare(value, constant, Py_EQ); })));
  return answer.is_valid() && PyObject_IsTrue(answer.ptr()) == 1;
}

}  // namespace

void Guards::add(int holder, Read read, nb::handle key, Test test, nb::handle expected, nb::handle watch) {
  Guard guard{.read = read, .test = test, .holder = holder};
  if (read == Read::Element || read == Read::Cell) {
    guard.number = nb::cast<Py_ssize_t>(key);
  } else if (read == Read::Slot) {
    guard.number = reinterpret_cast<PyMemberDescrObject*>(key.ptr())->d_member->offset;
  } else {
    guard.key = nb::borrow(key);
  }
  if (test == Test::OfLength || test == Test::Alias) {
    guard.expected_number = nb::cast<Py_ssize_t>(expected);
  } else {
    guard.expected = expected.ptr();
  }
  if (test == Test::Equal) guard.constant = nb::borrow(expected);
  if (!watch.is_none()) guard.watch = nb::borrow(watch);
  runs_python_ |= read >= Read::Attribute;
  guards_.push_back(std::move(guard));
}

// Gives a new reference, or null. The holder's own guard has checked its type.
PyObject* Guards::fetch(const Guard& guard, PyObject* holder) {
  PyObject* const key = guard.key.ptr();
  switch (guard.read) {
    case Read::Root: return Py_NewRef(guard.expected);
    case Read::Entry: return Py_XNewRef(or_absent(PyDict_GetItemWithError(holder, key)));
    case Read::Element: {
      const Py_ssize_t index = index_in(holder, guard.number);
      return index >= 0 && index < Py_SIZE(holder) ? Py_NewRef(PySequence_Fast_ITEMS(holder)[index]) : nullptr;
    }
    case Read::Slot: return Py_XNewRef(*slot_of(holder, guard.number));
    case Read::Cell: return Py_XNewRef(cell_of(holder, guard.number)->ob_ref);
    case Read::Globals: return Py_NewRef(PyFunction_GET_GLOBALS(holder));
    case Read::Dict: return or_absent(PyObject_GenericGetDict(holder, nullptr));
    case Read::Inherited: return Py_XNewRef(_PyType_Lookup(class_of(holder), key));
    case Read::Holder: return Py_NewRef(holder);
    case Read::Attribute: return or_absent(running_python([&] { return PyObject_GetAttr(holder, key); }));
    case Read::Item: return or_absent(running_python([&] { return PyObject_GetItem(holder, key); }));
    case Read::Call: return or_absent(running_python([&] { return PyObject_CallOneArg(key, holder); }));
  }
  return nullptr;
}

bool Guards::passes(const Guard& guard, PyObject* value, std::span<const nb::object> values) {
  if (value == nullptr) return guard.test == Test::Absent;
  switch (guard.test) {
    case Test::Present: return true;
    case Test::Absent: return false;
    case Test::Equal: return is_equal(value, guard.expected);
    case Test::Identical: return value == guard.expected && !is_gone(guard.watch);
    case Test::OfType: return reinterpret_cast<PyObject*>(Py_TYPE(value)) == guard.expected && !is_gone(guard.watch);
    case Test::OfLength: return Py_SIZE(value) == guard.expected_number;
    case Test::Alias: return value == values[guard.expected_number].ptr();
  }
  return false;
}

// `value` has passed.
void Guards::note(Footprint& footprint, Guard& guard, PyObject* holder, PyObject* value) {
  switch (guard.read) {
    case Read::Entry: footprint.note_entry(holder, guard.key, value, guard.number); break;
    case Read::Element: footprint.note_element(holder, index_in(holder, guard.number)); break;
    case Read::Slot: footprint.note(slot_of(holder, guard.number)); break;
    case Read::Cell: footprint.note(&cell_of(holder, guard.number)->ob_ref); break;
    case Read::Dict: footprint.note_dict_of(holder); break;
    case Read::Inherited: footprint.note_class(class_of(holder)); break;
    default: break;
  }
  if (guard.watch.is_valid()) footprint.note(referent_of(guard.watch));
  if (guard.test == Test::OfType) footprint.note(&value->ob_type);
  if (guard.test == Test::OfLength) footprint.note_length(value);
  if (guard.test == Test::Equal) {
    // Or another number could come to have its address.
    guard.constant = nb::borrow(value);
    guard.expected = value;
  }
}

bool Guards::check(std::vector<int>* failed) {
  // They are owned, since a property may drop any of them. One that is not reached or that fails is null.
  std::vector<nb::object> values(guards_.size());
  const auto holder_of = [&](const Guard& guard) {
    return guard.read == Read::Root ? nullptr : values[guard.holder].ptr();
  };
  const auto is_reached = [&](const Guard& guard) {
    return guard.read == Read::Root ? !is_gone(guard.watch) : holder_of(guard) != nullptr;
  };
  for (size_t i = 0; i < guards_.size(); ++i) {
    if (!is_reached(guards_[i])) continue;
    values[i] = nb::steal(fetch(guards_[i], holder_of(guards_[i])));
    if (passes(guards_[i], values[i].ptr(), values)) continue;
    if (failed == nullptr) return false;
    failed->push_back(static_cast<int>(i));
    values[i].reset();
  }
  if (failed != nullptr || runs_python_) return true;
  footprint_.restart();
  for (size_t i = 0; i < guards_.size(); ++i) {
    if (is_reached(guards_[i])) note(footprint_, guards_[i], holder_of(guards_[i]), values[i].ptr());
  }
  footprint_.complete();
  return true;
}

std::vector<int> Guards::failures() {
  std::vector<int> failed;
  check(&failed);
  return failed;
}

nb::list Guards::values() const {
  nb::list found;
  for (const Guard& guard : guards_) {
    const nb::object holder = guard.read == Read::Root ? nb::none() : nb::object(found[guard.holder]);
    const bool is_reached = guard.read == Read::Root ? !is_gone(guard.watch) : !holder.is_none();
    const nb::object value = nb::steal(is_reached ? fetch(guard, holder.ptr()) : nullptr);
    found.append(value.is_valid() ? value : nb::none());
  }
  return found;
}

void bind_guards(nb::module_& module) {
  using Read = Guards::Read;
  using Test = Guards::Test;
  nb::enum_<Read>(module, "Read")
      .value("root", Read::Root)
      .value("entry", Read::Entry)
      .value("element", Read::Element)
      .value("slot", Read::Slot)
      .value("cell", Read::Cell)
      .value("globals", Read::Globals)
      .value("dict", Read::Dict)
      .value("inherited", Read::Inherited)
      .value("holder", Read::Holder)
      .value("attribute", Read::Attribute)
      .value("item", Read::Item)
      .value("call", Read::Call);
  nb::enum_<Test>(module, "Test")
      .value("present", Test::Present)
      .value("absent", Test::Absent)
      .value("equal", Test::Equal)
      .value("identical", Test::Identical)
      .value("of_type", Test::OfType)
      .value("of_length", Test::OfLength)
      .value("alias", Test::Alias);
  nb::class_<Guards>(module, "Guards")
      .def(nb::init<>())
      .def("add", &Guards::add, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def("values", &Guards::values)
      .def("hold", &Guards::hold)
      .def("failures", &Guards::failures);
}

}  // namespace pullback::python
