#pragma once

#include <span>
#include <vector>

#include "compiler/ir/emitter.h"

namespace pullback::compiler {

/// A stretch of a kernel as a small task of its own, so that passes can work on it before it is pasted back.
///
/// The body's arguments are its inputs, and then whatever else it uses from outside. It hands values out by stores to
/// two buffers that no signature has. Everything else in it refers to the kernel's signature.
class Subroutine {
 public:
  /// Cuts out `body`, which holds all that `kernel` has numbered from `first_id` on. `inputs` go to its arguments.
  Subroutine(const Task& kernel, int32_t first_id, Block body, std::span<const Value> inputs);

  Task& task() { return task_; }
  std::span<const Value> inputs() const { return std::span(task_.body.arguments).first(input_count_); }

  static bool is_result(const Instruction& write) { return write.place.buffer == kResults; }
  /// Removes the stores of the results, and gives their values.
  std::vector<Value> take_results();
  void set_results(std::span<const Value> results);

  /// Emits the code, which must have no variables left, and gives its results.
  std::vector<Value> paste(Emitter& emitter) &&;

 private:
  static constexpr int32_t kResults = -1;
  static constexpr int32_t kVariables = -2;

  /// What an argument stands for: a value, or what a variable holds on entry.
  struct Source {
    Value value;
    Variable variable;
  };

  std::vector<Value> take(int32_t buffer);
  void put(int32_t buffer, std::span<const Value> values);

  Task task_;
  size_t input_count_;
  std::vector<Source> sources_;
  std::vector<Variable> assigned_;  ///< The kernel's variables that it sets.
};

}  // namespace pullback::compiler
