// Reverse mode takes a sweep for each output, and forward mode a tangent for each input. The reverse of a loop that
// does more than sum would need a stack, so such a loop settles it for forward mode.
#include "compiler/autodiff/jacobian.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_map>

#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/companions.h"
#include "compiler/autodiff/rules.h"
#include "compiler/autodiff/summing_loops.h"
#include "compiler/ir/flow_builder.h"
#include "core/fail.h"

namespace pullback::compiler {
namespace {

class Tangents {
 public:
  Tangents(Task& task, std::span<const Value> inputs, const ValueMap<std::vector<Value>>& dependents)
      : task_(task), inputs_(inputs), directions_(inputs.size()) {
    Block seeds;
    Emitter emitter(task, seeds);
    for (size_t i = 0; i < inputs.size(); ++i) {
      directions_[i].exists = follow(dependents, {inputs[i]});
      directions_[i].define(emitter, inputs[i], emitter.number(inputs[i].type, 1));
      kinds_.push_back(&directions_[i]);
    }
    extend(task.body);
    task.body.insert(0, std::move(seeds));
  }

  void add_row(Value output, std::vector<Value>& rows) {
    Emitter emitter(task_, task_.body);
    for (size_t i = 0; i < inputs_.size(); ++i)
      rows.push_back(emitter.cast(directions_[i].of(emitter, output), inputs_[i].type));
  }

 private:
  void extend(Block& block) {
    rewrite_block(task_, block, [&](Emitter& emitter, Instruction& instruction) {
      if (!instruction.regions.empty()) {
        return carry_through(emitter, instruction, kinds_, [&](Block& region) { extend(region); });
      }
      emitter.append(instruction);
      if (instruction.results.empty()) return;
      for (Companions& tangents : directions_) {
        if (tangents.exists.at(instruction.result())) add_tangent(emitter, instruction, tangents, std::identity());
      }
    });
  }

  Task& task_;
  std::span<const Value> inputs_;
  std::vector<Companions> directions_;
  std::vector<Companions*> kinds_;
};

// A sweep follows the code, and finds the values of a branch in variables. A loop runs again, with a sweep in each
// trip.
class Adjoints {
 public:
  Adjoints(Task& task, std::span<const Value> inputs, ValueMap<bool> varied)
      : task_(task), inputs_(inputs), varied_(std::move(varied)) {
    hold_values_of_branches(task.body);
  }
  Adjoints(const Adjoints&) = delete;
  Adjoints& operator=(const Adjoints&) = delete;

  void add_row(Value output, std::vector<Value>& rows) {
    adjoints_ = {};
    begin(task_.body);
    add(output, emitter_.number(output.type, 1));
    sweep(task_.body);
    for (const Value input : inputs_) rows.push_back(varied_.at(input) ? adjoint(input) : zero(input));
  }

  void finish() { task_.body.insert(task_.body.instructions.size(), std::move(sweeps_)); }

 private:
  using Names = std::unordered_map<int32_t, Value>;

  bool has_varied_result(const Instruction& instruction) const {
    return std::ranges::any_of(instruction.results, [&](Value result) { return varied_.at(result); });
  }

  void hold_values_of_branches(Block& block) {
    for (Instruction& branch : block.instructions) {
      if (branch.op != Op::If || !has_varied_result(branch)) continue;
      for (Block& arm : branch.regions) {
        hold_values_of_branches(arm);
        Block tail;
        Emitter emitter(task_, tail);
        for (const Instruction& instruction : arm.instructions) {
          for (const Value result : instruction.results) holders_[result] = emitter.declare(result);
        }
        arm.insert(arm.instructions.size(), std::move(tail));
      }
    }
  }

  Term primal(Value value) {
    const Variable holder = holders_.at(value);
    return {&emitter_, holder.id < 0 ? value : emitter_.get(holder)};
  }

  Value zero(Value like) { return emitter_.number(like.type, 0); }
  Value adjoint(Value value) { return emitter_.get(adjoints_.at(value)); }

  void begin(const Block& block) {
    const auto start = [&](Value value) {
      if (varied_.at(value)) adjoints_[value] = emitter_.declare(zero(value));
    };
    std::ranges::for_each(block.arguments, start);
    for (const Instruction& instruction : block.instructions) std::ranges::for_each(instruction.results, start);
  }

  void add(Value value, Value amount) {
    if (!varied_.at(value)) return;
    const Value before = adjoint(value);
    emitter_.set(adjoints_.at(value), emitter_.apply(Op::Add, before, emitter_.cast(amount, value.type)));
  }

  void sweep(const Block& block) {
    for (const Instruction& instruction : std::views::reverse(block.instructions)) {
      if (!has_varied_result(instruction)) continue;
      emitter_.set_position(instruction.position);
      switch (instruction.op) {
        case Op::If: sweep_branch(instruction); break;
        case Op::Loop: sweep_loop(instruction); break;
        default: sweep_arithmetic(instruction);
      }
    }
  }

