// A decomposition stands in the IR as its values, which have no derivatives, and as marks that say what they are.
// Differentiation works out the derivatives from those, so a kernel that is only run pays nothing for them.
#pragma once

#include "compiler/library/factors.h"

namespace pullback::compiler::library {

/// How many times a decomposition can be differentiated.
constexpr int kHighestOrder = 3;

/// The operands of a `Decomposed`.
struct Decomposition {
  enum class Kind : uint8_t {
    Singular,  ///< Its results are `u`, the values and `v`.
    Eigen,     ///< `u` and the values, of the matrix's symmetric part.
    Polar,     ///< The rotation and the stretch.
  };

  Kind kind;
  Matrix matrix;
  Factors factors;

  /// Emits the mark, and gives each of `results` as a `Factor` of it.
  Numbers mark(const Numbers& results) const;
  static Decomposition of(Emitter& emitter, const Instruction& mark);
};

Decomposition::Kind kind_of_mark(const Instruction& mark);
int size_of_mark(const Instruction& mark);
/// The operands of a `Decomposed` that are the matrix. They come first.
size_t count_entries(const Instruction& mark);

/// The results of a decomposition of this kind, as `Factor`s number them.
Numbers results_of(Decomposition::Kind kind, const Factors& factors);

/// Where two values differ by less than this part of their size, rounding in `type` ruins derivatives of this `order`,
/// which divide by that power of the gap. `wanted` is the type of the results.
double narrowest_gap(int order, Type type, Type wanted);

/// Zero, and so are its derivatives up to `order`. Asking for a higher one along `variation` fails the launch.
/// An order of minus infinity refuses even an adjoint of zero.
inline Number rough(Number variation, Number order) { return apply(Op::Rough, variation, order); }

/// Weights by which the derivatives in a sum will not cancel by chance.
double unlikely_weight(size_t term);
/// Such a sum.
Number mixture(const Numbers& numbers);

}  // namespace pullback::compiler::library
