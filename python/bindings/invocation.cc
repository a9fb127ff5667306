#include "invocation.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "core/fail.h"

namespace pullback::python {
namespace {

constexpr std::string_view kGradientPrefix = "grad_";

bool is_text(nb::handle value, std::string_view text) {
  if (!PyUnicode_Check(value.ptr())) return false;
  Py_ssize_t size = 0;
  const char* characters = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (characters == nullptr) PyErr_Clear();
  return characters != nullptr && std::string_view(characters, size) == text;
}

/// Dense strides that keep the order of `order`'s axes, so that channels-last stays channels-last. None if that order
/// is row-major or unclear.
Shape strides_like(const Shape& shape, const Tensor* order) {
  if (order == nullptr || order->strides.size() != shape.size()) return {};
  const auto step = [&](size_t axis) { return std::abs(order->strides[axis]); };
  bool is_row_major = true;
  int64_t outer = INT64_MAX;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (order->shape[axis] == 1) continue;
    if (step(axis) == 0) return {};
    is_row_major = is_row_major && step(axis) <= outer;
    outer = step(axis);
  }
  if (is_row_major) return {};
  std::vector<size_t> axes(shape.size());
  std::iota(axes.rbegin(), axes.rend(), 0);
  std::ranges::sort(axes, {}, [&](size_t axis) { return std::pair(step(axis), shape.size() - axis); });
  Shape strides(shape.size());
  int64_t bytes = static_cast<int64_t>(size_of(order->dtype));
  for (const size_t axis : axes) {
    strides[axis] = bytes / static_cast<int64_t>(size_of(order->dtype));
    if (shape[axis] <= 0 || __builtin_mul_overflow(bytes, shape[axis], &bytes)) return {};
  }
  return strides;
}

}  // namespace

Invocation::Invocation(const Interface& interface, const nb::args& arguments)
    : interface_(interface), arguments_(arguments), spelling_{interface.name}, results_(interface.results.size()) {
  const size_t count = interface.parameters.size();
  if (arguments.size() != count + (results_.empty() ? 0 : 1)) {
    fail<InternalError>("{}: was given {} arguments", interface.name, arguments.size());
  }
  if (results_.empty()) return;
  owners_.reserve(count + results_.size());
  read_out(arguments[count]);
  if (interface.parameters.back() == "wrt") read_wrt(arguments[count - 1]);
}

void Invocation::read_out(nb::handle out) {
  if (out.is_none()) return;
  const bool is_sequence = PyTuple_Check(out.ptr()) || PyList_Check(out.ptr());
  if (results_.size() > 1 && (!is_sequence || nb::len(out) != results_.size())) {
    refuse(fmt::format(
        "out {} but must be a tuple of {}, with an array or None for each of {}",
        is_sequence ? fmt::format("has length {}", nb::len(out)) : fmt::format("is of type {}", class_name(out)),
        results_.size(), fmt::join(interface_.results, ", ")));
  }
  for (size_t i = 0; i < results_.size(); ++i) {
    nb::object array = results_.size() == 1 ? nb::borrow(out) : nb::object(out[i]);
    if (array.is_none()) continue;
    results_[i].array = std::move(array);
    respell(interface_.results[i], out_name(i));
  }
}

void Invocation::read_wrt(nb::handle wrt) {
  if (wrt.is_none()) return;
  has_wrt_ = true;
  const auto input_name = [](std::string_view result) { return result.substr(kGradientPrefix.size()); };
  const auto mark = [&](nb::handle name) {
    for (size_t i = 0; i < results_.size(); ++i) {
      if (!is_text(name, input_name(interface_.results[i]))) continue;
      results_[i].is_named = true;
      return;
    }
    std::vector<std::string_view> names(results_.size());
    std::ranges::transform(interface_.results, names.begin(), input_name);
    refuse(fmt::format("wrt names {} but must choose among {}", nb::repr(name).c_str(), fmt::join(names, ", ")));
  };
  if (PyUnicode_Check(wrt.ptr())) return mark(wrt);
  if (!nb::isinstance<nb::iterable>(wrt)) refuse_type("wrt", wrt, "a name or a sequence of names");
  for (const nb::handle name : wrt) mark(name);
}

nb::handle Invocation::operator[](std::string_view name) const {
  const auto found = std::ranges::find(interface_.parameters, name);
  if (found == interface_.parameters.end()) fail<InternalError>("{}: has no parameter {}", interface_.name, name);
  return PyTuple_GET_ITEM(arguments_.ptr(), found - interface_.parameters.begin());
}

Tensor Invocation::view(nb::handle array, std::string_view name) {
  Borrowed borrowed = borrow(array, interface_.name, name);
  owners_.push_back(std::move(borrowed.owner));
  return std::move(borrowed.tensor);
}

Tensor Invocation::input(std::string_view name) { return view((*this)[name], name); }

std::optional<Tensor> Invocation::optional_input(std::string_view name) {
  const nb::handle array = (*this)[name];
  if (array.is_none()) return {};
  return view(array, name);
}

