#include "compiler/autodiff/float_bits.h"

#include <array>
#include <optional>
#include <span>
#include <utility>

#include "compiler/autodiff/activity.h"

namespace pullback::compiler {
namespace {

using Mask = uint64_t;

constexpr Mask kAll = ~Mask{0};

Mask bits_of(Type type) { return type == Type::Bool ? 0 : kAll >> (64 - 8 * size_of(type)); }
Mask mantissa_of(Type type) { return (Mask{1} << (type == Type::F32 ? 23 : 52)) - 1; }

// Works out which bits of each value depend on the sources. For a float it is all or none.
class BitTracer {
 public:
  BitTracer(const Task& task, std::span<const Instruction* const> sources) : dependents_(find_dependents(task)) {
    walk(task.body, [&](const Instruction& instruction) {
      if (instruction.op == Op::Const) constants_[instruction.result()] = instruction.immediate;
      if (!is_arithmetic(instruction.op)) return;
      definitions_[instruction.result()] = &instruction;
      for (const Value operand : instruction.operands) users_[operand].push_back(&instruction);
    });
    for (const Instruction* source : sources)
      add(source->result(), source->op == Op::Bitcast ? mantissa_of(source->operands[0].type) : kAll, source);
  }

  ValueMap<const Instruction*> run() {
    while (!pending_.empty()) {
      const Value value = pending_.back();
      pending_.pop_back();
      const Mask mask = masks_.at(value);
      const Instruction* source = sources_.at(value);
      for (const Value dependent : dependents_.at(value)) {
        const bool is_carried = definitions_.at(dependent) == nullptr;
        if (is_carried || (is_float(value.type) && is_float(dependent.type))) add(dependent, mask, source);
      }
      for (const Instruction* user : users_.at(value)) add(user->result(), through(*user, value, mask), source);
    }
    return std::move(sources_);
  }

 private:
  void add(Value value, Mask mask, const Instruction* source) {
    mask = (is_float(value.type) && mask != 0 ? kAll : mask) & bits_of(value.type);
    if ((mask & ~masks_.at(value)) == 0) return;
    masks_[value] |= mask;
    sources_[value] = source;
    pending_.push_back(value);
  }

  Mask through(const Instruction& user, Value operand, Mask mask) const {
    const Type type = user.result().type;
    if (user.op == Op::Bitcast) return !is_float(operand.type) ? mask : is_float(type) ? 0 : mantissa_of(operand.type);
    if (is_float(operand.type) || is_float(type)) return 0;
    const Value other = user.operands.front() == operand ? user.operands.back() : user.operands.front();
    const std::optional<Mask> constant = constants_.at(other);
    const bool spreads_sign = is_signed(operand.type) && mask > bits_of(operand.type) / 2;
    const bool is_known_shift = constant && operand == user.operands.front() && !spreads_sign;
    const Mask count = constant.value_or(0) % (Mask{8} * size_of(type));
    switch (user.op) {
      case Op::And: return mask & constant.value_or(kAll);
      case Op::Or: return mask & ~constant.value_or(0);
      case Op::Xor:
      case Op::Not:
      case Op::Select: return mask;
      case Op::Cast: return spreads_sign ? kAll : mask;
      case Op::Shl: return is_known_shift ? mask << count : kAll;
      case Op::Shr: return is_known_shift ? mask >> count : kAll;
      default: return kAll;
    }
  }

  ValueMap<std::vector<Value>> dependents_;
  ValueMap<std::vector<const Instruction*>> users_;
  ValueMap<const Instruction*> definitions_;  // Of arithmetic only.
  ValueMap<std::optional<Mask>> constants_;
  ValueMap<Mask> masks_;
  ValueMap<const Instruction*> sources_;
  std::vector<Value> pending_;
};

std::vector<BitFlow> flows_from(const Task& task, std::span<const Instruction* const> sources) {
  if (sources.empty()) return {};
  const ValueMap<const Instruction*> reached = BitTracer(task, sources).run();
  std::vector<BitFlow> flows;
  walk(task.body, [&](const Instruction& write) {
    if (is_write(write.op) && reached.at(write.operands.back()) != nullptr)
      flows.push_back({reached.at(write.operands.back()), &write});
  });
  return flows;
}

}  // namespace

std::vector<BitFlow> find_bit_flows(const Task& task, const ValueMap<bool>& varied) {
  std::vector<const Instruction*> casts;
  walk(task.body, [&](const Instruction& each) {
    if (each.op == Op::Bitcast && varied.at(each.operands[0]) && !is_float(each.result().type)) casts.push_back(&each);
  });
  return flows_from(task, casts);
}

std::vector<BitFlow> find_bit_flows(const Task& task, const Instruction& load) {
  return flows_from(task, std::array{&load});
}

}  // namespace pullback::compiler
