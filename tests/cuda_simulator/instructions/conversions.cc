#include <algorithm>

#include "instructions/rounding.h"

namespace pullback::simulator {
namespace {

constexpr Types kAllIntegers = kIntegers | U8 | S8;

Handler extend(Type type) {
  return for_integer_or_byte(type, []<class T>(T) { return unary<T>([](T a) { return a; }); });
}

template <class From>
Handler clamp_to(Type type) {
  return for_integer_or_byte(type, []<class T>(T) {
    using Limits = std::numeric_limits<T>;
    return unary<From>([](From a) { return static_cast<T>(std::clamp<__int128_t>(a, Limits::min(), Limits::max())); });
  });
}

void integer_to_integer(Statement& s, Type to, Type from) {
  const Slot d = s.output(to, true);
  const Slot a = s.input(from, true);
  const bool from_signed = is_in(from, kSigned | S8);
  if (s.take("sat")) {
    s.emit(from_signed ? clamp_to<int64_t>(to) : clamp_to<uint64_t>(to), {d, s.compute(extend(from), a)});
  } else if (size_of(to) <= size_of(from)) {
    s.emit(extend(to), {d, a});
  } else {
    s.emit(extend(from), {d, a});
    // The register may be wider than the type, and is then filled as the type says.
    if (from_signed && is_in(to, U16 | U32)) s.emit(extend(to), {d, d});
  }
}

void integer_to_float(Statement& s, Type to, Type from) {
  const auto rounding = static_cast<Rounding>(s.take_one({"rn", "rz", "rm", "rp"}));
  const bool flush = to == F32 && s.take("ftz");
  const Slot d = s.output(to);
  const Handler run = for_integer_or_byte(from, [&]<class From>(From) {
    // Some hosts convert an unsigned 0 by a subtraction, which gives -0 when rounding down.
    return for_float(to, []<class T>(T) { return unary<From>([](From a) { return a == 0 ? 0 : static_cast<T>(a); }); });
  });
  emit_rounded(s, rounding, run, {d, s.input(from, true)});
  if (to == F16) emit_rounded(s, rounding, narrow_to_half(), {d, d});
  finish_float(s, to, d, flush, s.take("sat"));
}

Handler round_to_whole(Type type, Rounding rounding) {
  return for_float(type, [&]<class T>(T) {
    switch (rounding) {
      case Rounding::Zero: return unary<T>([](T a) { return canonical(std::trunc(a)); });
      case Rounding::Down: return unary<T>([](T a) { return canonical(std::floor(a)); });
      case Rounding::Up: return unary<T>([](T a) { return canonical(std::ceil(a)); });
      default: return unary<T>([](T a) { return canonical(std::nearbyint(a)); });
    }
  });
}

// The third slot holds what a NaN becomes.
void float_to_integer(Statement& s, Type to, Type from) {
  const auto rounding = static_cast<Rounding>(s.take_one({"rni", "rzi", "rmi", "rpi"}));
  s.take("sat");  // It always does.
  const Slot d = s.output(to, true);
  const Slot whole = s.compute(round_to_whole(from, rounding), float_input(s, from, from == F32 && s.take("ftz")));
  const Handler run = for_integer_or_byte(to, [&]<class T>(T) {
    return for_float(from, []<class From>(From) {
      return lanewise<From, T>([](From a, T for_nan) {
        using Limits = std::numeric_limits<T>;
        if (std::isnan(a)) return for_nan;
        if (a <= static_cast<From>(Limits::min())) return Limits::min();
        return a >= static_cast<From>(Limits::max()) ? Limits::max() : static_cast<T>(a);
      });
    });
  });
  const bool nan_sets_top_bit = from == F64 || size_of(to) == 8;
  s.emit(run, {d, whole, s.constant(nan_sets_top_bit ? uint64_t{1} << (size_of(to) * 8 - 1) : 0)});
}

void float_to_float(Statement& s, Type to, Type from) {
  const bool flush = (to == F32 || from == F32) && s.take("ftz");
  Rounding rounding = Rounding::Nearest;
  if (size_of(to) < size_of(from)) rounding = static_cast<Rounding>(s.take_one({"rn", "rz", "rm", "rp"}));
  const Slot d = s.output(to);
  Slot a = float_input(s, from, flush && from == F32);
  if (to == from) {
    const auto whole = static_cast<Rounding>(s.take_any({"rni", "rzi", "rmi", "rpi"}));
    if (whole != Rounding::Unspecified) a = s.compute(round_to_whole(from, whole), a);
  }
  const Handler run = for_float(from, [&]<class From>(From) {
    return for_float(to, []<class T>(T) { return unary<From>([](From x) { return canonical(static_cast<T>(x)); }); });
  });
  emit_rounded(s, rounding, run, {d, a});
  if (to == F16) emit_rounded(s, rounding, narrow_to_half(), {d, d});
  finish_float(s, to, d, flush && to == F32, s.take("sat"));
}

void decode_cvt(Statement& s) {
  const Type to = s.take_type(kAllIntegers | kFloats | F16);
  const Type from = s.take_type(kAllIntegers | kFloats | F16);
  if (is_in(from, kAllIntegers)) {
    (is_in(to, kAllIntegers) ? integer_to_integer : integer_to_float)(s, to, from);
  } else {
    (is_in(to, kAllIntegers) ? float_to_integer : float_to_float)(s, to, from);
  }
}

}  // namespace

void add_conversion_decoders(Decoders& decoders) { decoders.emplace("cvt", decode_cvt); }

}  // namespace pullback::simulator
