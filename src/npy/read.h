// Reads .npy files and raw ones. A file that is truncated, or that is not what it says, throws `InvalidArgument`.
#pragma once

#include <istream>
#include <optional>
#include <string>

#include "npy/array.h"

namespace pullback::npy {

/// What the caller says that a file holds.
///
/// A raw file needs both. For a .npy file, `shape` regroups the elements, and `dtype` may name a type that NumPy lacks,
/// whose bits the file holds as void or as integers, or a float type to which its floats are converted.
struct Contents {
  std::optional<DType> dtype = {};
  std::optional<Shape> shape = {};
};

/// Tells the two kinds apart by their first bytes. `if_unstated` fills in what neither `stated` nor the file says.
Array read(std::istream& stream, const Contents& stated = {}, const Contents& if_unstated = {});

/// A name that ends in .npy must be that of a .npy file. Messages open with the path.
Array read_file(const std::string& path, const Contents& stated = {}, const Contents& if_unstated = {});

}  // namespace pullback::npy
