#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "compiler/ir/type.h"

namespace pullback::python {

namespace nb = nanobind;

void bind_builder(nb::module_& module);
void bind_drawing(nb::module_& module);
void bind_library(nb::module_& module);
void bind_profile(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_solvers(nb::module_& module);

/// Converts as a cast does: integers wrap and floats truncate. Raises `TypeError` for a non-number.
compiler::Scalar to_scalar(compiler::Type type, nb::handle number);

/// The same for a store to an element, which refuses an integer that it cannot hold.
compiler::Scalar to_element(compiler::Type type, nb::handle number);

/// Converts without loss of meaning: a float for an integer, or an integer out of range, is refused.
/// `what` names the argument for that message.
compiler::Scalar to_exact_scalar(compiler::Type type, nb::handle number, const std::string& what);

nb::object to_python(compiler::Type type, compiler::Scalar value);

/// Issues a `PullbackWarning` against the code that called into the package.
void warn(const std::string& message);

}  // namespace pullback::python
