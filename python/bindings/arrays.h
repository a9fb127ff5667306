#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

#include "pullback/tensor.h"

namespace pullback::python {

namespace nb = nanobind;

/// A view of a Python array, valid for as long as `owner` lives.
struct Borrowed {
  Tensor tensor;
  nb::object owner;
};

/// Views a NumPy array, an object with `__dlpack__` or a DLPack capsule, without copying. The names are for messages.
Borrowed borrow(nb::handle array, std::string_view operator_name, std::string_view name);

/// An uninitialised NumPy array. Without `strides`, which count elements, it is row-major.
nb::object new_array(DType dtype, const Shape& shape, const Shape& strides);

/// A NumPy array with no axes that holds `number`.
nb::object new_scalar(DType dtype, nb::handle number);

nb::object to_tuple(const Shape& numbers, int64_t factor = 1);

/// The name of an object's class, for messages.
inline std::string_view class_name(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }

}  // namespace pullback::python
