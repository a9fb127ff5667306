// A value that leaves a branch is yielded by every level around it, and the reverse needs most values to leave. So a
// chain of `elif`s or early exits would cost the square of its length. Here each arm of a *tall* branch gets a flag,
// and each *stretch* of code between tall branches becomes a branch on that flag, directly in the body of its loop.
#include <algorithm>
#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "compiler/ir/emitter.h"
#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

class Flattener {
 public:
  Flattener(Task& task, int max_depth) : task_(task), max_depth_(max_depth) {}

  void flatten_body(Block& body) {
    if (measure(body) <= max_depth_) return;
    rewrite_block(task_, body, [&](Emitter& emitter, Instruction& instruction) {
      if (!is_tall(instruction)) return emitter.append(std::move(instruction));
      dissolve(emitter, instruction, emitter, [] {});
    });
    holders_ = Holders();
  }

 private:
  using Holders = std::unordered_map<int32_t, Variable>;

  // Gives how deeply the branches of `block` nest, not counting those in loops, which it flattens.
  int measure(Block& block) {
    int depth = 0;
    for (Instruction& instruction : block.instructions) {
      if (instruction.op == Op::If) {
        const int own = 1 + std::max(measure(instruction.regions[0]), measure(instruction.regions[1]));
        if (own > max_depth_) tall_.insert(instruction.regions.data());
        depth = std::max(depth, own);
      } else if (!instruction.regions.empty()) {
        flatten_body(instruction.regions[0]);
      }
    }
    return depth;
  }

  bool is_tall(const Instruction& instruction) const { return tall_.contains(instruction.regions.data()); }

  // `around` emits where the branch stood, and `end_stretch` moves what it has so far into `body`.
  void dissolve(Emitter& body, Instruction& branch, Emitter& around, const std::function<void()>& end_stretch) {
    tall_.erase(branch.regions.data());
    const Value no = body.number(Type::Bool, 0);
    const Variable flags[] = {body.declare(no), body.declare(no)};
    around.set(flags[0], branch.operands[0]);
    around.set(flags[1], around.apply(Op::Not, branch.operands[0]));
    end_stretch();
    std::vector<Variable> results;
    results.reserve(branch.results.size());
    for (const Value result : branch.results) results.push_back(body.new_variable(result.type));
    for (size_t side = 0; side < 2; ++side) {
      Block& arm = branch.regions[side];
      for (size_t i = 0; i < results.size(); ++i) Emitter(task_, arm).set(results[i], arm.yields[i]);
      flatten_arm(body, arm, flags[side]);
    }
    for (size_t i = 0; i < results.size(); ++i) {
      around.emit({.op = Op::Get, .results = {branch.results[i]}, .immediate = static_cast<uint64_t>(results[i].id)});
    }
  }

  void flatten_arm(Emitter& body, Block& arm, Variable flag) {
    Block stretch;
    Emitter emitter(task_, stretch);
    const auto end_stretch = [&] { guard(body, std::exchange(stretch, {}), flag); };
    for (Instruction& instruction : arm.instructions) {
      emitter.set_position(instruction.position);
      is_tall(instruction) ? dissolve(body, instruction, emitter, end_stretch) : emitter.append(std::move(instruction));
    }
    end_stretch();
  }

  // Values pass from one stretch to the next through variables. Those that nothing reads cost nothing.
  void guard(Emitter& body, Block stretch, Variable flag) {
    if (stretch.instructions.empty()) return;
    body.set_position(stretch.instructions.front().position);
    body.when(body.get(flag), [&] {
      std::unordered_map<int32_t, Value> fetched;
      const auto fetch = [&](Value& value) {
        const auto holder = holders_.find(value.id);
        if (holder == holders_.end()) return;
        const auto [entry, is_new] = fetched.try_emplace(value.id);
        if (is_new) entry->second = body.get(holder->second);
        value = entry->second;
      };
      walk(stretch, [&](Instruction& instruction) {
        std::ranges::for_each(instruction.operands, fetch);
        for (Block& region : instruction.regions) std::ranges::for_each(region.yields, fetch);
      });
      for (Instruction& instruction : stretch.instructions) {
        const std::vector<Value> results = instruction.results;
        body.append(std::move(instruction));
        for (const Value result : results) holders_[result.id] = body.declare(result);
      }
    });
  }

  Task& task_;
  int max_depth_;
  std::unordered_set<const Block*> tall_;  // By their arms, which stay in place when an instruction moves.
  Holders holders_;                        // For the body that is being flattened.
};

}  // namespace

void flatten_branches(Task& task, int max_depth) { Flattener(task, max_depth).flatten_body(task.body); }

}  // namespace pullback::compiler
