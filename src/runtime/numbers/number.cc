#include "runtime/numbers/number.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <vector>

#include "compiler/autodiff/rules.h"
#include "compiler/ir/evaluate.h"

namespace pullback::runtime {
namespace {

using compiler::Instruction;
using compiler::Op;
using compiler::Value;

// A rule of the compiler's table, as code whose first three values are the operands and the result.
class Partial {
 public:
  Partial(const compiler::Rule& rule, size_t operand) {
    compiler::Emitter emitter(task_, task_.body);
    std::array<compiler::Term, 3> known{};
    for (compiler::Term& term : known) term = {&emitter, task_.new_value(Type::F64)};
    result_ = rule.apply({.seed = {&emitter, emitter.number(Type::F64, 1)},
                          .operand = operand,
                          .input = [&](size_t i) { return known.at(i); },
                          .output = [&] { return known[2]; }})
                  .value;
  }

  double at(double a, double b, double result) const {
    thread_local std::vector<Scalar> values;
    values = {Scalar::of_float(Type::F64, a), Scalar::of_float(Type::F64, b), Scalar::of_float(Type::F64, result)};
    values.resize(task_.value_count);
    for (const Instruction& step : task_.body.instructions) values[step.result().id] = run(step, values);
    return values[result_.id].as_double(Type::F64);
  }

 private:
  static Scalar run(const Instruction& step, const std::vector<Scalar>& values) {
    if (step.op == Op::Const) return {step.immediate};
    const auto operand = [&](size_t i) { return i < step.operands.size() ? values[step.operands[i].id] : Scalar{}; };
    if (step.op == Op::Select) return operand(operand(0).bits != 0 ? 1 : 2);
    if (step.op == Op::Cast) return convert(operand(0), step.operands[0].type, step.result().type);
    if (step.op == Op::Bitcast) return reinterpret(operand(0), step.result().type);
    return evaluate(step.op, step.operands[0].type, operand(0), operand(1));
  }

  compiler::Task task_;
  Value result_;
};

}  // namespace

uint64_t Number::next_serial() {
  static std::atomic<uint64_t> count;
  return ++count;
}

// Without recursion, since a sum can be millions of terms deep.
Number::~Number() {
  std::vector<NumberPointer> dying;
  const auto take_operands = [&](Number& number) {
    for (Operand& operand : number.operands) {
      if (NumberPointer taken = std::move(operand.number); taken.use_count() == 1) dying.push_back(std::move(taken));
    }
  };
  take_operands(*this);
  while (!dying.empty()) {
    const NumberPointer last = std::move(dying.back());
    dying.pop_back();
    take_operands(*last);
  }
}

NumberPointer derive(Op op, double result, std::array<Number::Operand, 2> operands) {
  const compiler::Rule* rule = find_rule(op);
  if (rule == nullptr || (!operands[0].number && !operands[1].number)) return nullptr;
  thread_local std::map<std::pair<Op, size_t>, Partial> partials;
  auto number = std::make_shared<Number>();
  number->value = result;
  number->is_held =
      std::ranges::any_of(operands, [](const Number::Operand& each) { return each.number && each.number->is_held; });
  for (size_t i = 0; i < operands.size(); ++i) {
    Number::Operand& operand = operands.at(i);
    if (!operand.number) continue;
    const Partial& partial = partials.try_emplace({op, i}, *rule, i).first->second;
    operand.partial = partial.at(operands[0].value, operands[1].value, result);
    number->region = operand.number->region;
    number->oldest = std::min(number->oldest, operand.number->oldest);
    number->carries = number->carries || operand.number->carries;
    number->tangent += chain(operand.number->tangent, operand.partial);
    if (!number->cut && operand.partial != 0) number->cut = operand.number->cut;
    // Only a tape looks back, so a long calculation in forward mode takes no memory.
    if (!number->is_held && operand.number->op == Op::Undef && operand.number->source.tape.expired())
      operand.number = nullptr;
  }
  if (operands[0].number || operands[1].number) number->op = op;
  number->operands = std::move(operands);
  return number;
}

}  // namespace pullback::runtime
