// Float identities ignore the sign of zero but never hide a NaN or an infinity, so `x + 0` goes and `x * 0` stays.
// Approximate functions are not folded: a forward task and its reverse must get the same bits from them.
#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "compiler/ir/emitter.h"
#include "compiler/ir/evaluate.h"
#include "compiler/ir/norms.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rare_branches.h"

namespace pullback::compiler {
namespace {

// Up to this cost, running both arms is cheaper than testing for an empty mask.
constexpr int kSpeculationBudget = 12;

bool commutes(Op op) {
  return op == Op::Add || op == Op::Mul || op == Op::And || op == Op::Or || op == Op::Xor || op == Op::Eq ||
         op == Op::Ne;
}

bool is_cheap_to_speculate(const Instruction& branch) {
  if (is_rare_branch(branch)) return false;
  int cost = 0;
  for (const Block& arm : branch.regions) {
    for (const Instruction& instruction : arm.instructions) {
      if (!is_pure(instruction.op)) return false;
      cost += info(instruction.op).cost;
    }
  }
  return cost <= kSpeculationBudget;
}

class Simplifier {
 public:
  explicit Simplifier(Task& task) : task_(task) {}

  void run() {
    simplify(task_.body);
    task_.body.insert(0, std::move(leaves_));
  }

 private:
  struct Definition {
    std::optional<Op> op;
    Scalar constant;
    Value operand;
    int depth = 0;
  };
  using Key = std::vector<int64_t>;

  void simplify(Block& block) {
    const size_t known_before = scope_.size();
    ++depth_;
    for (const Value argument : block.arguments) definitions_[argument].depth = depth_;
    rewrite_block(task_, block, [&](Emitter& emitter, Instruction& instruction) { visit(emitter, instruction); });
    substitution_.apply(block.yields);
    --depth_;
    for (; scope_.size() > known_before; scope_.pop_back()) available_.erase(scope_.back());
  }

  void visit(Emitter& emitter, Instruction& instruction) {
    substitution_.apply(instruction.operands);
    if (is_pure(instruction.op) || instruction.op == Op::Load) {
      const Value result = instruction.result();
      const Value simpler = reduce(emitter, instruction);
      if (simpler != result) substitution_.replace(result, simpler);
    } else if (instruction.op == Op::If) {
      visit_branch(emitter, instruction);
    } else if (!instruction.regions.empty()) {
      visit_loop(emitter, instruction);
    } else if (!adds_nothing(instruction)) {
      note_write(instruction);
      append(emitter, instruction);
    }
  }

  void append(Emitter& emitter, Instruction& instruction) {
    for (const Value result : instruction.results) {
      definitions_[result] = {.op = instruction.op, .depth = depth_};
      if (!instruction.operands.empty()) definitions_[result].operand = instruction.operands[0];
    }
    emitter.append(std::move(instruction));
  }

  bool adds_nothing(const Instruction& instruction) const {
    return instruction.op == Op::Atomic && instruction.combine == Op::Add && instruction.results.empty() &&
           equals(instruction.operands.back(), 0);
  }

  void note_write(const Instruction& instruction) {
    if (is_write(instruction.op)) ++writes_[instruction.place];
    if (instruction.op == Op::Meet) ++meetings_;
  }

  // Gives the value of a pure instruction or a load, and emits it only if it is new.
  Value reduce(Emitter& emitter, Instruction& instruction) {
    const Value result = instruction.result();
    std::vector<Value>& operands = instruction.operands;
    if (instruction.op <= Op::Undef) return leaf(instruction.op, result.type, instruction.immediate);
    const auto order = [&](Value value) { return std::pair(constant(value).has_value(), value.id); };
    if (commutes(instruction.op) && order(operands[1]) < order(operands[0])) std::swap(operands[0], operands[1]);
    if (instruction.op != Op::Load) {
      if (const Value folded = fold(emitter, instruction)) return folded;
    }
    Key key = {static_cast<int64_t>(instruction.op), static_cast<int64_t>(result.type)};
    for (const Value operand : operands) key.push_back(operand.id);
    if (instruction.op == Op::Load) {
      key.insert(key.end(), {instruction.place.array(), instruction.place.component,
                             writes_[instruction.place] + meetings_, static_cast<int64_t>(instruction.immediate)});
    }
    const auto [entry, is_new] = available_.try_emplace(std::move(key), result);
    if (is_new) {
      scope_.push_back(entry);
      append(emitter, instruction);
    }
    return entry->second;
  }

