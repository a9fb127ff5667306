// The header of a .npy file: a Python dict such as {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)}.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "pullback/tensor.h"

namespace pullback::npy {

inline constexpr std::string_view kMagic = "\x93NUMPY";

struct Header {
  std::optional<DType> dtype;  ///< Absent for single bytes of no stated type, which is how 8-bit floats are saved.
  bool is_big_endian = false;
  bool is_fortran_order = false;
  Shape shape;
};

/// Throws `InvalidArgument` unless `text` is such a dict, for an array of numbers.
Header parse_header(std::string_view text);

/// Everything that comes before the data of a dense array in this machine's byte order.
std::string format_preamble(DType dtype, const Shape& shape);

}  // namespace pullback::npy
