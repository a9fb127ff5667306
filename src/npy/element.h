// Single elements of any dtype, as numbers and as text.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "pullback/dtype.h"

namespace pullback::npy {

/// Float16, bfloat16, float32 or float64.
constexpr bool is_float(DType dtype) { return dtype >= DType::Float16 && dtype <= DType::Float64; }

/// An 8-bit float. Operators only move these, so they count as their bits.
constexpr bool is_opaque(DType dtype) { return dtype >= DType::Float8E5M2; }

/// Exact for every dtype that is not complex.
long double load(DType dtype, const std::byte* element);

/// Rounds to a float dtype. For any other, `value` is a whole number in its range.
void store(DType dtype, long double value, std::byte* element);

/// Text from which `parse_element` gives the same value: "true", "-3", "0.1", "nan", "1+2j", or "0x3c" for bits.
std::string format_element(DType dtype, const std::byte* element);

/// Returns false if `text` is not a value of the dtype.
[[nodiscard]] bool parse_element(DType dtype, std::string_view text, std::byte* element);

}  // namespace pullback::npy