  Value make(Emitter& emitter, Op op, Type type, std::vector<Value> operands, int32_t position) {
    Instruction instruction{
        .op = op, .results = {task_.new_value(type)}, .operands = std::move(operands), .position = position};
    return reduce(emitter, instruction);
  }

  // Leaves gather at the top of the task, where every block sees them.
  Value leaf(Op op, Type type, uint64_t immediate) {
    Value& value = leaf_values_[{op, type, immediate}];
    if (!value) {
      value = Emitter(task_, leaves_).emit(type, {.op = op, .immediate = immediate});
      definitions_[value] = {.op = op, .constant = {immediate}};
    }
    return value;
  }

  Value number(Type type, double value) { return leaf(Op::Const, type, Scalar::of_float(type, value).bits); }

  bool is(Value value, Op op) const { return definitions_.at(value).op == op; }

  std::optional<Scalar> constant(Value value) const {
    return is(value, Op::Const) ? std::optional(definitions_.at(value).constant) : std::nullopt;
  }

  bool equals(Value value, double number) const {
    const std::optional<Scalar> known = constant(value);
    return known && known->as_double(value.type) == number;
  }

  Value fold(Emitter& emitter, const Instruction& instruction) {
    const Op op = instruction.op;
    const Type type = instruction.result().type;
    const Value a = instruction.operands.front();
    const Value b = instruction.operands.back();
    if (op == Op::Select) return fold_select(emitter, instruction);
    if (op == Op::NormRoot) {
      if (!std::ranges::all_of(instruction.operands, [&](Value value) { return is(value, Op::Const); })) return {};
      const auto read = [&](Value value) { return definitions_.at(value).constant; };
      return leaf(Op::Const, type, evaluate_norm(type, instruction.operands, read).bits);
    }
    if (op == Op::Bitcast && constant(a)) return leaf(Op::Const, type, reinterpret(*constant(a), type).bits);
    if (constant(a) && constant(b) && !is_approximate(op)) {
      const Scalar value =
          op == Op::Cast ? convert(*constant(a), a.type, type) : evaluate(op, a.type, *constant(a), *constant(b));
      return leaf(Op::Const, type, value.bits);
    }
    const Value inner = definitions_.at(a).operand;
    switch (op) {
      case Op::Cast:
        if (is(a, Op::Cast) && inner.type == Type::Bool && type == Type::Bool) return inner;
        return a.type == type ? a : Value{};
      // There and back keeps the derivative. To the same type, it is `detach`.
      case Op::Bitcast: return is(a, op) && inner.type == type && a.type != type ? inner : Value{};
      case Op::Neg:
      case Op::Not: return is(a, op) ? inner : Value{};
      case Op::Add:
      case Op::Sub:
      case Op::Xor:
      case Op::Shl:
      case Op::Shr: return equals(b, 0) ? a : Value{};
      case Op::Mul:
        if (equals(b, -1)) return make(emitter, Op::Neg, type, {a}, instruction.position);
        if (equals(b, 0) && !is_float(type)) return b;
        [[fallthrough]];
      case Op::Div: return equals(b, 1) ? a : Value{};
      case Op::FloorDiv: return equals(b, 1) && !is_float(type) ? a : Value{};
      case Op::Scale:
        if (equals(a, 0) || equals(b, 0)) return number(type, 0);
        if (constant(a) || (constant(b) && std::isfinite(constant(b)->as_double(type)))) {
          return make(emitter, Op::Mul, type, {a, b}, instruction.position);
        }
        return {};
      case Op::And:
      case Op::Or:
        if (equals(b, 0)) return op == Op::And ? b : a;
        if (type == Type::Bool && equals(b, 1)) return op == Op::And ? a : b;
        [[fallthrough]];
      case Op::Min:
      case Op::Max: return a == b ? a : Value{};
      default: return {};
    }
  }

