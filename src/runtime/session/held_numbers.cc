#include "runtime/session/held_numbers.h"

#include <algorithm>

namespace pullback::runtime {

using compiler::Op;

NumberPointer HeldNumbers::read(const std::shared_ptr<Field>& field, int64_t cell, int component, double value) {
  if (unsettled_.size() == unsettled_.capacity()) {
    std::erase_if(unsettled_, [](const Unsettled& each) { return each.number.expired(); });
    unsettled_.reserve(2 * unsettled_.size());
  }
  auto number = std::make_shared<Number>();
  number->carries = number->is_held = true;
  number->value = value;
  unsettled_.push_back({number, field, cell, component});
  return number;
}

std::shared_ptr<Field> HeldNumbers::make_home() {
  return nesting_.workshop.borrow(-1, Type::F64, {}, /*has_gradient=*/true);
}

void HeldNumbers::settle_all(Mode& top) {
  for (const auto& [weak, field, cell, component] : std::exchange(unsettled_, {})) {
    const NumberPointer number = weak.lock();
    if (!number) continue;
    number->home = make_home();
    assign(top, *number->home, {}, 0, number->value, Op::Cast, std::array{Element{field.get(), cell, component}});
  }
}

void HeldNumbers::assign(Mode& top, Field& target, const Box& box, int component, double value, Op op,
                         std::span<const Element> operands) {
  compiler::NumberKernel kernel{op, part_of(target, component)};
  std::vector<Scalar> parameters = parameters_for(value, box);
  std::vector<Field*> fields = {&target};
  for (const Element& operand : operands) {
    if (operand.field == nullptr) {
      kernel.operands.emplace_back();
      parameters.push_back(Scalar::of_float(Type::F64, operand.value));
      continue;
    }
    if (fields.back() != operand.field) fields.push_back(operand.field);
    kernel.operands.push_back({part_of(*operand.field, operand.component), static_cast<int>(fields.size()) - 1});
    const Box cell = Box::of_cell(operand.field->layout(), operand.cell);
    for (const Box::Side& side : std::span(cell.sides).first(cell.rank))
      parameters.push_back(Scalar::of_int(Type::I32, side.begin));
  }
  Lifter(nesting_, top, -1).launch(nesting_.workshop.compile(kernel), fields, parameters);
}

// Without recursion, since a sum can be millions of terms deep.
const std::shared_ptr<Field>& HeldNumbers::home_of(Mode& top, const NumberPointer& number) {
  settle(top);
  for (std::vector<Number::Operand> pending = {{number, number->value}}; !pending.empty();) {
    const NumberPointer next = pending.back().number;
    const Scalar result = Scalar::of_float(Type::F64, pending.back().value);
    const size_t waiting = pending.size();
    for (const Number::Operand& operand : next->operands) {
      if (next->is_held && operand.number && !operand.number->home) pending.push_back(operand);
    }
    if (pending.size() != waiting) continue;
    pending.pop_back();
    if (next->home) continue;
    std::shared_ptr<Field> home = make_home();
    if (next->is_held) {
      std::vector<Element> operands;
      for (const Number::Operand& operand : std::span(next->operands).first(info(next->op).arity))
        operands.push_back({.field = operand.number ? operand.number->home.get() : nullptr, .value = operand.value});
      assign(top, *home, {}, 0, result.as_double(Type::F64), next->op, operands);
      next->operands = {};
    } else {
      const std::shared_ptr<Field> field = home->shared_from_this();
      top.write(
          {.field = field, .plane = Plane::Primal, .cell = 0, .component = 0, .values = {&result, 1}, .number = next});
    }
    next->home = std::move(home);
  }
  return number->home;
}

void HeldNumbers::write(Mode& top, const HostWrite& write, uint64_t hidden_since) {
  const Number& number = *write.number;
  const bool is_hidden = number.oldest < hidden_since;
  if (!number.is_held || !write.field->has_gradient()) return top.write(write);
  const double value = write.values.front().as_double(write.field->type());
  if (is_hidden) {
    HostWrite plain = write;
    plain.number = nullptr;
    top.write(plain);
    return nesting_.cut(write.field, write.box(), write.component, describe_hidden_number(write.field->name()));
  }
  const std::array operands{Element{home_of(top, write.number).get()}};
  assign(top, *write.field, write.box(), write.component, value, Op::Cast, operands);
  if (number.cut) nesting_.cut(write.field, write.box(), write.component, number.cut);
}

}  // namespace pullback::runtime
