#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "pullback/export.h"

namespace pullback {

/// The type of a tensor's elements. New types are added at the end.
enum class DType : uint8_t {
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex32,  ///< Two `Float16`s, the real part first.
  Complex64,
  Complex128,
  Float8E5M2,  ///< The 8-bit floats can be moved, but not computed with.
  Float8E4M3FN,
  Float8E8M0,
  HiFloat8,
};

/// The bytes in one element. Throws `InvalidArgument` for a value outside the enum, as `name_of` does.
PULLBACK_API size_t size_of(DType dtype);

/// The name in NumPy's style, such as "float32".
PULLBACK_API std::string_view name_of(DType dtype);

/// Storage for an IEEE half-precision number. Construction rounds once, to nearest even.
struct PULLBACK_API Float16 {
  Float16() = default;
  explicit Float16(double value);
  explicit operator float() const;

  uint16_t bits;
};

/// Storage for a bfloat16 number. Construction rounds once, to nearest even.
struct PULLBACK_API BFloat16 {
  BFloat16() = default;
  explicit BFloat16(double value);
  explicit operator float() const;

  uint16_t bits;
};

namespace detail {
template <class T>
struct DTypeOf;
template <DType kDType>
using IsDType = std::integral_constant<DType, kDType>;
// clang-format off
template <> struct DTypeOf<bool> : IsDType<DType::Bool> {};
template <> struct DTypeOf<int8_t> : IsDType<DType::Int8> {};
template <> struct DTypeOf<int16_t> : IsDType<DType::Int16> {};
template <> struct DTypeOf<int32_t> : IsDType<DType::Int32> {};
template <> struct DTypeOf<int64_t> : IsDType<DType::Int64> {};
template <> struct DTypeOf<uint8_t> : IsDType<DType::UInt8> {};
template <> struct DTypeOf<uint16_t> : IsDType<DType::UInt16> {};
template <> struct DTypeOf<uint32_t> : IsDType<DType::UInt32> {};
template <> struct DTypeOf<uint64_t> : IsDType<DType::UInt64> {};
template <> struct DTypeOf<Float16> : IsDType<DType::Float16> {};
template <> struct DTypeOf<BFloat16> : IsDType<DType::BFloat16> {};
template <> struct DTypeOf<float> : IsDType<DType::Float32> {};
template <> struct DTypeOf<double> : IsDType<DType::Float64> {};
template <> struct DTypeOf<std::complex<float>> : IsDType<DType::Complex64> {};
template <> struct DTypeOf<std::complex<double>> : IsDType<DType::Complex128> {};
// clang-format on
}  // namespace detail

/// The dtype of a C++ type.
template <class T>
inline constexpr DType dtype_of = detail::DTypeOf<std::remove_cv_t<T>>::value;

}  // namespace pullback
