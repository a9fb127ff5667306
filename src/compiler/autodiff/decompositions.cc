// Whether a value is smooth at a tie shows only once it is complete. So the results of a decomposition get no
// derivatives. The values that leave their `Downstream` do, each from the slice that leads to it.
#include "compiler/autodiff/decompositions.h"

#include <algorithm>
#include <set>

#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/perturbation.h"
#include "compiler/autodiff/ties.h"
#include "compiler/ir/refusal.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/pipeline.h"

namespace pullback::compiler {
namespace {

using namespace library;
using Kind = Decomposition::Kind;

// In units of epsilon.
constexpr double kLostInRounding = 16;

// In `f64`. One step of Newton's method makes an `f32` basis orthogonal there.
Matrix widened_basis(const Matrix& basis) {
  if (basis(0, 0).type() == Type::F64) return basis;
  const Matrix wide = basis.map([](Number entry) { return entry.as(Type::F64); });
  const Matrix correction = Matrix::of(wide.n, [&](int i, int j) {
    return (i == j ? 1.5 : 0.0) - 0.5 * column_dot(wide, std::min(i, j), std::max(i, j));
  });
  return multiply(wide, correction);
}

// The rotation of a polar decomposition is smooth where values are equal. Where two cancel, no function of it alone is.
Numbers rotation_alone(const Decomposition& polar) {
  if (polar.matrix.n == 2) return plane_rotation(polar.matrix).entries;
  const Numbers& values = polar.factors.values;
  const Matrix change = change_in_bases(polar.factors, polar.matrix);
  const Number is_tied =
      gap_between(Kind::Polar, values, 1, 2) <= values[1] * (kLostInRounding * epsilon_of(values[1].type()));
  const Number refusal = rough(mixture(change.entries), select(is_tied, 0, values[0].like(kHighestOrder)));
  Numbers results = perturbed_results(Kind::Polar, polar.factors, change);
  for (size_t k = 0; k < change.entries.size(); ++k) results[k] = results[k] + refusal * unlikely_weight(k);
  return results;
}

// A decomposition's `Found`, in variables: it may be made in a branch, and used after it.
class HeldFound {
 public:
  // Until it is set, its values are far from any tie.
  HeldFound(Emitter& emitter, const Instruction& mark, bool values_leave)
      : found_{kind_of_mark(mark), mark.result().type, mark.position, values_leave} {
    const Number zero{&emitter, emitter.number(Type::F64, 0)};
    const int n = size_of_mark(mark);
    found_.matrix = found_.change = found_.factors.u = found_.factors.v = Matrix::diagonal(Numbers(n, zero));
    for (int k = 0; k < n; ++k) found_.factors.values.push_back(zero.like(n - k));
    for (const Number* number : numbers_of(found_)) locals_.emplace_back(*number);
  }

  void set(const Decomposition& decomposition) const {
    Found found = found_;
    const auto widen = [](Number number) { return number.as(Type::F64); };
    found.factors.u = widened_basis(decomposition.factors.u);
    found.factors.v = widened_basis(decomposition.factors.v);
    std::ranges::transform(decomposition.factors.values, found.factors.values.begin(), widen);
    Matrix matrix = decomposition.matrix.map(widen);
    if (found.kind == Kind::Eigen) matrix = symmetric_part(matrix);
    found.matrix = matrix.map(detach);
    found.change = change_in_bases(found.factors, matrix);
    if (found.kind == Kind::Eigen) {
      for (const auto& [i, j] : pairs(found.change.n)) found.change(j, i) = found.change(i, j);
    }
    auto local = locals_.begin();
    for (const Number* number : numbers_of(found)) local++->set(*number);
  }

  Found get() const {
    Found found = found_;
    auto local = locals_.begin();
    for (Number* number : numbers_of(found)) *number = local++->get();
    return found;
  }

 private:
  static std::vector<Number*> numbers_of(Found& found) {
    std::vector<Number*> all;
    for (Numbers* part : {&found.matrix.entries, &found.factors.u.entries, &found.factors.values,
                          &found.factors.v.entries, &found.change.entries}) {
      for (Number& number : *part) all.push_back(&number);
    }
    return all;
  }

