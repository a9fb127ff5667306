#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace pullback::simulator {

// One bit each, so that a set of types is their union.
enum Type : uint32_t {
  B8 = 1 << 0,
  B16 = 1 << 1,
  B32 = 1 << 2,
  B64 = 1 << 3,
  U8 = 1 << 4,
  U16 = 1 << 5,
  U32 = 1 << 6,
  U64 = 1 << 7,
  S8 = 1 << 8,
  S16 = 1 << 9,
  S32 = 1 << 10,
  S64 = 1 << 11,
  Pred = 1 << 12,
  F16 = 1 << 13,
  F32 = 1 << 14,
  F64 = 1 << 15,
};
using Types = uint32_t;

// Only loads, stores and conversions take single bytes.
inline constexpr Types kBytes = B8 | U8 | S8;
inline constexpr Types kBits = B16 | B32 | B64;
inline constexpr Types kUnsigned = U16 | U32 | U64;
inline constexpr Types kSigned = S16 | S32 | S64;
inline constexpr Types kIntegers = kUnsigned | kSigned;
inline constexpr Types kFloats = F32 | F64;
inline constexpr Types kValues = kBits | kIntegers | kFloats;

constexpr bool is_in(Type type, Types set) { return (type & set) != 0; }

constexpr uint32_t size_of(Type type) {
  if (is_in(type, kBytes | Pred)) return 1;
  if (is_in(type, B16 | U16 | S16 | F16)) return 2;
  return is_in(type, B32 | U32 | S32 | F32) ? 4 : 8;
}

inline std::optional<Type> type_named(std::string_view name) {
  if (name == "pred") return Pred;
  constexpr std::array<std::string_view, 4> kWidths = {"8", "16", "32", "64"};
  const size_t family = name.empty() ? name.npos : std::string_view("busf").find(name[0]);
  for (size_t width = 0; width < kWidths.size() && family != name.npos; ++width) {
    if (name.substr(1) == kWidths[width] && name != "f8") return static_cast<Type>(1U << (family * 4 + width));
  }
  return std::nullopt;
}

}  // namespace pullback::simulator
