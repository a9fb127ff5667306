#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "compiler/ir/type.h"

namespace pullback::compiler {

/// Every instruction. `evaluate` defines the arithmetic ones, all of which are total: none can trap.
enum class Op : uint8_t {
  // Leaves.
  Const,  ///< `immediate` holds the bits.
  Param,  ///< The launch argument numbered `immediate`.
  Undef,  ///< A value that nothing will look at.

  // Arithmetic.
  Cast,
  Bitcast,  ///< The same bits as another type of that size. To the same type, it only drops the derivative.
  Neg,
  Abs,
  Not,
  Sqrt,
  NormRoot,  ///< The root of the first operand plus the squares of the others. Its derivative at zero is zero.
  Exp,
  Log,
  Sin,
  Cos,
  Tan,
  Tanh,
  Asin,
  Acos,
  Floor,
  Ceil,
  Round,   ///< Halves go away from zero.
  ToHalf,  ///< The nearest value that an `F16` has, with ties to even, in the type of the operand. Its derivative is
           ///< one.
  Add,
  Sub,
  Mul,
  Scale,  ///< `a * b`, but zero whenever `a` is: an adjoint times a partial derivative.
  Div,
  FloorDiv,  ///< For integers, zero for a zero divisor. For floats this and `Mod` are as in NumPy.
  Mod,       ///< `a - b * FloorDiv(a, b)`.
  Pow,
  Atan2,
  Graft,  ///< `a`, with the derivative of `a + b`: for a value whose derivative is known apart from its algorithm.
  Rough,  ///< Zero, as a function of `a` that has only `b` derivatives. If `b < 0` and `a != 0`, it fails the launch.
  Min,    ///< `a < b ? a : b`.
  Max,    ///< `a > b ? a : b`.
  And,
  Or,
  Xor,
  Shl,  ///< The count is taken modulo the width.
  Shr,
  Eq,
  Ne,
  Lt,
  Le,
  Select,

  // Memory. The operands are one `I32` index per axis, counted from zero, and then the value if there is one.
  Load,
  Store,
  Atomic,  ///< `element = combine(value, element)`. The optional result is the old element.

  // Mutable locals, numbered by `immediate`. `promote_variables` removes them.
  Get,
  Set,

  /// Gives its first operand, which may be a fault to use. The second is the index, the divisor, or whether a bound is
  /// too wide, for the `FaultSite` numbered `immediate`. `check_faults` removes it.
  Doubt,

  /// Marks a decomposition (library/marks.h). Its result only links it to its `Factor`s.
  Decomposed,
  /// Gives its first operand, which is the result numbered `immediate` of the decomposition that the second marks.
  Factor,

  /// Gives its first operand. If the second is not zero, a derivative that comes back to it would need a value that has
  /// been overwritten, and its reverse notes the second in `place` (autodiff/recovery.h).
  Lost,

  /// Prints, or fails the launch with, the message numbered `immediate`. The operands fill its fields.
  Report,

  /// The threads of a block or a warp come together, for the `Meeting` that `immediate` names (ir/blocks.h).
  /// After `lower_blocks`, only a native task has any.
  Meet,

  // Control.
  If,        ///< Operand: the condition. Two regions, each yielding the results.
  Loop,      ///< Operands: begin, end, carried... Arguments: index, carried... Yields: go on, carried...
  Parallel,  ///< Operands: begin and end per axis. Arguments: the indices. `split_tasks` removes it.
             ///< `immediate` is the number of iterations in a block.

  // State that differentiation needs.
  Push,  ///< Onto the iteration's stack, for the `Pop` with the same `immediate`.
  Pop,
  Keep,     ///< Operands: value, slot. Gives the value, and saves it for the reverse of this iteration.
  Restore,  ///< Operand: slot. Gives what `Keep` saved there.
};

/// The types that an arithmetic op accepts.
enum class Domain : uint8_t { Any, Numbers, Floats, Integers, Bits };

bool accepts(Domain domain, Type type);

struct OpInfo {
  Op op;
  std::string_view name;
  int arity = 0;  ///< For arithmetic only.
  Domain domain = Domain::Any;
  int cost = 1;  ///< Roughly, in vector additions.
};

const OpInfo& info(Op op);
std::optional<Op> find_op(std::string_view name);

constexpr bool is_arithmetic(Op op) { return op >= Op::Cast && op <= Op::Select; }
constexpr bool is_conversion(Op op) { return op == Op::Cast || op == Op::Bitcast; }
constexpr bool is_comparison(Op op) { return op >= Op::Eq && op <= Op::Le; }
/// Depends on its operands alone, so it may be moved, repeated or run needlessly.
constexpr bool is_pure(Op op) { return op <= Op::Select; }
constexpr bool is_access(Op op) { return op >= Op::Load && op <= Op::Atomic; }
constexpr bool is_write(Op op) { return op == Op::Store || op == Op::Atomic; }
/// Back ends may differ in the last bits of these.
constexpr bool is_approximate(Op op) { return (op >= Op::Exp && op <= Op::Acos) || op == Op::Pow || op == Op::Atan2; }

}  // namespace pullback::compiler
