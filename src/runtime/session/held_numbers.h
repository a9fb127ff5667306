#pragma once

#include <functional>

#include "runtime/session/lifter.h"

namespace pullback::runtime {

/// Tracked numbers while modes are nested. A number has room for first derivatives only, so here each gets a *home*: a
/// field of one element. Kernels copy it there and back and repeat the host's arithmetic, and the modes differentiate
/// those to any order. A number that is only printed or compared gets none.
class HeldNumbers {
 public:
  explicit HeldNumbers(Nesting& nesting) : nesting_(nesting) {}

  /// The number for what an element holds now.
  NumberPointer read(const std::shared_ptr<Field>& field, int64_t cell, int component, double value);
  /// Gives a home to each such number that is still alive. It must come before the fields or the modes change.
  void settle(Mode& top) {
    if (!unsettled_.empty()) settle_all(top);
  }
  void forget() { unsettled_.clear(); }
  /// Stores `write.number`, which may also be of the outermost mode. If that is older than `hidden_since`, a custom
  /// gradient hides it.
  void write(Mode& top, const HostWrite& write, uint64_t hidden_since);
  /// For a held number, once only one mode is left.
  const std::shared_ptr<Field>& home_of(Mode& top, const NumberPointer& number);

 private:
  struct Unsettled {
    std::weak_ptr<Number> number;
    std::shared_ptr<Field> field;
    int64_t cell;
    int component;
  };
  struct Element {
    Field* field;  ///< Null for a constant.
    int64_t cell = 0;
    int component = 0;
    double value = 0;
  };

  void settle_all(Mode& top);
  std::shared_ptr<Field> make_home();
  void assign(Mode& top, Field& target, const Box& box, int component, double value, compiler::Op op,
              std::span<const Element> operands);

  Nesting& nesting_;
  std::vector<Unsettled> unsettled_;
};

}  // namespace pullback::runtime
