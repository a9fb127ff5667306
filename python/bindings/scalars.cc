#include "bindings.h"
#include "core/fail.h"

namespace pullback::python {
namespace {

using compiler::Scalar;
using compiler::Type;

[[noreturn]] void refuse(const std::string& what, nb::handle number, std::string_view expected) {
  PyErr_Clear();
  throw nb::type_error(fmt::format("{} is {} but must be {}", what, nb::repr(number).c_str(), expected).c_str());
}

double to_double(nb::handle number, const std::string& what) {
  const double value = PyFloat_AsDouble(number.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) refuse(what, number, "a number");
  return value;
}

// Null if it is not an integer.
nb::object as_index(nb::handle number) {
  if (PyIndex_Check(number.ptr()) == 0) {
    // NumPy's booleans are no integers to Python, but hand over one that is.
    const nb::object item =
        nb::hasattr(number, "dtype") && nb::hasattr(number, "item") ? number.attr("item")() : nb::none();
    return PyBool_Check(item.ptr()) ? item : nb::object();
  }
  nb::object whole = nb::steal(PyNumber_Index(number.ptr()));
  if (!whole.is_valid()) PyErr_Clear();
  return whole;
}

Scalar wrap(Type type, nb::handle whole) {
  return Scalar::of_int(type, static_cast<int64_t>(PyLong_AsUnsignedLongLongMask(whole.ptr())));
}

}  // namespace

Scalar to_scalar(Type type, nb::handle number) {
  if (const nb::object whole = is_float(type) ? nb::object() : as_index(number); whole.is_valid())
    return wrap(type, whole);
  return Scalar::of_float(type, to_double(number, "the value"));
}

Scalar to_element(Type type, nb::handle number) {
  if (is_float(type) || type == Type::Bool || !as_index(number).is_valid()) return to_scalar(type, number);
  return to_exact_scalar(type, number, "the value");
}

Scalar to_exact_scalar(Type type, nb::handle number, const std::string& what) {
  if (is_float(type)) return Scalar::of_float(type, to_double(number, what));
  const nb::object whole = as_index(number);
  if (!whole.is_valid()) refuse(what, number, fmt::format("an integer, for {}", name_of(type)));
  const Scalar value = wrap(type, whole);
  if (!to_python(type, value).equal(whole)) {
    fail("{} is {}, which does not fit in {}", what, nb::repr(number).c_str(), name_of(type));
  }
  return value;
}

nb::object to_python(Type type, Scalar value) {
  if (is_float(type)) return nb::float_(value.as_double(type));
  if (type == Type::Bool) return nb::bool_(value.bits != 0);
  return is_signed(type) ? nb::int_(value.as_int()) : nb::int_(value.bits);
}

}  // namespace pullback::python