  Found found_;
  std::vector<Local> locals_;
};

// The varied decompositions, but for polar ones whose stretch is not used.
ValueMap<bool> find_sources(const Task& task, const ValueMap<bool>& varied) {
  const ValueMap<const Instruction*> definitions = find_definitions(task);
  ValueMap<bool> sources;
  walk(task.body, [&](const Instruction& factor) {
    if (factor.op != Op::Factor || !varied.at(factor.operands[1])) return;
    const Instruction& mark = *definitions.at(factor.operands[1]);
    if (kind_of_mark(mark) != Kind::Polar || factor.immediate >= count_entries(mark)) sources[mark.result()] = true;
  });
  return sources;
}

class Expander {
 public:
  Expander(const Signature& signature, const Task& original, Task& task, const ValueMap<bool>& varied)
      : signature_(signature),
        varied_(varied),
        is_source_(find_sources(original, varied)),
        downstream_(original, is_source_),
        emitter_(task, task.body) {
    const auto note = [&](std::span<const Value> values) {
      std::ranges::copy_if(values, std::back_inserter(outlets_),
                           [&](Value each) { return downstream_.contains(each); });
    };
    walk(original.body, [&](const Instruction& instruction) {
      const bool is_sealed = downstream_.is_sealed(instruction);
      note(outlets_of(instruction, is_sealed));
      if (is_sealed) note(instruction.regions[0].yields);
    });
  }

  // With `holds`, its values are put in variables for the slices that come after it. With `is_sealed`, they end here.
  Block rewrite(const Block& block, bool holds, bool is_sealed) {
    return emitter_.region([&] {
      Waiting waiting{.holds = holds};
      for (const Instruction& instruction : block.instructions) visit(instruction, waiting);
      std::vector<Value> yields = block.yields;
      release(waiting, is_sealed ? yields : std::span<Value>());
      emitter_.block().arguments = block.arguments;
      emitter_.block().yields = std::move(yields);
    });
  }

 private:
  // Writes wait behind the arithmetic that follows them, so that many outlets share one slice.
  struct Waiting {
    bool holds;
    std::vector<Instruction> instructions;
    std::set<int32_t> results;
  };

  // The operands by which values leave the downstream.
  template <class User, class Operands = decltype(std::span(std::declval<User&>().operands))>
  Operands outlets_of(User& instruction, bool is_sealed = false) const {
    const Operands operands = instruction.operands;
    if (is_sealed) return operands.subspan(2);
    if (instruction.op == Op::Decomposed) return operands.first(count_entries(instruction));
    if (is_write(instruction.op)) {
      // A subroutine hands out its results in buffers that have no number.
      const int buffer = instruction.place.buffer;
      return operands.last(
          buffer < 0 || signature_.buffers[buffer].has_gradient || signature_.buffers[buffer].is_local ? 1 : 0);
    }
    return operands.last(instruction.op == Op::Push || downstream_.is_variation(instruction) ? 1 : 0);
  }

  void visit(const Instruction& instruction, Waiting& waiting) {
    const auto waits = [&](Value operand) { return waiting.results.contains(operand.id); };
    if (std::ranges::any_of(instruction.operands, waits)) release(waiting, {});
    const bool is_write_or_variation = is_write(instruction.op) || downstream_.is_variation(instruction);
    if (is_write_or_variation && (downstream_.contains(instruction.operands.back()) || !waiting.instructions.empty())) {
      for (const Value result : instruction.results) waiting.results.insert(result.id);
      waiting.instructions.push_back(instruction);
      return;
    }
    Instruction copy = instruction;
    const bool is_sealed = downstream_.is_sealed(instruction);
    if (!is_pure(copy.op)) release(waiting, outlets_of(copy, is_sealed));
    emitter_.set_position(copy.position);
    if (copy.op == Op::Decomposed && varied_.at(copy.result())) return begin(copy);
    if (copy.op == Op::Factor && varied_.at(copy.operands[1])) replace_factor(copy);
    for (size_t k = 0; k < copy.regions.size(); ++k) {
      const bool is_branch = copy.op == Op::If;
      if (is_branch) walk(instruction.regions[k], [&](const Instruction& inner) { hold_if_source(inner); });
      copy.regions[k] = rewrite(instruction.regions[k], is_branch && downstream_.has_result_of(copy), is_sealed);
    }
    append(std::move(copy), waiting.holds);
  }

  void hold_if_source(const Instruction& mark) {
    if (mark.op != Op::Decomposed || !is_source_.at(mark.result()) || held_.contains(mark.result().id)) return;
    const bool values_leave = std::ranges::any_of(outlets_, [&](Value outlet) {
      const Roles roles = downstream_.roles(mark.result(), outlet);
      return roles.indices != 0 && !roles.has_vectors();
    });
    held_.try_emplace(mark.result().id, emitter_, mark, values_leave);
  }

  void begin(const Instruction& mark) {
    const Decomposition decomposition = Decomposition::of(emitter_, mark);
    if (!is_source_.at(mark.result())) {
      rotations_[mark.result().id] = rotation_alone(decomposition);
      return;
    }
    hold_if_source(mark);
    held_.at(mark.result().id).set(decomposition);
  }

