#include "compiler/derivatives.h"

#include <array>
#include <map>
#include <unordered_set>

#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/decompositions.h"
#include "compiler/autodiff/float_bits.h"
#include "compiler/autodiff/jacobian.h"
#include "compiler/lower.h"
#include "compiler/passes/passes.h"
#include "core/fail.h"

namespace pullback::compiler {
namespace {

void tidy(Task& task) {
  for (const auto pass : {promote_variables, remove_dead_code, simplify, remove_dead_code}) pass(task);
}

// A derivative is followed through values alone, so one that passes through memory or through an integer would be lost.
class LossFinder {
 public:
  LossFinder(const Signature& signature, Subroutine& function) : signature_(signature) {
    const Task& task = function.task();
    varied_ = follow(find_dependents(task), {function.inputs().begin(), function.inputs().end()});
    for (const auto& [source, write] : find_bit_flows(task, varied_)) {
      if (Subroutine::is_result(*write) && is_float(write->operands.back().type)) {
        fail<GradientError>(
            "the function's result is made from the bits of a float that depends on its argument, and bits have no "
            "derivative; use float arithmetic, or ti.ad.constant on that float\n{}",
            where(*source));
      }
      writes_of_bits_.insert(write);
    }
  }

  void check(const Block& block) {
    for (const Instruction& instruction : block.instructions) {
      if (instruction.op == Op::Loop) walk(instruction.regions[0], [&](const Instruction& inner) { note(inner); });
      if (is_access(instruction.op) && !instruction.results.empty()) check_read(instruction);
      note(instruction);
      for (const Block& region : instruction.regions) check(region);
    }
  }

 private:
  std::string where(const Instruction& instruction) const {
    return signature_.positions[instruction.position].to_string();
  }

  void note(const Instruction& write) {
    if (is_write(write.op) && (varied_.at(write.operands.back()) || writes_of_bits_.contains(&write)))
      writes_.try_emplace(write.place, &write);
  }

  void check_read(const Instruction& read) const {
    const auto write = writes_.find(read.place);
    if (write == writes_.end()) return;
    const Buffer& buffer = signature_.buffers[read.place.buffer];
    fail<GradientError>(
        "the function writes {} from its argument and may read that back, which its derivative cannot follow; keep "
        "the value in a local of the function\n{}\n{}",
        buffer.is_local ? "a local that iterations share" : buffer.name, where(*write->second), where(read));
  }

  const Signature& signature_;
  ValueMap<bool> varied_;
  std::unordered_set<const Instruction*> writes_of_bits_;
  std::map<Place, const Instruction*> writes_;
};

Subroutine cut_out(Builder& builder, std::span<const Value> results) {
  Subroutine function = builder.end_subroutine(results);
  flatten_branches(function.task(), kMaxBranchDepth);
  tidy(function.task());
  LossFinder(builder.signature(), function).check(function.task().body);
  const std::span<const Value> inputs = function.inputs();
  const ValueMap<bool> varied = follow(find_dependents(function.task()), {inputs.begin(), inputs.end()});
  if (expand_decompositions(builder.signature(), function.task(), varied)) tidy(function.task());
  return function;
}

std::vector<Value> differentiate(Subroutine& function) {
  const std::vector<Value> results = function.take_results();
  return add_jacobian(function.task(), function.inputs(), results);
}

void replace_results(Subroutine& function, std::span<const Value> results) {
  function.set_results(results);
  tidy(function.task());
  // A load is cheaper to check in the branch that uses it, so each branch joins that of its sweep.
  for (const auto pass : {fuse_branches, remove_dead_code, relax_scales}) pass(function.task());
}

}  // namespace

std::vector<Value> end_with_jacobian(Builder& builder, std::span<const Value> results) {
  Subroutine function = cut_out(builder, results);
  replace_results(function, differentiate(function));
  return builder.paste(std::move(function));
}

std::vector<Value> end_with_hessian(Builder& builder, Value result) {
  Subroutine function = cut_out(builder, std::array{result});
  replace_results(function, differentiate(function));
  std::vector<Value> rows = differentiate(function);
  // Each entry above the diagonal is its mirror image, so the code for it is dead.
  Emitter emitter(function.task(), function.task().body);
  const size_t n = function.inputs().size();
  for (size_t i = 0; i < n; ++i) {
    for (size_t j = i + 1; j < n; ++j) {
      Value& entry = rows[i * n + j];
      if (const Value image = rows[j * n + i]; size_of(image.type) >= size_of(entry.type))
        entry = emitter.cast(image, entry.type);
    }
  }
  replace_results(function, rows);
  return builder.paste(std::move(function));
}

}  // namespace pullback::compiler
