#include "compiler/ir/type.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <tuple>

namespace pullback::compiler {

static_assert(std::endian::native == std::endian::little, "a Scalar's low bytes must be its image in memory");

namespace {

constexpr int kHalfFractionBits = 10;
constexpr int kLeastHalfExponent = -14;
constexpr uint64_t kHalfSign = 0x8000;
constexpr uint64_t kHalfInfinity = 0x7C00;
constexpr uint64_t kHalfNotANumber = 0x7E00;

// These two stay out of line, so that `Scalar` is small enough to be inlined into every launch.
// A fraction that rounds up to two carries into the exponent, and from the largest into infinity.
[[gnu::noinline]] uint64_t half_bits(double value) {
  const uint64_t sign = std::signbit(value) ? kHalfSign : 0;
  if (std::isnan(value)) return sign | kHalfNotANumber;
  if (std::abs(value) >= 0x1p16) return sign | kHalfInfinity;
  const int exponent = std::max(std::ilogb(value), kLeastHalfExponent);
  const auto units = static_cast<uint64_t>(std::nearbyint(std::ldexp(std::abs(value), kHalfFractionBits - exponent)));
  return sign | ((static_cast<uint64_t>(exponent - kLeastHalfExponent) << kHalfFractionBits) + units);
}

[[gnu::noinline]] double half_value(uint64_t bits) {
  const double sign = (bits & kHalfSign) != 0 ? -1 : 1;
  bits &= kHalfSign - 1;
  if (bits >= kHalfInfinity) return std::copysign(bits == kHalfInfinity ? HUGE_VAL : std::nan(""), sign);
  const int steps = std::max(static_cast<int>(bits >> kHalfFractionBits) - 1, 0);
  const auto units = static_cast<double>(bits - (static_cast<uint64_t>(steps) << kHalfFractionBits));
  return sign * std::ldexp(units, steps + kLeastHalfExponent - kHalfFractionBits);
}

// A copy of known size needs no call, which matters since the sums of every launch come through here.
template <class Word>
Word load(const std::byte* address) {
  Word word = 0;
  std::memcpy(&word, address, sizeof word);
  return word;
}

}  // namespace

std::string_view name_of(Type type) {
  constexpr std::string_view kNames[] = {"u1",  "i8",  "i16", "i32", "i64", "u8",
                                         "u16", "u32", "u64", "f16", "f32", "f64"};
  return kNames[static_cast<int>(type)];
}

Type promote(Type a, Type b) {
  const auto rank = [](Type type) {
    return std::tuple(type != Type::Bool, is_float(type), size_of(type), !is_signed(type));
  };
  return rank(a) < rank(b) ? b : a;
}

Scalar Scalar::of_int(Type type, int64_t value) {
  if (type == Type::Bool) return {value != 0};
  if (type == Type::F16) return {half_bits(static_cast<double>(value))};
  if (type == Type::F32) return {std::bit_cast<uint32_t>(static_cast<float>(value))};
  if (type == Type::F64) return {std::bit_cast<uint64_t>(static_cast<double>(value))};
  const int unused = 64 - 8 * size_of(type);
  const uint64_t high = static_cast<uint64_t>(value) << unused;
  return {is_signed(type) ? static_cast<uint64_t>(static_cast<int64_t>(high) >> unused) : high >> unused};
}

Scalar Scalar::of_float(Type type, double value) {
  if (type == Type::Bool) return {value != 0};
  if (type == Type::F16) return {half_bits(value)};
  if (type == Type::F32) return {std::bit_cast<uint32_t>(static_cast<float>(value))};
  if (type == Type::F64) return {std::bit_cast<uint64_t>(value)};
  if (type == Type::U64 && value >= 0x1p63 && value < 0x1p64) return {static_cast<uint64_t>(value)};
  if (size_of(type) == 8 || type == Type::U32) {
    return of_int(type, std::abs(value) < 0x1p63 ? static_cast<int64_t>(value) : std::numeric_limits<int64_t>::min());
  }
  return of_int(type, std::abs(value) < 0x1p31 ? static_cast<int32_t>(value) : std::numeric_limits<int32_t>::min());
}

Scalar Scalar::read(Type type, const std::byte* address) {
  if (type == Type::F32) return {load<uint32_t>(address)};
  if (type == Type::F64) return {load<uint64_t>(address)};
  Scalar image;
  std::memcpy(&image.bits, address, size_of(type));
  return is_float(type) ? image : of_int(type, image.as_int());
}

void Scalar::write(Type type, std::byte* address) const {
  if (type == Type::F32) {
    std::memcpy(address, &bits, sizeof(float));
  } else {
    std::memcpy(address, &bits, size_of(type));
  }
}

double Scalar::as_double(Type type) const {
  if (type == Type::F16) return half_value(bits);
  if (type == Type::F32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (type == Type::F64) return std::bit_cast<double>(bits);
  return is_signed(type) ? static_cast<double>(as_int()) : static_cast<double>(bits);
}

std::string Scalar::to_string(Type type) const {
  if (working_type(type) == Type::F32) return fmt::format("{}", static_cast<float>(as_double(type)));
  if (type == Type::F64) return fmt::format("{}", as_double(type));
  return is_signed(type) ? fmt::format("{}", as_int()) : fmt::format("{}", bits);
}

}  // namespace pullback::compiler