  void replace_factor(Instruction& factor) const {
    const auto rotation = rotations_.find(factor.operands[1].id);
    if (rotation == rotations_.end()) {
      factor.op = Op::Cast;
      factor.operands.pop_back();
    } else if (const Value derivative = rotation->second[factor.immediate].value; rotation->second.size() == 4) {
      factor.op = Op::Cast;
      factor.operands = {derivative};
    } else {
      factor.op = Op::Graft;
      factor.operands[1] = derivative;
    }
    factor.immediate = 0;
  }

  void append(Instruction instruction, bool holds) {
    const std::vector<Value> results = instruction.results;
    emitter_.append(std::move(instruction));
    if (!holds) return;
    for (const Value result : results) holders_[result] = emitter_.declare(result);
  }

  // Emits what is waiting, after giving derivatives to its outlets and to `more`.
  void release(Waiting& waiting, std::span<Value> more) {
    std::vector<Value*> uses;
    const auto collect = [&](std::span<Value> operands) {
      for (Value& operand : operands) {
        if (downstream_.contains(operand)) uses.push_back(&operand);
      }
    };
    for (Instruction& instruction : waiting.instructions) collect(outlets_of(instruction));
    collect(more);
    if (!uses.empty()) complete(uses);
    for (Instruction& instruction : std::exchange(waiting.instructions, {}))
      append(std::move(instruction), waiting.holds);
    waiting.results.clear();
  }

  void complete(std::span<Value* const> uses) {
    std::map<int32_t, size_t> numbers;
    std::vector<Value> outlets;
    for (const Value* use : uses) {
      if (numbers.try_emplace(use->id, outlets.size()).second) outlets.push_back(*use);
    }
    const Slice slice(downstream_, holders_, varied_, std::move(outlets));
    std::vector<Found> found;
    for (const Value mark : slice.marks()) found.push_back(held_.at(mark.id).get());
    const Numbers derivatives = differentiate_across_ties(emitter_, slice, found);
    for (Value* use : uses)
      *use = graft(detach({&emitter_, *use}), derivatives[numbers.at(use->id)].as(use->type)).value;
  }

  const Signature& signature_;
  const ValueMap<bool>& varied_;
  ValueMap<bool> is_source_;
  Downstream downstream_;
  Emitter emitter_;
  std::vector<Value> outlets_;
  ValueMap<Variable> holders_;
  std::map<int32_t, HeldFound> held_;     // By mark.
  std::map<int32_t, Numbers> rotations_;  // By mark, for those that are no source.
};

template <class Test>
bool has_instruction(const Task& task, const Test& test) {
  bool found = false;
  walk(task.body, [&](const Instruction& instruction) { found = found || test(instruction); });
  return found;
}

// A sum over the values is smooth although no term is, so the terms must meet before they leave.
void gather_sums(const Signature& signature, Task& task) {
  const auto is_atomic = [](const Instruction& each) { return each.op == Op::Atomic; };
  const auto is_ignored = [](const Instruction& each) {
    return is_access(each.op) && each.immediate == kPassesGradient;
  };
  if (!has_instruction(task, is_atomic) || has_instruction(task, is_ignored)) return;
  merge_additions(signature, task);
  promote_variables(task);
  simplify(task);
  remove_dead_code(task);
}

}  // namespace

bool expand_decompositions(const Signature& signature, Task& task, const ValueMap<bool>& varied) {
  const auto is_varied_mark = [&](const Instruction& each) {
    return each.op == Op::Decomposed && varied.at(each.result());
  };
  if (!has_instruction(task, is_varied_mark)) return false;
  gather_sums(signature, task);
  const Task original = task;
  task.body = Expander(signature, original, task, varied).rewrite(original.body, false, false);
  return true;
}

void expand_decompositions(const Signature& signature, Task& task) {
  if (!has_instruction(task, [](const Instruction& each) { return each.op == Op::Decomposed; })) return;
  if (expand_decompositions(signature, task, find_varied(signature, task))) clean_up(signature, task);
}

void add_refusal_messages(Kernel& kernel) {
  std::set<int32_t> positions;
  for (const Task& task : kernel.tasks) {
    walk(task.body, [&](const Instruction& instruction) {
      if (instruction.op == Op::Decomposed || instruction.op == Op::Rough) positions.insert(instruction.position);
    });
  }
  for (const int32_t position : positions)
    kernel.signature.messages.push_back({.format = std::string(kRefusal), .fatal = true, .position = position});
}

}  // namespace pullback::compiler
