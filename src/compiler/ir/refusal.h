#pragma once

#include <string_view>

#include "compiler/ir/message.h"

namespace pullback::compiler {

/// What a launch fails with, as a `GradientError`, when a `Rough` is asked for a derivative that it lacks.
constexpr std::string_view kRefusal =
    "this decomposition lacks a derivative that is needed. Either that is beyond the third, where each open mode "
    "counts once and ti.ad.hessian twice, or two of its values are equal, or nearly so, and a value that leaves the "
    "loop has none "
    "there. Only what is smooth in the matrix has one, such as U @ f(S) @ V.transpose() from svd, or an energy of all "
    "the values. If the factors go through fields, or from one loop to another, fuse the kernels: decompose in the "
    "loop that uses them.";

inline bool is_refusal(const Message& message) { return message.format == kRefusal; }

}  // namespace pullback::compiler
