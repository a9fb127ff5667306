// A load whose value is sure to be used answers for its own indices, at no cost here. Anything else that may fault
// gets a token, which follows the value and is reported where that becomes sure to be used. So it does not matter where
// later passes move a division, nor what a reverse task repeats.
#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

#include "compiler/analysis/uses.h"
#include "compiler/ir/faults.h"
#include "compiler/passes/fault_tokens.h"
#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

// A value's tokens stay apart, sorted by id, so that arithmetic needs no code for them. Beyond this many they are
// joined.
constexpr size_t kMaxApart = 16;
using Tokens = std::vector<Value>;

Tokens both(const Tokens& a, const Tokens& b) {
  Tokens all;
  std::ranges::set_union(a, b, std::back_inserter(all), {}, &Value::id, &Value::id);
  return all;
}

Value gravest(Emitter& emitter, const Tokens& tokens) {
  if (tokens.empty()) return emitter.number(Type::I32, 0);
  Value token = tokens.front();
  for (const Value other : std::span(tokens).subspan(1)) token = emitter.apply(Op::Max, token, other);
  return token;
}

class Checker {
 public:
  Checker(Signature& signature, Task& task)
      : signature_(signature), task_(task), uses_(task), faults_(signature, task) {
    std::vector<Value> sources;
    walk(task.body, [&](const Instruction& instruction) {
      if (faults_.may_fault(instruction)) sources.push_back(instruction.result());
    });
    reached_ = uses_.reach(std::move(sources));
  }

  bool run() {
    visit(task_.body, [](Emitter&) {}, [](Emitter&) {});
    return changed_;
  }

 private:
  // By buffer, position and indices, so that the components of a vector share one.
  using LoadTokens = std::map<std::vector<int32_t>, Value>;

  template <class First, class Last>
  void visit(Block& block, const First& first, const Last& last) {
    const size_t reported_before = scope_.size();
    std::vector<Instruction> old = std::exchange(block.instructions, {});
    Emitter emitter(task_, block);
    LoadTokens loads;
    first(emitter);
    for (Instruction& instruction : old) {
      emitter.set_position(instruction.position);
      rewrite(emitter, instruction, loads);
    }
    last(emitter);
    for (; scope_.size() > reported_before; scope_.pop_back()) reported_[scope_.back()] = false;
  }

  void rewrite(Emitter& emitter, Instruction& instruction, LoadTokens& loads) {
    if (instruction.op == Op::If) return rewrite_branch(emitter, instruction);
    if (!instruction.regions.empty()) return rewrite_loop(emitter, instruction);
    if (has_effects(instruction)) {
      report(emitter, tokens_of(instruction.operands));
      const bool only_uses =
          instruction.op == Op::Report && std::cmp_equal(instruction.immediate, signature_.fault_message);
      changed_ = changed_ || only_uses;
      if (!only_uses) emitter.append(std::move(instruction));
      return;
    }
    Tokens tokens = inherit(emitter, instruction);
    if (const Value own = own_token(emitter, instruction, loads)) tokens = both(tokens, {own});
    const Value result = instruction.result();
    if (instruction.op == Op::Doubt) {
      instruction = {.op = Op::Cast, .results = {result}, .operands = {instruction.operands[0]}};
      changed_ = true;
    }
    // The report comes first, since a bad index is graver than what it leads to.
    define(emitter, result, std::move(tokens));
    emitter.append(std::move(instruction));
  }

  Value own_token(Emitter& emitter, Instruction& instruction, LoadTokens& loads) {
    if (!faults_.may_fault(instruction)) return {};
    if (instruction.op == Op::Doubt) return faults_.emit(emitter, instruction);
    if (uses_.is_sure(instruction.result())) return {};
    instruction.immediate = Instruction::kTentative;
    changed_ = true;
    std::vector<int32_t> key = {instruction.place.buffer, instruction.position};
    for (const Value index : instruction.operands) key.push_back(index.id);
    Value& token = loads[key];
    if (!token) token = faults_.emit(emitter, instruction);
    return token;
  }

  Tokens inherit(Emitter& e, const Instruction& instruction) {
    const std::vector<Value>& operands = instruction.operands;
    Tokens all = tokens_of(operands);
    if (all.empty()) return all;
    if (instruction.op == Op::Select) {
      const Tokens a = tokens_of(operands[1]);
      const Tokens b = tokens_of(operands[2]);
      if (a == b) return all;
      const Value first = gravest(e, a);
      return both(tokens_of(operands[0]), {e.select(operands[0], first, gravest(e, b))});
    }
    if (!short_circuits(instruction)) return all;
    const Value none = e.number(Type::I32, 0);
    Value token = gravest(e, all);
    for (const Value operand : operands) {
      const Value is_sound = e.apply(Op::Eq, gravest(e, tokens_of(operand)), none);
      const Value decides = instruction.op == Op::Or ? operand : e.apply(Op::Not, operand);
      token = e.select(e.apply(Op::And, is_sound, decides), none, token);
    }
    return {token};
  }

