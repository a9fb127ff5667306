#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "acl/objects/objects.h"

namespace pullback::acl {

/// The bytes of `scalar` as an element of `type`, which is a number type. A 4-bit float fills both halves of its byte.
///
/// A float type takes the nearest value. An integer type wraps an integer, and truncates and saturates a float, with
/// zero for NaN. A real type drops the imaginary part.
std::vector<std::byte> convert_scalar(const ScalarObject& scalar, std::string_view name, int type);

}  // namespace pullback::acl
