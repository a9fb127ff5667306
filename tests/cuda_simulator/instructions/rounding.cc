#include "instructions/rounding.h"

#include <algorithm>
#include <cfenv>

namespace pullback::simulator {
namespace {

constexpr uint16_t kHalfSign = 0x8000;
constexpr uint16_t kHalfInfinity = 0x7c00;
constexpr uint16_t kHalfOne = 0x3c00;

// The call through a pointer keeps the compiler from moving arithmetic across the change of mode.
void run_rounded(const Instruction& instruction, Warp& warp, Mask lanes) {
  constexpr std::array kModes = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  std::fesetround(kModes[instruction.mode]);
  instruction.inner(instruction, warp, lanes);
  std::fesetround(FE_TONEAREST);
}

double widen_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  double value = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 31) value = fraction == 0 ? HUGE_VAL : std::numeric_limits<double>::quiet_NaN();
  return (bits & kHalfSign) != 0 ? -value : value;
}

uint16_t narrow_half(double value) {
  if (std::isnan(value)) return 0x7fff;
  const uint16_t sign = std::signbit(value) ? kHalfSign : 0;
  if (std::isinf(value)) return sign | kHalfInfinity;
  // Whatever is too large rounds as this does, which lies between the largest f16 and the next power of two.
  value = std::clamp(value, -65535.0, 65535.0);
  const int exponent = value == 0 ? -14 : std::max(std::ilogb(value), -14);
  const auto units = static_cast<int>(std::abs(std::nearbyint(std::ldexp(value, 10 - exponent))));
  return sign | ((exponent + 14) * 1024 + units);
}

Handler flush_handler(Type type) {
  if (type != F16) return for_float(type, []<class T>(T) { return unary<T>([](T a) { return flushed(a); }); });
  return unary<uint16_t>([](uint16_t a) { return (a & kHalfInfinity) == 0 ? a & kHalfSign : a; });
}

Handler saturate_handler(Type type) {
  if (type == F16) return unary<uint16_t>([](uint16_t a) { return a > kHalfInfinity ? 0 : std::min(a, kHalfOne); });
  return for_float(type, []<class T>(T) { return unary<T>([](T a) { return a > 0 ? std::min(a, T{1}) : T{0}; }); });
}

}  // namespace

Rounding take_rounding(Statement& s) { return static_cast<Rounding>(s.take_any({"rn", "rz", "rm", "rp"})); }

void emit_rounded(Statement& s, Rounding rounding, Handler run, std::initializer_list<Slot> slots) {
  Instruction& instruction = s.emit(run, slots);
  if (rounding <= Rounding::Nearest) return;
  instruction.inner = std::exchange(instruction.run, run_rounded);
  instruction.mode = static_cast<uint8_t>(rounding);
}

Slot float_input(Statement& s, Type type, bool flush) {
  Slot value = s.input(type);
  if (flush) value = s.compute(flush_handler(type), value);
  return type == F16 ? s.compute(unary<uint16_t>([](uint16_t a) { return widen_half(a); }), value) : value;
}

void finish_float(Statement& s, Type type, Slot result, bool flush, bool saturate) {
  if (flush) s.emit(flush_handler(type), {result, result});
  if (saturate) s.emit(saturate_handler(type), {result, result});
}

Handler narrow_to_half() {
  return unary<double>([](double a) { return narrow_half(a); });
}

}  // namespace pullback::simulator
