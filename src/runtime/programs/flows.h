#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/launch/runnable.h"
#include "runtime/programs/coverage.h"

namespace pullback::runtime {

/// Which writes of a task each of its loads and parameters leads to. It is taken from the task as it was lowered,
/// where each access has its own line and box. Each answer is worked out when it is first asked for.
class Flows {
 public:
  /// `lowered` is never run, and has its boxes apart.
  explicit Flows(std::unique_ptr<Runnable> lowered);

  const std::vector<compiler::Access>& accesses() const { return lowered_->analysed().accesses.all(); }
  /// For `box_of`, until the next call.
  void find_boxes(std::span<const Scalar> parameters, const Range& range) {
    boxes_ = lowered_->find_boxes(parameters, range);
  }
  const Box& box_of(const compiler::Access& access) const { return boxes_[lowered_->footprint_of(access.number)]; }
  /// Whether it is sure to touch all of that box.
  bool fills_box(const compiler::Access& access);

  /// Whether a write's value has a derivative by some field with a gradient.
  bool is_varied(const compiler::Access& write) const { return varied_.at(write.instruction->operands.back()); }
  /// The numbers of the writes whose values have a derivative by it. An integer counts as a float's bits.
  const std::vector<int>& derivatives_of(const compiler::Access& load);
  const std::vector<int>& derivatives_of_parameter(int parameter);
  /// The roundings, comparisons and casts at which its derivative ends.
  const std::vector<const compiler::Instruction*>& dead_ends_of(const compiler::Access& load);
  /// The writes that get the bits of a varied float, each with the position of the `bit_cast` that took them.
  const std::vector<std::pair<int, int32_t>>& bit_flows() const { return bit_flows_; }
  /// Those whose values depend on it in any way, even through a rounding or a comparison.
  const std::vector<int>& uses_of(const compiler::Access& load);

 private:
  using Graph = compiler::ValueMap<std::vector<compiler::Value>>;

  std::vector<int> writes_of(const compiler::ValueMap<bool>& values) const;

  std::unique_ptr<Runnable> lowered_;
  std::span<const Box> boxes_;
  Graph dependents_;
  std::optional<Graph> users_;
  compiler::ValueMap<bool> varied_;
  std::vector<std::pair<int, int32_t>> bit_flows_;
  // By the number of an access or a parameter.
  std::vector<std::optional<Coverage>> coverages_;
  std::map<int, std::vector<int>> derivatives_;
  std::map<int, std::vector<int>> parameter_derivatives_;
  std::map<int, std::vector<int>> uses_;
  std::map<int, std::vector<const compiler::Instruction*>> dead_ends_;
};

}  // namespace pullback::runtime
