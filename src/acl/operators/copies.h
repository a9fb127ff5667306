#pragma once

#include <utility>
#include <vector>

#include "acl/operators/request.h"
#include "ops/common/selection.h"

namespace pullback::acl {

/// Tells the checks that the operator only copies these elements of `x`. Call it once the plan has accepted `x`.
inline void declare_copy(Request& request, const TensorArgument& x,
                         const std::vector<pullback::detail::Selection>& selections) {
  request.only_copies();
  if (x.is_empty() || x.shape().empty()) return;
  Part part{0, {}, {}};
  for (size_t axis = 0; axis < selections.size(); ++axis) {
    const int64_t stride = x.tensor.layout.strides[axis];
    part.offset += selections[axis].first * stride;
    part.shape.push_back(selections[axis].count);
    part.strides.push_back(selections[axis].step * stride);
  }
  request.reads_part(x, std::move(part));
}

}  // namespace pullback::acl
