// What the signatures of the C++ operators share with those of their aclnn entry points.
#pragma once

#include <functional>
#include <string>

#include "cli/problem.h"
#include "core/fail.h"
#include "pullback/pad.h"
#include "pullback/slice.h"

namespace pullback::cli {

inline constexpr const char* kPostMultiplyAdds = "B*N*D*N+B*N*D";
inline constexpr const char* kPostBackwardMultiplyAdds = "2*B*N*D*N+2*B*N*D";
inline constexpr const char* kPreMultiplyAdds = "B*N*D*N*N+2*B*N*D*N+2*B*N*D";
inline constexpr const char* kPreBackwardMultiplyAdds = "2*B*N*D*N*N+4*B*N*D*N+3*B*N*D";

/// Relates the shapes X and Y, before and after padding by the argument `pads`. Either gives the other.
inline Derive derive_padding(const std::string& pads, const std::function<PadMode(const Problem&)>& mode_of) {
  return [=](const Problem& problem, Bindings& bindings) {
    const Shape amounts = problem.integers(pads);
    if (const auto x = bindings.lengths("X")) {
      bindings.bind("Y", padded_shape(*x, amounts, mode_of(problem)));
    } else if (auto shape = bindings.lengths("Y")) {
      for (size_t i = 0; i < std::min(amounts.size(), 2 * shape->size()); ++i) {
        int64_t& length = (*shape)[shape->size() - 1 - i / 2];
        if (__builtin_sub_overflow(length, amounts[i], &length)) fail("no shape is padded to this one");
      }
      bindings.bind("X", *shape);
    }
  };
}

/// Y is X after slicing by what `selection_of` returns: `Ranges` or a `Slice`.
template <class SelectionOf>
Derive derive_slicing(SelectionOf selection_of) {
  return [=](const Problem& problem, Bindings& bindings) {
    if (const auto x = bindings.lengths("X")) bindings.bind("Y", sliced_shape(*x, selection_of(problem)));
  };
}

}  // namespace pullback::cli
