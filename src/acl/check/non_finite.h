// Finds the operator that makes the first NaN or infinity.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "acl/check/checker.h"
#include "pullback/tensor.h"

namespace pullback::acl {

/// A tensor that an operator reads or writes, at an address that can be used.
struct Watched {
  Access access;
  Tensor view;
};

/// `work`, followed by a report if an output then has a value that is not finite although no input has.
std::function<void()> watch_values(const char* call, CallSite site, std::vector<Watched> tensors, int threads,
                                   std::function<void()> work);

}  // namespace pullback::acl