  void sweep_arithmetic(const Instruction& instruction) {
    const std::vector<Value>& operands = instruction.operands;
    Site site{.seed = {&emitter_, adjoint(instruction.result())},
              .input = [&](size_t i) { return primal(operands[i]); },
              .output = [&] { return primal(instruction.result()); }};
    for (site.operand = 0; site.operand < operands.size(); ++site.operand) {
      if (varied_.at(operands[site.operand])) add(operands[site.operand], find_rule(instruction.op)->apply(site).value);
    }
  }

  void sweep_branch(const Instruction& branch) {
    Block arms[2];
    for (size_t side = 0; side < 2; ++side) {
      const Block& arm = branch.regions[side];
      arms[side] = emitter_.region([&] {
        begin(arm);
        for (size_t i = 0; i < arm.yields.size(); ++i) {
          if (varied_.at(branch.results[i])) add(arm.yields[i], adjoint(branch.results[i]));
        }
        sweep(arm);
      });
    }
    emitter_.branch(primal(branch.operands[0]).value, std::move(arms[0]), std::move(arms[1]));
  }

  void sweep_loop(const Instruction& loop) {
    Instruction replay = loop;
    Names names;
    rename(replay, names);
    Block& body = replay.regions[0];
    hold_values_of_branches(body);
    Block reverse = emitter_.region([&] {
      begin(body);
      for (size_t i = 0; i < loop.results.size(); ++i) {
        if (varied_.at(loop.results[i])) add(body.yields[i + 1], adjoint(loop.results[i]));
      }
      sweep(body);
    });
    body.insert(body.instructions.size(), std::move(reverse));
    emitter_.append(std::move(replay));
    for (size_t i = 0; i < loop.results.size(); ++i) {
      if (varied_.at(loop.results[i])) add(loop.initial()[i], adjoint(loop.results[i]));
    }
  }

  // Makes a copy into a replay, which has values of its own and no effects.
  void rename(Instruction& copy, Names& names) {
    const auto define = [&](Value& value) {
      const Value original = std::exchange(value, task_.new_value(value.type));
      names[original.id] = value;
      varied_[value] = bool{varied_.at(original)};
    };
    const auto use = [&](Value& value) {
      const auto [name, is_outer] = names.try_emplace(value.id);
      if (is_outer) {
        name->second = primal(value).value;
        varied_[name->second] = bool{varied_.at(value)};
        adjoints_[name->second] = Variable(adjoints_.at(value));
      }
      value = name->second;
    };
    std::ranges::for_each(copy.operands, use);
    for (Block& region : copy.regions) {
      std::ranges::for_each(region.arguments, define);
      std::erase_if(region.instructions, [](const Instruction& each) { return each.results.empty(); });
      for (Instruction& instruction : region.instructions) rename(instruction, names);
      std::ranges::for_each(region.yields, use);
    }
    std::ranges::for_each(copy.results, define);
  }

  Task& task_;
  std::span<const Value> inputs_;
  ValueMap<bool> varied_;
  Block sweeps_;
  Emitter emitter_{task_, sweeps_};
  ValueMap<Variable> holders_;
  ValueMap<Variable> adjoints_;
};

bool can_reverse(const Task& task, const ValueMap<bool>& varied) {
  std::set<Place> written;
  walk(task.body, [&](const Instruction& instruction) {
    if (is_write(instruction.op)) written.insert(instruction.place);
  });
  bool can = true;
  walk(task.body, [&](const Instruction& loop) {
    if (loop.op != Op::Loop || std::ranges::none_of(loop.results, [&](Value each) { return varied.at(each); })) return;
    can = can && only_sums(loop, varied);
    // A replay must read what the loop did.
    walk(loop.regions[0], [&](const Instruction& read) {
      if (is_access(read.op) && !read.results.empty() && written.contains(read.place)) can = false;
    });
  });
  return can;
}

}  // namespace

std::vector<Value> add_jacobian(Task& task, std::span<const Value> inputs, std::span<const Value> outputs) {
  const ValueMap<std::vector<Value>> dependents = find_dependents(task);
  const ValueMap<bool> varied = follow(dependents, {inputs.begin(), inputs.end()});
  size_t varied_count = 0;
  walk(task.body, [&](const Instruction& instruction) {
    for (const Value result : instruction.results) varied_count += varied.at(result) ? 1 : 0;
  });
  const bool is_forward = inputs.size() <= outputs.size() || !can_reverse(task, varied);
  const size_t passes = is_forward ? inputs.size() : outputs.size();
  if (std::max(passes * varied_count, inputs.size() * outputs.size()) > kMaxOperations) {
    fail<Unsupported>("the derivatives of {} numbers by {} take more than {} operations, the limit; use a tape",
                      outputs.size(), inputs.size(), kMaxOperations);
  }

  std::vector<Value> rows;
  if (is_forward) {
    Tangents tangents(task, inputs, dependents);
    for (const Value output : outputs) tangents.add_row(output, rows);
  } else {
    Adjoints adjoints(task, inputs, varied);
    for (const Value output : outputs) adjoints.add_row(output, rows);
    adjoints.finish();
  }
  return rows;
}

}  // namespace pullback::compiler
