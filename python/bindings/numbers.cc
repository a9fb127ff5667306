#include "numbers.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <bit>

#include "core/fail.h"

namespace pullback::python {
namespace {

using runtime::Number;
using runtime::NumberPointer;

// So that forward mode stays in bounded memory.
constexpr size_t kMaxEarlier = 1 << 18;

// Python's class of tracked numbers, which lives as long as the module.
PyObject* tracked_type = nullptr;

struct Node {
  NumberPointer number;
};

nb::object code_of(nb::handle frame) {
  return nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(reinterpret_cast<PyFrameObject*>(frame.ptr()))));
}

bool is_ours(nb::handle frame) {
  const nb::object names = nb::steal(PyFrame_GetGlobals(reinterpret_cast<PyFrameObject*>(frame.ptr())));
  static const PyObject* known_outsider = nullptr;
  if (names.ptr() == known_outsider) return false;
  PyObject* name = PyDict_GetItemString(names.ptr(), "__name__");
  const bool ours = name != nullptr && PyUnicode_Check(name) != 0 &&
                    std::string_view(nb::borrow<nb::str>(name).c_str()).starts_with("pullback.");
  if (!ours) known_outsider = names.ptr();
  return ours;
}

// The innermost frame outside the package, or null.
nb::object caller() {
  nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame.is_valid() && is_ours(frame))
    frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(reinterpret_cast<PyFrameObject*>(frame.ptr()))));
  return frame;
}

bool holds(nb::handle constants, nb::handle value) {
  if (PyTuple_CheckExact(constants.ptr()) == 0) return constants.is(value);
  const std::span members(PySequence_Fast_ITEMS(constants.ptr()), PyTuple_GET_SIZE(constants.ptr()));
  return std::ranges::any_of(members, [&](PyObject* member) { return holds(member, value); });
}

uint64_t digest(nb::handle frame, size_t slot, double value) {
  uint64_t hash = 0;
  for (const uint64_t part : {uint64_t{reinterpret_cast<uintptr_t>(code_of(frame).ptr())},
                              static_cast<uint64_t>(PyFrame_GetLasti(reinterpret_cast<PyFrameObject*>(frame.ptr()))),
                              uint64_t{slot}, std::bit_cast<uint64_t>(value)}) {
    hash = std::rotl(hash ^ part, 29) * 0x9E3779B97F4A7C15;
  }
  return hash;
}

Number::Operand operand_of(const Node* node, double value) { return {node != nullptr ? node->number : nullptr, value}; }

}  // namespace

bool is_tracked(nb::handle value) { return value.type().ptr() == tracked_type; }

nb::object to_tracked(double value, NumberPointer number) {
  if (!number) return nb::float_(value);
  return nb::handle(tracked_type)(value, Node{std::move(number)});
}

bool is_literal(nb::handle value) {
  if (PyLong_Check(value.ptr()) != 0) return true;
  if (PyFloat_CheckExact(value.ptr()) == 0) return false;
  const nb::object frame = caller();
  return PyFloat_AS_DOUBLE(value.ptr()) == 0 || (frame.is_valid() && holds(code_of(frame).attr("co_consts"), value));
}

compiler::SourcePosition position_of_caller() {
  const nb::object frame = caller();
  if (!frame.is_valid()) return {};
  const nb::object file = code_of(frame).attr("co_filename");
  const int line = PyFrame_GetLineNumber(reinterpret_cast<PyFrameObject*>(frame.ptr()));
  const nb::object text = nb::module_::import_("linecache").attr("getline")(file, line).attr("strip")();
  const auto utf8 = [](const nb::object& string) { return nb::bytes(string.attr("encode")("utf-8", "replace")); };
  return {utf8(file).c_str(), line, utf8(text).c_str()};
}

void Handovers::enter(uint64_t region) {
  if (std::exchange(region_, region) == region) return;
  suspicion_.reset();
  earlier_.clear();
}

void Handovers::suspect(const runtime::Session& session, nb::object suspicion) {
  enter(session.region());
  suspicion_ = std::move(suspicion);
  std::ranges::sort(earlier_);
}

Handed Handovers::unwrap(nb::handle value) {
  return {value.attr("_value"), nb::cast<const Node&>(value.attr("_node")).number};
}

Handed Handovers::judge(runtime::Session& session, nb::handle value, size_t slot, const std::string& receiver) {
  enter(session.region());
  Handed handed{nb::borrow(value)};
  const nb::object frame = caller();
  if (!frame.is_valid()) return handed;
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();  // Its conversion will name the argument.
    return handed;
  }
  const uint64_t key = digest(frame, slot, number);
  if (!suspicion_.is_valid()) {
    if (earlier_.size() < kMaxEarlier && (earlier_.empty() || earlier_.back() != key)) earlier_.push_back(key);
  } else if (session.tracks() && !holds(code_of(frame).attr("co_consts"), value)) {
    const nb::object reason = suspicion_.attr("judge")(value, receiver, std::ranges::binary_search(earlier_, key));
    if (!reason.is_none()) handed.number = session.cut_number(nb::cast<std::string>(reason));
  }
  return handed;
}

void bind_numbers(nb::module_& module) {
  nb::class_<Node>(module, "Node").def_prop_ro("region", [](const Node& self) { return self.number->region; });
  module.def("set_tracked_type", [](nb::object type) { tracked_type = type.release().ptr(); });
  module.def(
      "derive",
      [](std::string_view name, double result, const Node* a, double a_value, const Node* b, double b_value) {
        const std::optional<compiler::Op> op = compiler::find_op(name);
        if (!op) fail<InternalError>("there is no operation {}", name);
        return to_tracked(result, runtime::derive(*op, result, {operand_of(a, a_value), operand_of(b, b_value)}));
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace pullback::python