std::optional<Tensor> Invocation::optional_scalar(std::string_view name, DType dtype) {
  const nb::handle number = (*this)[name];
  if (number.is_none()) return {};
  if (PyCapsule_CheckExact(number.ptr())) return view(number, name);
  if (PyNumber_Check(number.ptr()) == 0) refuse_type(name, number, "a number");
  try {
    return view(new_scalar(dtype, number), name);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    refuse(fmt::format("{} is {} but must be a number that {} can hold: {}", name, nb::repr(number).c_str(),
                       name_of(dtype), nb::str(error.value()).c_str()));
  }
}

double Invocation::real(std::string_view name) const {
  const nb::handle number = (*this)[name];
  const double value = PyFloat_AsDouble(number.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    refuse_type(name, number, "a float");
  }
  return value;
}

int64_t Invocation::integer(std::string_view name, nb::handle value) const {
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow != 0) refuse(fmt::format("{} has a number that does not fit in 64 bits", name));
  if (number == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    refuse_type(name, value, "an integer");
  }
  return number;
}

Shape Invocation::integers(std::string_view name, nb::handle values) const {
  const nb::object items = nb::steal(PySequence_Check(values.ptr()) != 0 ? PySequence_Tuple(values.ptr()) : nullptr);
  if (!items.is_valid()) {
    PyErr_Clear();
    refuse_type(name, values, "a sequence of integers");
  }
  Shape numbers(PyTuple_GET_SIZE(items.ptr()));
  for (Py_ssize_t i = 0; i < std::ssize(numbers); ++i) {
    const nb::handle item = PyTuple_GET_ITEM(items.ptr(), i);
    numbers[i] = PyLong_Check(item.ptr()) ? integer(name, item) : integer(fmt::format("{}[{}]", name, i), item);
  }
  return numbers;
}

size_t Invocation::choice(std::string_view name, std::initializer_list<std::string_view> choices) const {
  const nb::handle value = (*this)[name];
  const auto* found = std::ranges::find_if(choices, [&](std::string_view it) { return is_text(value, it); });
  if (found == choices.end()) {
    refuse(fmt::format("{} is {} but must be one of '{}'", name, nb::repr(value).c_str(), fmt::join(choices, "', '")));
  }
  return found - choices.begin();
}

size_t Invocation::result_index(std::string_view name) const {
  const auto found = std::ranges::find(interface_.results, name);
  if (found == interface_.results.end()) fail<InternalError>("{}: has no result {}", interface_.name, name);
  return found - interface_.results.begin();
}

std::string_view Invocation::out_name(size_t index) const {
  static constexpr std::array kNames{"out[0]", "out[1]", "out[2]", "out[3]", "out[4]", "out[5]", "out[6]", "out[7]"};
  return results_.size() == 1 ? "out" : kNames.at(index);
}

// A shape that cannot be allocated mostly comes from a bad argument, so the plan gets its turn to object first.
Tensor Invocation::output(std::string_view name, DType dtype, const Shape& shape, const Tensor* order) {
  const size_t index = result_index(name);
  nb::object& array = results_[index].array;
  if (array.is_valid()) return view(array, out_name(index));
  try {
    array = new_array(dtype, shape, strides_like(shape, order));
  } catch (nb::python_error& error) {
    failed_allocation_.emplace(std::move(error));
    return {nullptr, dtype, shape};
  }
  return view(array, name);
}

std::optional<Tensor> Invocation::gradient(std::string_view name, const std::optional<Tensor>& input,
                                           const std::optional<Tensor>& fallback) {
  const size_t index = result_index(name);
  const Result& result = results_[index];
  const std::string_view input_name = name.substr(kGradientPrefix.size());
  if (has_wrt_ && !result.is_named && result.array.is_valid()) {
    refuse(fmt::format("{} is given but wrt does not name {}", out_name(index), input_name));
  }
  if (result.array.is_valid()) return view(result.array, out_name(index));
  if (has_wrt_ ? !result.is_named : !input) return {};
  if (!input && !fallback) refuse(fmt::format("wrt names {0}, so {0} must be given", input_name));
  return output(name, input ? *input : *fallback);
}

void Invocation::refuse(const std::string& message) const { fail("{}: {}", interface_.name, message); }

void Invocation::refuse_type(std::string_view name, nb::handle value, std::string_view expected) const {
  throw nb::type_error(
      fmt::format("{}: {} is of type {} but must be {}", interface_.name, name, class_name(value), expected).c_str());
}

nb::object Invocation::run(const Plan& plan) {
  if (failed_allocation_) {
    const std::string reason = nb::str(failed_allocation_->value()).c_str();
    if (failed_allocation_->matches(PyExc_MemoryError)) fail<OutOfMemory>("{}: {}", interface_.name, reason);
    fail<Unsupported>("{}: NumPy cannot hold the result ({}); pass out", interface_.name, reason);
  }
  {
    const nb::gil_scoped_release release;
    plan.run();
  }
  if (results_.size() == 1) return results_[0].array;
  nb::list arrays;
  for (const Result& result : results_) arrays.append(result.array.is_valid() ? result.array : nb::none());
  return nb::tuple(arrays);
}

}  // namespace pullback::python