  Value fold_select(Emitter& emitter, const Instruction& select) {
    const Value condition = select.operands[0];
    const Value a = select.operands[1];
    const Value b = select.operands[2];
    if (constant(condition)) return equals(condition, 0) ? b : a;
    if (a == b || is(b, Op::Undef)) return a;
    if (is(a, Op::Undef)) return b;
    if (is(condition, Op::Not)) {
      return make(emitter, Op::Select, a.type, {definitions_.at(condition).operand, b, a}, select.position);
    }
    if (a.type != Type::Bool) return {};
    if (equals(b, 0) || b == condition) return make(emitter, Op::And, a.type, {condition, a}, select.position);
    if (equals(a, 1) || a == condition) return make(emitter, Op::Or, a.type, {condition, b}, select.position);
    return {};
  }

  void inline_block(Emitter& emitter, Block& block) {
    for (Instruction& instruction : block.instructions) visit(emitter, instruction);
    substitution_.apply(block.yields);
  }

  void visit_branch(Emitter& emitter, Instruction& branch) {
    const Value condition = branch.operands[0];
    if (constant(condition)) {
      Block& taken = branch.regions[equals(condition, 0) ? 1 : 0];
      inline_block(emitter, taken);
      for (size_t i = 0; i < branch.results.size(); ++i) substitution_.replace(branch.results[i], taken.yields[i]);
      return;
    }
    for (Block& arm : branch.regions) simplify(arm);
    const bool speculate = is_cheap_to_speculate(branch);
    if (speculate) {
      for (Block& arm : branch.regions) inline_block(emitter, arm);
    }
    // A result that only chooses between values from outside needs no branch. Dead code removal then drops it.
    for (size_t i = 0; i < branch.results.size(); ++i) {
      const Value a = branch.regions[0].yields[i];
      const Value b = branch.regions[1].yields[i];
      if (speculate || (definitions_.at(a).depth <= depth_ && definitions_.at(b).depth <= depth_)) {
        substitution_.replace(branch.results[i], make(emitter, Op::Select, a.type, {condition, a, b}, branch.position));
      }
    }
    if (!speculate) append(emitter, branch);
  }

  void visit_loop(Emitter& emitter, Instruction& loop) {
    Block& body = loop.regions[0];
    if (loop.op == Op::Loop && inline_short_loop(emitter, loop)) return;
    walk(body, [&](const Instruction& instruction) { note_write(instruction); });
    for (size_t i = 0; i < loop.results.size(); ++i) {
      const Value next = substitution_(body.yields[i + 1]);
      if (next != body.arguments[i + 1] && next != loop.initial()[i]) continue;
      substitution_.replace(body.arguments[i + 1], loop.initial()[i]);
      substitution_.replace(loop.results[i], loop.initial()[i]);
    }
    simplify(body);
    append(emitter, loop);
  }

  // A loop of no trips or one.
  bool inline_short_loop(Emitter& emitter, Instruction& loop) {
    const std::optional<Scalar> begin = constant(loop.operands[0]);
    const std::optional<Scalar> end = constant(loop.operands[1]);
    if (!begin || !end) return false;
    const bool empty = begin->as_int() >= end->as_int();
    if (!empty && begin->as_int() + 1 != end->as_int()) return false;
    Block& body = loop.regions[0];
    if (!empty) {
      substitution_.replace(body.arguments[0], loop.operands[0]);
      for (size_t i = 0; i < loop.results.size(); ++i) substitution_.replace(body.arguments[i + 1], loop.initial()[i]);
      inline_block(emitter, body);
    }
    for (size_t i = 0; i < loop.results.size(); ++i) {
      substitution_.replace(loop.results[i], empty ? loop.initial()[i] : body.yields[i + 1]);
    }
    return true;
  }

  Task& task_;
  int depth_ = 0;
  Substitution substitution_;
  ValueMap<Definition> definitions_;
  Block leaves_;
  std::map<std::tuple<Op, Type, uint64_t>, Value> leaf_values_;
  std::map<Key, Value> available_;
  std::vector<std::map<Key, Value>::iterator> scope_;
  std::map<Place, int64_t> writes_;  // Two loads agree only if this count does.
  int64_t meetings_ = 0;             // Each counts as a write to every place, by another thread.
};

}  // namespace

void simplify(Task& task) { Simplifier(task).run(); }

}  // namespace pullback::compiler
