#pragma once

#include <cstdint>
#include <string>

#include "cli/signature.h"
#include "npy/array.h"

namespace pullback::cli {

/// A tensor argument. One that comes from no file has no memory until its operator has accepted the call.
struct Buffer {
  explicit Buffer(Tensor layout) : view(std::move(layout)) {}
  explicit Buffer(npy::Array array) : view(array.view()), memory(std::move(array.memory)), has_values(true) {}

  /// The size that `memory` has, or will have.
  size_t bytes() const;
  void allocate();
  void fill_at_random(const Parameter& parameter, uint64_t seed) const;
  /// The elements between the start of `memory` and the one whose indices are all zero.
  int64_t origin() const;
  /// Such as "float16:2x3", or "float16:2x3@1,2" with strides.
  std::string layout() const;

  Tensor view;
  Memory memory;
  bool has_values = false;  ///< From a file, as a rule. Otherwise an input is random.
};

}  // namespace pullback::cli