  void rewrite_branch(Emitter& emitter, Instruction& branch) {
    if (has_effects(branch)) report(emitter, tokens_of(branch.operands));
    std::vector<Variable> holders(branch.results.size());
    for (Block& arm : branch.regions) {
      const auto hand_on = [&](Emitter& tail) {
        for (size_t i = 0; i < holders.size(); ++i) {
          const Tokens tokens = tokens_of(arm.yields[i]);
          if (tokens.empty()) continue;
          if (holders[i].id < 0) holders[i] = emitter.declare(emitter.number(Type::I32, 0));
          tail.set(holders[i], gravest(tail, tokens));
        }
      };
      visit(arm, [](Emitter&) {}, hand_on);
    }
    const Value condition = branch.operands[0];
    const std::vector<Value> results = branch.results;
    emitter.append(std::move(branch));
    for (size_t i = 0; i < results.size(); ++i) {
      const Tokens yielded = holders[i].id < 0 ? Tokens() : Tokens{emitter.get(holders[i])};
      define(emitter, results[i], both(tokens_of(condition), yielded));
    }
  }

  void rewrite_loop(Emitter& emitter, Instruction& loop) {
    for (const Value bound : std::span(loop.operands).first(loop.operands.size() - loop.results.size())) {
      const Value wrapped = faults_.emit_for_bound(emitter, bound);
      report(emitter, both(tokens_of(bound), wrapped ? Tokens{wrapped} : Tokens()));
    }
    Block& body = loop.regions[0];
    const std::vector<Value> results = loop.results;
    std::map<size_t, Variable> holders;
    for (size_t i = 0; i < results.size(); ++i) {
      if (reached_.at(results[i])) holders[i] = emitter.declare(gravest(emitter, tokens_of(loop.initial()[i])));
    }
    const auto take_over = [&](Emitter& head) {
      for (const auto& [i, holder] : holders) define(head, body.arguments[i + 1], {head.get(holder)});
    };
    const auto hand_on = [&](Emitter& tail) {
      if (loop.op == Op::Loop) report(tail, tokens_of(body.yields[0]));
      for (const auto& [i, holder] : holders) tail.set(holder, gravest(tail, tokens_of(body.yields[i + 1])));
    };
    visit(body, take_over, hand_on);
    emitter.append(std::move(loop));
    for (const auto& [i, holder] : holders) define(emitter, results[i], {emitter.get(holder)});
  }

  // Without those that have been reported on the way here.
  Tokens tokens_of(Value value) const {
    Tokens tokens = tokens_.at(value);
    std::erase_if(tokens, [&](Value token) { return reported_.at(token); });
    return tokens;
  }

  Tokens tokens_of(std::span<const Value> values) const {
    Tokens all;
    for (const Value value : values) all = both(all, tokens_of(value));
    return all;
  }

  void define(Emitter& emitter, Value value, Tokens tokens) {
    if (uses_.is_sure(value)) return report(emitter, tokens);
    if (tokens.size() > kMaxApart) tokens = {gravest(emitter, tokens)};
    tokens_[value] = std::move(tokens);
  }

  void report(Emitter& emitter, const Tokens& tokens) {
    if (tokens.empty()) return;
    changed_ = true;
    const Value token = gravest(emitter, tokens);
    const auto message = static_cast<uint64_t>(require_fault_message(signature_));
    emitter.when(emitter.apply(Op::Ne, token, emitter.number(Type::I32, 0)),
                 [&] { emitter.emit({.op = Op::Report, .operands = {token}, .immediate = message}); });
    for (const Value each : tokens) {
      if (!std::exchange(reported_[each], true)) scope_.push_back(each);
    }
  }

  Signature& signature_;
  Task& task_;
  Uses uses_;
  FaultTokens faults_;
  ValueMap<bool> reached_;  // By what may fault.
  ValueMap<Tokens> tokens_;
  ValueMap<bool> reported_;
  std::vector<Value> scope_;  // The tokens that are reported, in order.
  bool changed_ = false;
};

}  // namespace

bool check_faults(Signature& signature, Task& task) { return Checker(signature, task).run(); }

}  // namespace pullback::compiler
