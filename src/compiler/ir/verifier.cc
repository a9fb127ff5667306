#include "compiler/ir/verifier.h"

#include <algorithm>

#include "core/fail.h"

namespace pullback::compiler {
namespace {

bool same_types(std::span<const Value> a, std::span<const Value> b) {
  return std::ranges::equal(a, b, {}, &Value::type, &Value::type);
}

bool all_of_type(std::span<const Value> values, Type type) {
  return std::ranges::all_of(values, [&](Value value) { return value.type == type; });
}

class Verifier {
 public:
  Verifier(const Signature& signature, const Task& task) : signature_(signature), task_(task) {}

  void run() {
    require(task_.body.arguments.size() == task_.axes.size() && all_of_type(task_.body.arguments, Type::I32),
            "a task takes one i32 index per axis");
    require(task_.body.yields.empty(), "a task yields nothing");
    check(task_.body);
  }

 private:
  struct State {
    bool defined = false;
    bool visible = false;
    Type type = Type::I32;
  };

  void require(bool holds, std::string_view rule) const {
    if (holds) return;
    fail<InternalError>("invalid IR in kernel {}, at {}: {}\n{}", signature_.name,
                        current_ != nullptr ? info(current_->op).name : "its start", rule,
                        signature_.positions.at(current_ != nullptr ? current_->position : 0).to_string());
  }

  void define(std::span<const Value> values) {
    for (const Value value : values) {
      require(value && value.id < task_.value_count && !states_[value].defined, "each value is defined once");
      states_[value] = {.defined = true, .visible = true, .type = value.type};
    }
  }

  void use(std::span<const Value> values) const {
    for (const Value value : values) {
      require(value && states_.at(value).visible, "a value is used where it is not visible");
      require(states_.at(value).type == value.type, "a value keeps its type");
    }
  }

  void check(const Block& block) {
    define(block.arguments);
    for (const Instruction& instruction : block.instructions) {
      current_ = &instruction;
      use(instruction.operands);
      check_form(instruction);
      for (const Block& region : instruction.regions) check(region);
      current_ = &instruction;
      define(instruction.results);
    }
    use(block.yields);
    for (const Value argument : block.arguments) states_[argument].visible = false;
    for (const Instruction& instruction : block.instructions) {
      for (const Value result : instruction.results) states_[result].visible = false;
    }
  }

  void require_counts(size_t results, size_t operands) const {
    require(current_->results.size() == results && current_->operands.size() == operands && current_->regions.empty(),
            "wrong number of results, operands or regions");
  }

  void check_form(const Instruction& instruction) const {
    if (is_arithmetic(instruction.op)) return check_arithmetic(instruction);
    if (is_access(instruction.op)) return check_access(instruction);
    switch (instruction.op) {
      case Op::Param:
        require_counts(1, 0);
        return require(instruction.immediate < signature_.parameters.size() &&
                           signature_.parameters[instruction.immediate] == instruction.result().type,
                       "no such parameter");
      case Op::Set:
      case Op::Push: return require_counts(0, 1);
      case Op::Keep:
      case Op::Restore:
        require_counts(1, instruction.op == Op::Keep ? 2 : 1);
        return require(instruction.operands.back().type == Type::I32, "a slot is an i32");
      case Op::Doubt:
        require(instruction.immediate < signature_.fault_sites.size(), "no such site");
        return require_counts(1, 2);
      case Op::Decomposed: return require_counts(1, instruction.operands.size());
      case Op::Factor:
      case Op::Lost: return require_counts(1, 2);
      case Op::Report:
        require(instruction.immediate < signature_.messages.size(), "no such message");
        return require_counts(0, signature_.messages[instruction.immediate].types.size());
      case Op::Meet: return require(instruction.results.size() <= 1, "a meeting gives at most one value");
      case Op::If: return check_if(instruction);
      case Op::Loop: return check_loop(instruction);
      case Op::Parallel:
        return require(instruction.regions.size() == 1 && all_of_type(instruction.operands, Type::I32) &&
                           instruction.operands.size() == 2 * instruction.regions[0].arguments.size(),
                       "each axis has two i32 bounds");
      default: return require_counts(1, 0);
    }
  }

  void check_arithmetic(const Instruction& instruction) const {
    const Op op = instruction.op;
    require_counts(1, op == Op::NormRoot ? std::max<size_t>(instruction.operands.size(), 1) : info(op).arity);
    if (op == Op::Cast) return;
    const Type type = instruction.operands.back().type;
    if (op == Op::Bitcast) return require(size_of(type) == size_of(instruction.result().type), "sizes agree");
    require(op != Op::Select || instruction.operands[0].type == Type::Bool, "a condition is a u1");
    require(all_of_type(std::span(instruction.operands).subspan(op == Op::Select ? 1 : 0), type),
            "operands share one type");
    require(accepts(info(op).domain, type), "the op is not defined on this type");
    require(instruction.result().type == (is_comparison(op) ? Type::Bool : type), "wrong result type");
  }

  void check_access(const Instruction& access) const {
    require(static_cast<size_t>(access.place.buffer) < signature_.buffers.size(), "no such buffer");
    const Buffer& buffer = signature_.buffers[access.place.buffer];
    const bool gives = access.op == Op::Load || (access.op == Op::Atomic && !access.results.empty());
    require_counts(gives ? 1 : 0, buffer.layout.rank() + (access.op == Op::Load ? 0 : 1));
    require(access.place.component >= 0 && access.place.component < buffer.layout.components(), "no such component");
    require(access.place.plane == Plane::Primal || buffer.has_gradient, "the buffer has no gradient");
    require(all_of_type(access.indices(), Type::I32), "an index is an i32");
    const Type type = working_type(buffer.type);
    require(all_of_type(access.results, type) && (access.op == Op::Load || access.operands.back().type == type),
            "an element has its buffer's type");
    require(access.op != Op::Atomic || accepts(info(access.combine).domain, buffer.type),
            "the atomic is not defined on this type");
  }

  void check_if(const Instruction& branch) const {
    require(branch.operands.size() == 1 && branch.operands[0].type == Type::Bool, "a condition is a u1");
    require(branch.regions.size() == 2, "a branch has two arms");
    for (const Block& arm : branch.regions) {
      require(arm.arguments.empty() && same_types(arm.yields, branch.results), "each arm yields the results");
    }
  }

  void check_loop(const Instruction& loop) const {
    require(loop.regions.size() == 1 && loop.operands.size() >= 2, "a loop has two bounds and one region");
    const Block& body = loop.regions[0];
    require(!body.arguments.empty() && is_signed(body.arguments[0].type) &&
                all_of_type(std::span(loop.operands).first(2), body.arguments[0].type),
            "the index and its bounds share a signed type");
    require(!body.yields.empty() && body.yields[0].type == Type::Bool, "a loop first yields whether to go on");
    require(same_types(loop.initial(), loop.results) &&
                same_types(std::span(body.arguments).subspan(1), loop.results) &&
                same_types(std::span(body.yields).subspan(1), loop.results),
            "a carried value keeps its type");
  }

  const Signature& signature_;
  const Task& task_;
  const Instruction* current_ = nullptr;
  ValueMap<State> states_;
};

}  // namespace

void verify(const Signature& signature, const Task& task) { Verifier(signature, task).run(); }

}  // namespace pullback::compiler
