#pragma once

#include <span>
#include <string>
#include <vector>

#include "compiler/backends/backend.h"

namespace pullback::compiler {

/// Watches the interpreter in debug mode: for NaN and infinity in a reverse task.
class Inspector {
 public:
  explicit Inspector(const AnalysedTask& task);

  /// `values` is the interpreter's table, by id.
  void accessing(const Instruction& access, std::span<const int32_t> indices, std::span<const Scalar> values) const;
  void computed(const Instruction& instruction, std::span<const Scalar> values);
  void moved(std::span<const Value> targets, std::span<const Value> sources);

 private:
  std::string describe_element(const Instruction& access, std::span<const int32_t> indices) const;
  void require_finite(const Instruction& write, std::span<const int32_t> indices, Scalar value) const;

  const AnalysedTask& task_;
  /// For a value that is not finite: the instruction that first made it so.
  std::vector<const Instruction*> origins_;
  std::vector<const Instruction*> stacked_origins_;
};

}  // namespace pullback::compiler
