#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace pullback::compiler {

/// Past the builder, `F16` is only the type of elements in memory (ir/halves.h).
enum class Type : uint8_t { Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64 };

constexpr bool is_float(Type type) { return type >= Type::F16; }
constexpr bool is_signed(Type type) { return type >= Type::I8 && type <= Type::I64; }

/// Bytes in memory. A `Bool` takes one.
constexpr int size_of(Type type) {
  constexpr int kSizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8};
  return kSizes[static_cast<int>(type)];
}

/// What values of `type` are held in while they are worked on, and what their derivatives are.
constexpr Type working_type(Type type) { return type == Type::F16 ? Type::F32 : type; }

std::string_view name_of(Type type);

/// The type of `a + b`: float beats integer at any width, then the wider wins, then unsigned.
Type promote(Type a, Type b);

/// One value of a type that the holder knows. The low bytes are its image in memory; integers are extended to 64 bits.
struct Scalar {
  uint64_t bits = 0;

  /// Wraps to an integer type and rounds to a float type.
  static Scalar of_int(Type type, int64_t value);
  /// Truncates to an integer type. NaN and values out of range give the lowest `I32` or `I64`, wrapped to the type,
  /// so that they are out of range as an index too.
  static Scalar of_float(Type type, double value);
  static Scalar read(Type type, const std::byte* address);

  void write(Type type, std::byte* address) const;
  int64_t as_int() const { return static_cast<int64_t>(bits); }
  /// The nearest double, for any type.
  double as_double(Type type) const;
  std::string to_string(Type type) const;

  bool operator==(const Scalar&) const = default;
};

}  // namespace pullback::compiler
