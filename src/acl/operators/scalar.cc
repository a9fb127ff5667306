#include "acl/operators/scalar.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>

#include "acl/operators/view.h"
#include "acl/runtime/data_types.h"

namespace pullback::acl {
namespace {

using Bytes = std::vector<std::byte>;
__extension__ using Whole = __int128;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Number {
  double real = 0;
  double imaginary = 0;
  std::optional<Whole> whole = {};  ///< If it came from an integer, which `real` may have rounded.
};

template <class T>
T read(const Bytes& bytes, size_t index = 0) {
  T value;
  std::memcpy(&value, &bytes[index * sizeof(T)], sizeof(T));
  return value;
}

template <class... T>
Bytes bytes_of(T... values) {
  const auto bytes = std::bit_cast<std::array<std::byte, (sizeof(T) + ...)>>(std::array{values...});
  return {bytes.begin(), bytes.end()};
}

double magnitude_of(int code, int fraction_bits, int bias) {
  const int exponent = code >> fraction_bits;
  const int significand = (code & ((1 << fraction_bits) - 1)) + (exponent > 0 ? 1 << fraction_bits : 0);
  return std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
}

// A prefix code gives the width of the exponent, which is a sign and then a magnitude without its leading one.
double hifloat8_magnitude(int code) {
  if (code == 0x6F) return kInfinity;
  if (code < 0x08) return code == 0 ? 0 : std::ldexp(1, code - 23);
  const int width = code >= 0x20 ? (code >> 5) + 1 : code >> 4;
  const int fraction_bits = std::min(5 - width, 3);
  int exponent = 0;
  if (width > 0) {
    const int top = 1 << (width - 1);
    const int field = code >> fraction_bits;
    exponent = ((field & top) != 0 ? -1 : 1) * (top | (field & (top - 1)));
  }
  return std::ldexp((1 << fraction_bits) | (code & ((1 << fraction_bits) - 1)), exponent - fraction_bits);
}

/// The value of a code of an 8-bit or 4-bit float, or nothing for any other type.
std::optional<double> small_float(int type, int code) {
  const int sign_bit = is_packed(type) ? 0x08 : 0x80;
  const double sign = (code & sign_bit) != 0 ? -1 : 1;
  const int rest = code & (sign_bit - 1);
  switch (type) {
    case ACL_FLOAT8_E5M2: return sign * (rest > 0x7C ? kNan : rest == 0x7C ? kInfinity : magnitude_of(rest, 2, 15));
    case ACL_FLOAT8_E4M3FN: return sign * (rest == 0x7F ? kNan : magnitude_of(rest, 3, 7));
    case ACL_FLOAT8_E8M0: return code == 0xFF ? kNan : std::ldexp(1, code - 127);
    case ACL_HIFLOAT8: return code == 0x80 ? kNan : sign * hifloat8_magnitude(rest);
    case ACL_FLOAT4_E2M1: return sign * magnitude_of(rest, 1, 1);
    case ACL_FLOAT4_E1M2: return sign * magnitude_of(rest, 2, 1);
    default: return std::nullopt;
  }
}

// There are so few codes that trying each is simpler than a rounding rule for each format. Finite values saturate.
uint8_t nearest_code(int type, double value) {
  const int codes = is_packed(type) ? 16 : 256;
  std::vector<double> values(codes);
  double largest = 0;
  for (int code = codes - 1; code >= 0; --code) {
    const double candidate = values[code] = small_float(type, code).value_or(kNan);
    if (std::isnan(value) && std::isnan(candidate)) return code;
    if (candidate == value && std::signbit(candidate) == std::signbit(value)) return code;
    if (std::isfinite(candidate)) largest = std::max(largest, candidate);
  }
  const double target = std::isnan(value) ? 0 : std::clamp(value, type == ACL_FLOAT8_E8M0 ? 0 : -largest, largest);
  const bool ties_away = type == ACL_HIFLOAT8 || type == ACL_FLOAT8_E8M0;
  const auto rank = [&](int code) {
    return std::array<double, 3>{std::abs(values[code] - target), ties_away ? -std::abs(values[code]) : code % 2,
                                 std::signbit(values[code]) == std::signbit(target) ? 0.0 : 1.0};
  };
  int best = 0;
  for (int code = 1; code < codes; ++code) {
    if (std::isfinite(values[code]) && rank(code) < rank(best)) best = code;
  }
  return best;
}

template <class T>
Number read_integer(const Bytes& bytes) {
  return {static_cast<double>(read<T>(bytes)), 0, read<T>(bytes)};
}

Number number_of(const ScalarObject& scalar, std::string_view name) {
  const Bytes& bytes = scalar.bytes;
  switch (scalar.data_type) {
    case ACL_BOOL: return {read<uint8_t>(bytes) != 0 ? 1.0 : 0.0};
    case ACL_INT8: return read_integer<int8_t>(bytes);
    case ACL_INT16: return read_integer<int16_t>(bytes);
    case ACL_INT32: return read_integer<int32_t>(bytes);
    case ACL_INT64: return read_integer<int64_t>(bytes);
    case ACL_UINT8: return read_integer<uint8_t>(bytes);
    case ACL_UINT16: return read_integer<uint16_t>(bytes);
    case ACL_UINT32: return read_integer<uint32_t>(bytes);
    case ACL_UINT64: return read_integer<uint64_t>(bytes);
    case ACL_FLOAT16: return {static_cast<float>(read<Float16>(bytes))};
    case ACL_BF16: return {static_cast<float>(read<BFloat16>(bytes))};
    case ACL_FLOAT: return {read<float>(bytes)};
    case ACL_DOUBLE: return {read<double>(bytes)};
    case ACL_COMPLEX32: return {static_cast<float>(read<Float16>(bytes)), static_cast<float>(read<Float16>(bytes, 1))};
    case ACL_COMPLEX64: return {read<float>(bytes), read<float>(bytes, 1)};
    case ACL_COMPLEX128: return {read<double>(bytes), read<double>(bytes, 1)};
    default: break;
  }
  if (const auto value = bytes.empty() ? std::nullopt : small_float(scalar.data_type, read<uint8_t>(bytes)))
    return {*value};
  fail("{} has dtype {} but must be a bool, an integer, a float or a complex number", name,
       data_type_name(scalar.data_type));
}

template <class T>
Bytes integer_bytes(const Number& number) {
  if (number.whole) return bytes_of(static_cast<T>(*number.whole));
  const auto truncated = static_cast<Whole>(std::isnan(number.real) ? 0 : std::clamp(number.real, -0x1p64, 0x1p64));
  return bytes_of(
      static_cast<T>(std::clamp<Whole>(truncated, std::numeric_limits<T>::min(), std::numeric_limits<T>::max())));
}

Bytes bytes_as(int type, const Number& number) {
  const float single = number.whole ? static_cast<float>(*number.whole) : static_cast<float>(number.real);
  switch (type) {
    case ACL_BOOL: return bytes_of(number.real != 0 || number.imaginary != 0);
    case ACL_INT8: return integer_bytes<int8_t>(number);
    case ACL_INT16: return integer_bytes<int16_t>(number);
    case ACL_INT32: return integer_bytes<int32_t>(number);
    case ACL_INT64: return integer_bytes<int64_t>(number);
    case ACL_UINT8: return integer_bytes<uint8_t>(number);
    case ACL_UINT16: return integer_bytes<uint16_t>(number);
    case ACL_UINT32: return integer_bytes<uint32_t>(number);
    case ACL_UINT64: return integer_bytes<uint64_t>(number);
    case ACL_FLOAT16: return bytes_of(Float16(number.real));
    case ACL_BF16: return bytes_of(BFloat16(number.real));
    case ACL_FLOAT: return bytes_of(single);
    case ACL_DOUBLE: return bytes_of(number.real);
    case ACL_COMPLEX32: return bytes_of(Float16(number.real), Float16(number.imaginary));
    case ACL_COMPLEX64: return bytes_of(single, static_cast<float>(number.imaginary));
    case ACL_COMPLEX128: return bytes_of(number.real, number.imaginary);
    default: return bytes_of(nearest_code(type, number.real));
  }
}

}  // namespace

Bytes convert_scalar(const ScalarObject& scalar, std::string_view name, int type) {
  const Number number = number_of(scalar, name);
  // Copying keeps the payload of a NaN.
  Bytes bytes = scalar.data_type == type && type != ACL_BOOL ? scalar.bytes : bytes_as(type, number);
  if (is_packed(type)) bytes[0] = (bytes[0] & std::byte{0x0F}) | bytes[0] << 4;
  return bytes;
}

}  // namespace pullback::acl
