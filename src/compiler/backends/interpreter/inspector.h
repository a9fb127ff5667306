#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "compiler/backends/backend.h"

namespace pullback::compiler {

/// Watches the interpreter in debug mode: for races in a forward task, and for NaN and infinity in a reverse one.
class Inspector {
 public:
  explicit Inspector(const AnalysedTask& task);

  void begin_run();
  /// `values` is the interpreter's table, by id.
  void accessing(const Instruction& access, std::span<const int32_t> indices, int64_t element, int64_t iteration,
                 const Context& context, std::span<const Scalar> values);
  void computed(const Instruction& instruction, std::span<const Scalar> values);
  void moved(std::span<const Value> targets, std::span<const Value> sources);

 private:
  /// The first time in a run that an element was used in one way.
  struct Touch {
    const Instruction* access;
    int64_t iteration;
    Scalar stored;
  };

  bool conflict(const Touch& earlier, const Touch& later) const;
  std::string describe_element(const Instruction& access, std::span<const int32_t> indices) const;
  std::string describe_touch(const Touch& touch, const Context& context) const;
  void require_finite(const Instruction& write, std::span<const int32_t> indices, Scalar value) const;

  const AnalysedTask& task_;
  ValueMap<bool> varied_;
  std::vector<bool> written_;                                     ///< By array.
  std::vector<std::unordered_multimap<int64_t, Touch>> touches_;  ///< By array, then element.
  /// For a value that is not finite: the instruction that first made it so.
  std::vector<const Instruction*> origins_;
  std::vector<const Instruction*> stacked_origins_;
};

}  // namespace pullback::compiler
