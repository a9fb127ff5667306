// A number that the host has taken from a field or a kernel while they are being differentiated is *tracked*: it
// remembers where it came from, so that its derivative counts if the host hands it, or something made of it, back.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <unordered_map>

#include "compiler/ir/op.h"
#include "runtime/storage/field.h"

namespace pullback::runtime {

class Program;
class Tape;

/// A place where a derivative was lost without the user's leave. The text is the error, should that matter.
using Cut = std::shared_ptr<const std::string>;

struct Number;
using NumberPointer = std::shared_ptr<Number>;

struct Number {
  struct Operand {
    NumberPointer number;  ///< Null for a constant.
    double value = 0;
    double partial = 0;
  };
  /// Where a tape gave it to the host: an element, or else a result.
  struct Source {
    std::weak_ptr<Tape> tape;
    size_t position = 0;  ///< How many steps had been recorded.
    std::weak_ptr<Field> field;
    int64_t cell = 0;
    int part = 0;  ///< The component, or the result's buffer.
    const Program* program = nullptr;
    int64_t launch = 0;
  };

  Number() = default;
  Number(const Number&) = delete;
  Number& operator=(const Number&) = delete;
  ~Number();

  /// Later numbers have greater ones.
  static uint64_t next_serial();

  uint64_t serial = next_serial();
  uint64_t region = 0;   ///< Outside the `Session::region` that made it, it is a constant.
  bool carries = false;  ///< Whether it has a derivative that can be followed.
  Cut cut;               ///< Set if it has one that cannot.
  double tangent = 0;    ///< In forward mode.

  // While modes are nested, as `HeldNumbers` has it.
  bool is_held = false;
  double value = 0;
  uint64_t oldest = serial;  ///< Of all the numbers that it is made from.
  std::shared_ptr<Field> home;

  compiler::Op op = compiler::Op::Undef;  ///< Unless it has a source.
  std::array<Operand, 2> operands;
  Source source;
  bool is_recorded = false;  ///< Tapes learn of it only once it is handed back.
};

/// The number for `op` on operands whose `partial`s are not set yet, or null if it has no derivative.
NumberPointer derive(compiler::Op op, double result, std::array<Number::Operand, 2> operands);

/// Of numbers that a backward pass has reached from behind but not yet passed.
using NumberAdjoints = std::unordered_map<const Number*, double>;

/// An adjoint or a tangent times a partial derivative. Zero wins over infinity, as in a kernel.
inline double chain(double seed, double partial) { return seed == 0 || partial == 0 ? 0 : seed * partial; }

}  // namespace pullback::runtime
