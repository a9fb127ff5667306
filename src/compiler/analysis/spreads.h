#pragma once

#include <cstdint>
#include <span>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// How a value differs between the active lanes of a group.
struct Spread {
  enum class Kind : uint8_t { Uniform, Strided, Varying };
  Kind kind = Kind::Uniform;
  int32_t stride = 0;  ///< From one lane to the next. Only `I32` values are strided.

  static Spread with_stride(uint32_t stride) {
    return stride == 0 ? Spread{} : Spread{Kind::Strided, static_cast<int32_t>(stride)};
  }
  static Spread varying() { return {Kind::Varying}; }
  bool is_uniform() const { return kind == Kind::Uniform; }
  bool is_varying() const { return kind == Kind::Varying; }
  bool operator==(const Spread&) const = default;
};

/// The spread of each value of a task, given those of its indices. Only varying values need vector registers.
class Spreads {
 public:
  Spreads(const Task& task, std::span<const Spread> indices);

  Spread of(Value value) const { return spreads_.at(value); }
  /// Whether lanes may make different numbers of trips.
  bool diverges(const Instruction& loop) const;
  bool is_undefined(Value value) const { return is(value, Op::Undef); }
  bool is_constant(Value value) const { return is(value, Op::Const); }

 private:
  void visit(const Block& block);
  void visit_branch(const Instruction& branch);
  void visit_loop(const Instruction& loop);
  bool widen_carried(const Instruction& loop, bool all);
  Spread derive(const Instruction& instruction) const;
  bool is(Value value, Op op) const;
  bool all_uniform(std::span<const Value> values) const;

  ValueMap<const Instruction*> definitions_;
  ValueMap<Spread> spreads_;
  ValueMap<Spread> pushed_;
};

}  // namespace pullback::compiler
