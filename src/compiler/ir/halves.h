// The builder treats `F16` like any other type. Its values then become `F32` ones that an `F16` could hold, and each
// inexact operation is followed by `ToHalf`. So derivatives are `F32` throughout, and only memory is narrow.
#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Leaves no value of type `F16`. A write to such an element takes an `F32`, and rounds what it leaves there.
/// Such a parameter is read as an `F32` too, and then rounded.
void widen_halves(Task& task);

}  // namespace pullback::compiler
