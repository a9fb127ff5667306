#include "compiler/autodiff/companions.h"

#include "compiler/autodiff/rules.h"

namespace pullback::compiler {

void add_tangent(Emitter& emitter, const Instruction& instruction, Companions& tangents,
                 const std::function<Value(Value)>& primal) {
  const Value result = instruction.result();
  if (instruction.op == Op::Select) {
    // As one choice, so that the tangent of a running sum is one too.
    const Value chosen = tangents.of(emitter, instruction.operands[1]);
    const Value other = tangents.of(emitter, instruction.operands[2]);
    return tangents.define(emitter, result, emitter.select(primal(instruction.operands[0]), chosen, other));
  }
  Site site{.is_forward = true,
            .input = [&](size_t i) { return Term{&emitter, primal(instruction.operands[i])}; },
            .output = [&] { return Term{&emitter, primal(result)}; }};
  Value sum = emitter.number(result.type, 0);
  for (site.operand = 0; site.operand < instruction.operands.size(); ++site.operand) {
    const Value operand = instruction.operands[site.operand];
    if (!tangents.exists.at(operand)) continue;
    site.seed = {&emitter, emitter.cast(tangents.of(emitter, operand), result.type)};
    sum = emitter.apply(Op::Add, sum, find_rule(instruction.op)->apply(site).value);
  }
  tangents.define(emitter, result, sum);
}

// A result's variable is also that of the carried value between trips.
void carry_through(Emitter& emitter, Instruction& owner, const std::vector<Companions*>& kinds,
                   const std::function<void(Block&)>& extend) {
  const bool is_loop = owner.op == Op::Loop;
  std::vector<std::pair<Companions*, size_t>> carried;
  for (Companions* kind : kinds) {
    for (size_t i = 0; i < owner.results.size(); ++i) {
      const Value result = owner.results[i];
      if (!kind->exists.at(result)) continue;
      carried.emplace_back(kind, i);
      kind->define(emitter, result, is_loop ? kind->of(emitter, owner.initial()[i]) : emitter.number(result.type, 0));
      const Variable holder = kind->holders.at(result);
      if (is_loop) kind->holders[owner.regions[0].arguments[i + 1]] = holder;
    }
  }
  for (Block& region : owner.regions) {
    extend(region);
    Emitter tail(emitter.task(), region);
    std::vector<std::pair<Variable, Value>> yielded;
    yielded.reserve(carried.size());
    for (const auto& [kind, i] : carried) {
      yielded.emplace_back(kind->holders.at(owner.results[i]), kind->of(tail, region.yields[is_loop ? i + 1 : i]));
    }
    for (const auto& [holder, value] : yielded) tail.set(holder, value);
  }
  emitter.append(std::move(owner));
}

}  // namespace pullback::compiler
