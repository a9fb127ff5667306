#pragma once

#include <span>
#include <string>
#include <vector>

#include "compiler/ir/type.h"

namespace pullback::compiler {

/// What a `print` or a failed `assert` says.
struct Message {
  std::string format;  ///< In the syntax of {fmt}, with a field for each type.
  std::vector<Type> types;
  bool fatal = false;
  int position = 0;

  /// Throws `InvalidArgument` if the format does not suit the types. A `Bool` shows as 0 or 1.
  std::string fill(std::span<const Scalar> values) const;
};

}  // namespace pullback::compiler
