#include "acl/runtime/data_types.h"

#include <cmath>

using namespace pullback;

namespace {

constexpr uint16_t kSign = 0x8000;
constexpr uint16_t kTopExponent = 0x7C00;
constexpr uint16_t kExponentStep = 0x0400;
constexpr uint16_t kLargestFinite = 0x7BFF;

}  // namespace

size_t aclDataTypeSize(aclDataType dataType) { return acl::facts_of(dataType).bytes; }

aclFloat16 aclFloatToFloat16(float value) {
  const uint16_t bits = Float16(value).bits;
  if ((bits & kTopExponent) != kTopExponent) return bits;
  return std::signbit(value) ? kSign | kLargestFinite : kLargestFinite;
}

float aclFloat16ToFloat(aclFloat16 value) {
  // What IEEE reads as infinity or NaN is twice the number whose exponent is one lower.
  const bool is_top = (value & kTopExponent) == kTopExponent;
  Float16 half;
  half.bits = is_top ? value - kExponentStep : value;
  return static_cast<float>(half) * (is_top ? 2.0F : 1.0F);
}
