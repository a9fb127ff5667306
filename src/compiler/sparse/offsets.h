#pragma once

#include <optional>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// An `I32` as another value plus a constant.
struct Offset {
  int32_t base = -1;  ///< The id of a value, or -1 for none.
  int64_t constant = 0;

  auto operator<=>(const Offset&) const = default;
};

/// What can be told of the values of a task that is fresh from the builder. It looks through variables that are set
/// once.
class Offsets {
 public:
  explicit Offsets(const Task& task);

  Offset of(Value value) const { return offsets_.at(value).value_or(Offset{value.id}); }
  std::vector<Offset> of(std::span<const Value> values) const;
  /// For any type.
  bool is_zero(Value value) const { return is_zero_.at(value); }

 private:
  void note_sum(const Instruction& sum);

  ValueMap<std::optional<Offset>> offsets_;
  ValueMap<bool> is_zero_;
};

}  // namespace pullback::compiler
