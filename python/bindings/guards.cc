#include "guards.h"

#include <nanobind/stl/vector.h>
#include <structmember.h>

#include <array>
#include <bit>

#include "shared_runtime.h"

namespace pullback::python {
namespace {

constexpr size_t kGuardsOnStack = 128;

bool is_gone(nb::handle watch) {
  return watch.is_valid() && reinterpret_cast<PyWeakReference*>(watch.ptr())->wr_object == Py_None;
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

// An entry mostly stays where it is, and looking there takes a third of the time of hashing.
PyObject* find_entry(PyObject* dict, PyObject* key, Py_ssize_t& position) {
  PyObject* found_key = nullptr;
  PyObject* value = nullptr;
  Py_ssize_t next = position;
  if (position >= 0 && PyDict_Next(dict, &next, &found_key, &value) != 0 && found_key == key) return value;
  PyObject* const wanted = or_absent(PyDict_GetItemWithError(dict, key));
  if (wanted == nullptr || position < 0) return wanted;
  for (position = next = 0; PyDict_Next(dict, &next, &found_key, &value) != 0; position = next) {
    if (found_key == key) return wanted;
  }
  position = -1;  // The dict's key is another object, though an equal one.
  return wanted;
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
  guards_.push_back(std::move(guard));
}

// Gives a new reference, or null. The holder's own guard has checked its type.
inline PyObject* Guards::fetch(Guard& guard, PyObject* holder) {
  PyObject* const key = guard.key.ptr();
  switch (guard.read) {
    case Read::Root: return Py_NewRef(guard.expected);
    case Read::Entry: return Py_XNewRef(find_entry(holder, key, guard.number));
    case Read::Element: {
      const Py_ssize_t index = guard.number < 0 ? guard.number + Py_SIZE(holder) : guard.number;
      return index >= 0 && index < Py_SIZE(holder) ? Py_NewRef(PySequence_Fast_ITEMS(holder)[index]) : nullptr;
    }
    case Read::Slot: return Py_XNewRef(*reinterpret_cast<PyObject**>(reinterpret_cast<char*>(holder) + guard.number));
    case Read::Cell: return Py_XNewRef(PyCell_GET(PyTuple_GET_ITEM(PyFunction_GET_CLOSURE(holder), guard.number)));
    case Read::Globals: return Py_NewRef(PyFunction_GET_GLOBALS(holder));
    case Read::Dict: return or_absent(PyObject_GenericGetDict(holder, nullptr));
    case Read::Inherited:
      return Py_XNewRef(
          _PyType_Lookup(PyType_Check(holder) ? reinterpret_cast<PyTypeObject*>(holder) : Py_TYPE(holder), key));
    case Read::Holder: return Py_NewRef(holder);
    case Read::Attribute: return or_absent(running_python([&] { return PyObject_GetAttr(holder, key); }));
    case Read::Item: return or_absent(running_python([&] { return PyObject_GetItem(holder, key); }));
    case Read::Call: return or_absent(running_python([&] { return PyObject_CallOneArg(key, holder); }));
  }
  return nullptr;
}

inline bool Guards::passes(const Guard& guard, PyObject* value, PyObject* const* values) {
  if (value == nullptr) return guard.test == Test::Absent;
  switch (guard.test) {
    case Test::Present: return true;
    case Test::Absent: return false;
    case Test::Equal: return is_equal(value, guard.expected);
    case Test::Identical: return value == guard.expected && !is_gone(guard.watch);
    case Test::OfType: return reinterpret_cast<PyObject*>(Py_TYPE(value)) == guard.expected && !is_gone(guard.watch);
    case Test::OfLength: return Py_SIZE(value) == guard.expected_number;
    case Test::Alias: return value == values[guard.expected_number];
  }
  return false;
}

bool Guards::check(std::vector<int>* failed) {
  // They are owned, since a property may drop any of them.
  struct Values {
    std::array<PyObject*, kGuardsOnStack> few;
    std::vector<PyObject*> many;
    PyObject** all;
    size_t count = 0;

    explicit Values(size_t size)  // NOLINT(*-member-init)
        : many(size > kGuardsOnStack ? size : 0), all(many.empty() ? few.data() : many.data()) {}
    Values(const Values&) = delete;
    Values& operator=(const Values&) = delete;
    ~Values() {
      for (size_t i = 0; i < count; ++i) Py_XDECREF(all[i]);
    }
  } values(guards_.size());

  for (Guard& guard : guards_) {
    PyObject* const holder = guard.read == Read::Root ? nullptr : values.all[guard.holder];
    const bool is_reached = guard.read == Read::Root ? !is_gone(guard.watch) : holder != nullptr;
    PyObject*& value = values.all[values.count];
    value = is_reached ? fetch(guard, holder) : nullptr;
    ++values.count;
    if (is_reached && !passes(guard, value, values.all)) {
      if (failed == nullptr) return false;
      failed->push_back(static_cast<int>(values.count) - 1);
      Py_CLEAR(value);
    }
  }
  return true;
}

std::vector<int> Guards::failures() {
  std::vector<int> failed;
  check(&failed);
  return failed;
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
      .def("hold", &Guards::hold)
      .def("failures", &Guards::failures);
}

}  // namespace pullback::python
