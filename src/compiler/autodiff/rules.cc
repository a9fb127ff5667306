#include "compiler/autodiff/rules.h"

#include <limits>

namespace pullback::compiler {
namespace {

Term apply(Op op, Term a) { return {a.emitter, a.emitter->apply(op, a.value)}; }
Term apply(Op op, Term a, Term b) { return {a.emitter, a.emitter->apply(op, a.value, b.value)}; }
Term like(Term model, double number) { return {model.emitter, model.emitter->number(model.value.type, number)}; }
Term where(Term condition, Term a, Term b) { return {a.emitter, a.emitter->select(condition.value, a.value, b.value)}; }

Term operator-(Term a) { return apply(Op::Neg, a); }
Term operator+(Term a, Term b) { return apply(Op::Add, a, b); }
Term operator-(Term a, Term b) { return apply(Op::Sub, a, b); }
Term operator*(Term a, Term b) { return apply(Op::Mul, a, b); }
Term operator/(Term a, Term b) { return apply(Op::Div, a, b); }
Term operator<(Term a, Term b) { return apply(Op::Lt, a, b); }
Term operator&&(Term a, Term b) { return apply(Op::And, a, b); }
Term square(Term a) { return a * a; }
Term reciprocal(Term a) { return like(a, 1) / a; }
Term is_zero(Term a) { return apply(Op::Eq, a, like(a, 0)); }
Term zero_where(Term condition, Term a) { return where(condition, like(a, 0), a); }

Term times(const Site& s, Term partial) { return apply(Op::Scale, s.seed, partial); }

Term is_finite(Term a) { return apply(Op::Abs, a) < like(a, std::numeric_limits<double>::infinity()); }

Term is_normal(Term a) {
  const double least =
      a.value.type == Type::F32 ? std::numeric_limits<float>::min() : std::numeric_limits<double>::min();
  return like(a, least) < apply(Op::Abs, a) && is_finite(a);
}

// A product that must be zero under the condition. Where it is so by itself, it keeps its own derivatives.
Term vanishing(Term condition, Term product) {
  return zero_where(condition && apply(Op::Not, is_finite(product)), product);
}

// The seed times `partial`, which is `first * second`. If that is out of range, both factors lie on one side of 1, so
// taking them in turn leads straight from the seed to the result.
Term times(const Site& s, Term partial, Term first, Term second) {
  const Term fits = is_normal(partial);
  return apply(Op::Scale, where(fits, s.seed, times(s, first)), where(fits, partial, second));
}

// For a function that levels off. A tangent that overflowed on its way there, as in a sigmoid, ends where the slope has
// vanished, just as the adjoint that comes the other way does.
Term levelling(const Site& s, Term partial, Term product) {
  return s.is_forward ? zero_where(is_zero(partial) && apply(Op::Not, is_finite(s.seed)), product) : product;
}

// The seed goes to the operand that was chosen, `first` if the condition holds, and exactly zero to the other.
Term chosen(const Site& s, Term condition, size_t first) {
  const Term zero = like(s.seed, 0);
  return s.operand == first ? where(condition, s.seed, zero) : where(condition, zero, s.seed);
}

Term arcsine_slope(Term x) { return reciprocal(apply(Op::Sqrt, (like(x, 1) - x) * (like(x, 1) + x))); }

constexpr Rule kRules[] = {
    // The caller converts the seed.
    {Op::Cast, [](const Site& s) { return s.seed; }},
    {Op::Keep, [](const Site& s) { return s.seed; }},
    {Op::Neg, [](const Site& s) { return -s.seed; }},
    {Op::Abs,
     [](const Site& s) {
       const Term x = s.input(0);
       return zero_where(is_zero(x), where(x < like(x, 0), -s.seed, s.seed));
     }},
    {Op::Sqrt, [](const Site& s) { return times(s, like(s.seed, 0.5) * reciprocal(s.output())); }, 0.1, 9},
    {Op::NormRoot,
     [](const Site& s) {
       const Term half_slope = s.operand == 0 ? like(s.seed, 0.5) : s.input(s.operand);
       return apply(Op::Scale, zero_where(is_zero(s.output()), s.seed), half_slope * reciprocal(s.output()));
     },
     0.1, 9},
    {Op::Exp, [](const Site& s) { return levelling(s, s.output(), times(s, s.output())); }},
    {Op::Log, [](const Site& s) { return times(s, reciprocal(s.input(0))); }, 0.1, 50},
    {Op::Sin, [](const Site& s) { return times(s, apply(Op::Cos, s.input(0))); }, -7, 7},
    {Op::Cos, [](const Site& s) { return times(s, -apply(Op::Sin, s.input(0))); }, -7, 7},
    {Op::Tan, [](const Site& s) { return times(s, like(s.seed, 1) + square(s.output())); }, -1.3, 1.3},
    {Op::Tanh,
     [](const Site& s) {
       // 1 - tanh^2 would cancel to nothing long before the slope is out of range.
       // `Abs` would put a kink at zero into higher derivatives.
       const Term x = s.input(0);
       const Term decay = apply(Op::Exp, like(x, -2) * where(x < like(x, 0), -x, x));
       const Term slope = like(decay, 4) * decay / square(like(decay, 1) + decay);
       return levelling(s, slope, times(s, slope));
     }},
    {Op::Asin, [](const Site& s) { return times(s, arcsine_slope(s.input(0))); }, -0.9, 0.9},
    {Op::Acos, [](const Site& s) { return times(s, -arcsine_slope(s.input(0))); }, -0.9, 0.9},
    {Op::ToHalf, [](const Site& s) { return s.seed; }},
    {Op::Add, [](const Site& s) { return s.seed; }},
    {Op::Sub, [](const Site& s) { return s.operand == 0 ? s.seed : -s.seed; }},
    {Op::Mul, [](const Site& s) { return times(s, s.input(1 - s.operand)); }},
    {Op::Scale,
     [](const Site& s) {
       // This shares the value's own test for zero, which matters in the tangent of a whole reverse.
       if (s.operand == 1 && s.is_forward) return apply(Op::Scale, s.input(0), s.seed);
       const Term product = times(s, s.input(1 - s.operand));
       return s.operand == 0 ? product : vanishing(is_zero(s.input(0)), product);
     }},
    {Op::Div,
     [](const Site& s) {
       const Term inverse = reciprocal(s.input(1));
       if (s.operand == 0) return times(s, inverse);
       const Term slope = s.output() * inverse;
       return -levelling(s, slope, times(s, slope, s.output(), inverse));
     },
     0.3, 4},
    {Op::Mod,
     [](const Site& s) { return s.operand == 0 ? s.seed : -times(s, apply(Op::FloorDiv, s.input(0), s.input(1))); },
     0.3, 4},
    {Op::Pow,
     [](const Site& s) {
       const Term base = s.input(0);
       const Term exponent = s.input(1);
       const Term power = s.output();
       if (s.operand == 1) {
         const Term logarithm = apply(Op::Log, base);
         return zero_where(is_zero(power), times(s, power * logarithm, power, logarithm));
       }
       const Term slope = exponent * apply(Op::Pow, base, exponent - like(base, 1));
       const Term product = where(is_normal(power), times(s, slope, power, exponent / base), times(s, slope));
       return vanishing(is_zero(exponent), levelling(s, slope, product));
     },
     0.3, 3},
    {Op::Atan2,
     [](const Site& s) {
       // Scaled first, so that the squares neither underflow nor overflow.
       const Term size = apply(Op::Max, apply(Op::Abs, s.input(0)), apply(Op::Abs, s.input(1)));
       const Term y = s.input(0) / size;
       const Term x = s.input(1) / size;
       const Term slope = (s.operand == 0 ? x : -y) / (square(x) + square(y)) / size;
       return zero_where(apply(Op::Eq, size, like(size, std::numeric_limits<double>::infinity())),
                         levelling(s, slope, times(s, slope)));
     }},
    {Op::Graft, [](const Site& s) { return s.seed; }},
    {Op::Rough,
     [](const Site& s) {
       const Term order = s.input(1);
       const Term one = like(order, 1);
       // Chosen twice, so that its own derivative is refused only then, in either mode.
       const Term has_more = like(order, 0) < order;
       const Term asked = s.is_forward ? s.seed : where(is_finite(order), s.seed, one);
       const Term refusal = zero_where(has_more, apply(Op::Rough, zero_where(has_more, asked), -one));
       return times(s, apply(Op::Rough, s.input(0), order - one)) + refusal;
     }},
    // A tie goes to the second operand, as in Taichi.
    {Op::Min, [](const Site& s) { return chosen(s, s.input(0) < s.input(1), 0); }},
    {Op::Max, [](const Site& s) { return chosen(s, s.input(1) < s.input(0), 0); }},
    {Op::Select, [](const Site& s) { return chosen(s, s.input(0), 1); }},
};

}  // namespace

std::span<const Rule> all_rules() { return kRules; }

const Rule* find_rule(Op op) {
  for (const Rule& rule : kRules) {
    if (rule.op == op) return &rule;
  }
  return nullptr;
}

}  // namespace pullback::compiler
