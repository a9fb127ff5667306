// What float instructions share. Their modifiers become extra instructions around a plain one, so the plain ones, which
// are nearly all that run, pay nothing for them. An f16 is computed as a double, which rounds to the same result.
#pragma once

#include <cmath>
#include <limits>

#include "instructions/lanes.h"
#include "ptx/statement.h"

namespace pullback::simulator {

enum class Rounding : int8_t { Unspecified = -1, Nearest, Zero, Down, Up };

// Arithmetic in f32 gives one NaN, whatever went in.
inline float canonical(float value) { return std::isnan(value) ? std::bit_cast<float>(0x7fffffffU) : value; }
inline double canonical(double value) { return value; }

template <class T>
T flushed(T value) {
  return std::abs(value) < std::numeric_limits<T>::min() ? std::copysign(T{0}, value) : value;
}

Rounding take_rounding(Statement& s);
void emit_rounded(Statement& s, Rounding rounding, Handler run, std::initializer_list<Slot> slots);

// Reads a float, flushes it if `flush`, and widens it if it is an f16.
Slot float_input(Statement& s, Type type, bool flush);
// Emits what .ftz and .sat do to a result.
void finish_float(Statement& s, Type type, Slot result, bool flush, bool saturate);
// From a double, in the host's rounding mode.
Handler narrow_to_half();

}  // namespace pullback::simulator
