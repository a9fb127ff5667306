// Float arithmetic. An approximate instruction gives the host's accurate result, which is within its error bound.
#include <functional>

#include "instructions/rounding.h"

namespace pullback::simulator {
namespace {

template <class Function>
struct Canonical {
  auto operator()(auto... arguments) const { return canonical(Function{}(arguments...)); }
};

template <int arity, class Function>
Handler arithmetic(Type type, Function /*function*/) {
  return for_float(type, []<class T>(T) {
    if constexpr (arity == 1) return unary<T>(Canonical<Function>{});
    if constexpr (arity == 2) return binary<T>(Canonical<Function>{});
    if constexpr (arity == 3) return ternary<T>(Canonical<Function>{});
  });
}

struct Form {
  Type type;
  int arity;
  Rounding rounding = Rounding::Nearest;
  bool may_saturate = false;
  bool may_flush_doubles = false;
};

void emit(Statement& s, const Form& form, Handler run) {
  if (form.type == F16 && form.rounding > Rounding::Nearest) s.fail("f16 arithmetic only rounds to nearest");
  const bool flush = (form.type != F64 || form.may_flush_doubles) && s.take("ftz");
  const bool saturate = form.type != F64 && form.may_saturate && s.take("sat");
  const Slot d = s.output(form.type);
  std::array<Slot, 3> inputs{};
  for (int index = 0; index < form.arity; ++index) inputs[index] = float_input(s, form.type, flush);
  emit_rounded(s, form.rounding, run, {d, inputs[0], inputs[1], inputs[2]});
  if (form.type == F16) s.emit(narrow_to_half(), {d, d});
  finish_float(s, form.type, d, flush, saturate);
}

Rounding required_rounding(Statement& s) { return static_cast<Rounding>(s.take_one({"rn", "rz", "rm", "rp"})); }

template <class Function>
void decode_basic(Statement& s) {
  const Type type = s.take_type(kFloats | F16);
  Handler run = arithmetic<2>(type, Function{});
  if (type == F32 && s.opcode() == "mul" && s.has_fault(PlantedFault::Arithmetic)) {
    run = binary<float>([](float a, float b) { return std::nextafter(canonical(a * b), 0.0F); });
  }
  emit(s, {type, 2, take_rounding(s), true}, run);
}

void decode_fma(Statement& s) {
  const Type type = s.take_type(kFloats | F16);
  emit(s, {type, 3, required_rounding(s), true},
       arithmetic<3>(type, [](auto a, auto b, auto c) { return std::fma(a, b, c); }));
}

void decode_div(Statement& s) {
  const Type type = s.take_type(kFloats);
  const bool approximate = type == F32 && s.take_any({"approx", "full"}) >= 0;
  emit(s, {type, 2, approximate ? Rounding::Nearest : required_rounding(s)}, arithmetic<2>(type, std::divides<>{}));
}

void decode_rcp(Statement& s) {
  const Type type = s.take_type(kFloats);
  const bool approximate = s.take("approx");
  emit(s, {type, 1, approximate ? Rounding::Nearest : required_rounding(s), false, approximate},
       arithmetic<1>(type, [](auto a) { return 1 / a; }));
}

void decode_sqrt(Statement& s) {
  const Type type = s.take_type(kFloats);
  const bool approximate = type == F32 && s.take("approx");
  emit(s, {type, 1, approximate ? Rounding::Nearest : required_rounding(s)},
       arithmetic<1>(type, [](auto a) { return std::sqrt(a); }));
}

template <class Function>
void decode_approximation(Statement& s, Types types, Function function) {
  s.take_one({"approx"});
  const Type type = s.take_type(types);
  emit(s, {.type = type, .arity = 1, .may_flush_doubles = true}, arithmetic<1>(type, function));
}

// A NaN loses to a number, and -0 is less than +0.
template <bool maximum>
void decode_extreme(Statement& s) {
  const Type type = s.take_type(kFloats);
  emit(s, {type, 2}, arithmetic<2>(type, [](auto a, auto b) {
         if (std::isnan(a) || std::isnan(b)) return std::isnan(a) ? b : a;
         const bool less = a == b ? std::signbit(a) : a < b;
         return less == maximum ? b : a;
       }));
}

void decode_neg(Statement& s) {
  const Type type = s.take_type(kFloats | F16);
  emit(s, {type, 1}, arithmetic<1>(type, std::negate<>{}));
}

void decode_abs(Statement& s) {
  const Type type = s.take_type(kFloats | F16);
  emit(s, {type, 1}, arithmetic<1>(type, [](auto a) { return std::abs(a); }));
}

// The sign comes first, unlike in C.
void decode_copysign(Statement& s) {
  const Type type = s.take_type(kFloats);
  s.emit(for_float(type, []<class T>(T) { return binary<T>([](T sign, T a) { return std::copysign(a, sign); }); }),
         {s.output(type), s.input(type), s.input(type)});
}

}  // namespace

void add_float_decoders(Decoders& decoders) {
  decoders.insert({
      {"add", decode_basic<std::plus<>>},
      {"sub", decode_basic<std::minus<>>},
      {"mul", decode_basic<std::multiplies<>>},
      {"fma", decode_fma},
      {"mad", decode_fma},
      {"div", decode_div},
      {"rcp", decode_rcp},
      {"sqrt", decode_sqrt},
      {"min", decode_extreme<false>},
      {"max", decode_extreme<true>},
      {"neg", decode_neg},
      {"abs", decode_abs},
      {"copysign", decode_copysign},
      {"rsqrt", [](Statement& s) { decode_approximation(s, kFloats, [](auto a) { return 1 / std::sqrt(a); }); }},
      {"ex2", [](Statement& s) { decode_approximation(s, F32, [](auto a) { return std::exp2(a); }); }},
      {"lg2", [](Statement& s) { decode_approximation(s, F32, [](auto a) { return std::log2(a); }); }},
      {"sin", [](Statement& s) { decode_approximation(s, F32, [](auto a) { return std::sin(a); }); }},
      {"cos", [](Statement& s) { decode_approximation(s, F32, [](auto a) { return std::cos(a); }); }},
      {"tanh", [](Statement& s) { decode_approximation(s, F32, [](auto a) { return std::tanh(a); }); }},
  });
}

}  // namespace pullback::simulator
