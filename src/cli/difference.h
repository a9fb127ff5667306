#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "npy/array.h"

namespace pullback::cli {

/// An element passes if |actual - expected| <= atol + rtol * |expected|. What is absent suits the dtype.
struct Tolerance {
  std::optional<double> rtol;
  std::optional<double> atol;
};

struct Difference {
  bool passes;
  std::string report;  ///< A line with the verdict, and then the worst elements that fail.
};

Difference compare_arrays(const npy::Array& actual, const npy::Array& expected, const Tolerance& tolerance,
                          int64_t worst);

}  // namespace pullback::cli
