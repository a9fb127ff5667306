#pragma once

#include <cstdint>
#include <string>

namespace pullback::compiler {

/// Which indices are faults. One that is not, and is outside its field or vector, reads zero and drops a store.
enum class IndexChecks : uint8_t {
  None,
  Address,  ///< Those outside their field or vector. One that only leaves its axis of a field draws a warning.
  Axes,     ///< All that leave their axis.
};

/// An operation whose result may be a fault to use.
struct FaultSite {
  enum class Kind : uint8_t {
    Element,  ///< A load from `buffer`.
    Entry,    ///< An index into a vector or matrix, which `shape` describes.
    Division,
    Bound,     ///< Of a loop.
    Overflow,  ///< Of integer arithmetic, in the type that `shape` names. It only draws a warning.
  };
  Kind kind;
  int32_t position = 0;
  int buffer = -1;
  int axis = 0;
  int32_t extent = 0;  ///< For `Entry`.
  std::string shape;
  int32_t first = 0;  ///< For `Entry`: what users write for index zero.

  bool operator==(const FaultSite&) const = default;
};

}  // namespace pullback::compiler
