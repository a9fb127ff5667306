#include "pullback/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "core/fail.h"

namespace pullback {
namespace {

struct Description {
  std::string_view name;
  size_t size;
};

// In the order of the enum.
constexpr auto kDescriptions = std::to_array<Description>({
    {"bool", 1},        {"int8", 1},        {"int16", 2},         {"int32", 4},       {"int64", 8},
    {"uint8", 1},       {"uint16", 2},      {"uint32", 4},        {"uint64", 8},      {"float16", 2},
    {"bfloat16", 2},    {"float32", 4},     {"float64", 8},       {"complex32", 4},   {"complex64", 8},
    {"complex128", 16}, {"float8_e5m2", 1}, {"float8_e4m3fn", 1}, {"float8_e8m0", 1}, {"hifloat8", 1},
});

const Description& describe(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  if (index >= kDescriptions.size()) fail("dtype is {} but must be from 0 to {}", index, kDescriptions.size() - 1);
  return kDescriptions[index];
}

// Rounds to a 16-bit format in integer arithmetic, so that neither the rounding mode nor a detour through float
// can change the result.
template <int kFractionBits>
uint16_t round_to_16_bits(double value) {
  constexpr int kBias = (1 << (14 - kFractionBits)) - 1;
  constexpr uint64_t kInfinity = 0x7FFF >> kFractionBits << kFractionBits;
  constexpr uint64_t kLeadingOne = uint64_t{1} << 52;
  const auto bits = std::bit_cast<uint64_t>(value);
  const uint64_t sign = bits >> 63 << 15;
  if (std::isnan(value)) return static_cast<uint16_t>(sign | kInfinity | 1U << (kFractionBits - 1));

  const int exponent = static_cast<int>(bits >> 52 & 0x7FF) - 1023 + kBias;
  const int dropped = std::min(52 - kFractionBits + std::max(1 - exponent, 0), 63);
  const uint64_t significand = (bits & (kLeadingOne - 1)) | kLeadingOne;
  const uint64_t rounded = (significand + (uint64_t{1} << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
  // The leading one, and any carry out of the rounding, add to the exponent field.
  const uint64_t magnitude = (static_cast<uint64_t>(std::max(exponent - 1, 0)) << kFractionBits) + rounded;
  return static_cast<uint16_t>(sign | std::min(magnitude, kInfinity));
}

}  // namespace

size_t size_of(DType dtype) { return describe(dtype).size; }

std::string_view name_of(DType dtype) { return describe(dtype).name; }

Float16::Float16(double value) : bits(round_to_16_bits<10>(value)) {}

Float16::operator float() const {
  const uint32_t exponent = bits >> 10 & 0x1FU;
  const uint32_t fraction = bits & 0x3FFU;
  const float magnitude = exponent == 0
                              ? static_cast<float>(fraction) * 0x1p-24F
                              : std::bit_cast<float>((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

BFloat16::BFloat16(double value) : bits(round_to_16_bits<7>(value)) {}

BFloat16::operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

}  // namespace pullback
