#include <algorithm>
#include <array>
#include <map>

#include "compiler/analysis/piles.h"
#include "compiler/analysis/running_sums.h"
#include "compiler/backends/backend.h"
#include "compiler/ir/evaluate.h"
#include "compiler/ir/norms.h"
#include "compiler/ir/parameters.h"
#include "core/fail.h"

namespace pullback::compiler {
namespace {

// The monitor has said that the task must end, and holds the reason.
struct Stopped {};

// What keeps the long `F32` sums of a task from drifting.
struct LongSums {
  explicit LongSums(const AnalysedTask& task) : piles(find_piles(task)) {
    const ValueMap<const Instruction*> definitions = find_definitions(task.task);
    walk(task.task.body, [&](const Instruction& loop) {
      if (loop.op == Op::Loop) running[&loop] = find_running_sums(loop, definitions);
    });
  }

  std::map<int, Pile> piles;
  std::map<const Instruction*, RunningSums> running;
};

class Machine {
 public:
  Machine(const AnalysedTask& analysed, const LongSums& sums, Context& context)
      : analysed_(analysed), task_(analysed.task), sums_(sums), context_(context), values_(task_.value_count) {
    const std::vector<Buffer>& buffers = analysed.signature.buffers;
    for (int buffer = 0; buffer < std::ssize(buffers); ++buffer) {
      if (buffers[buffer].is_fixed()) continue;
      layouts_[buffer] = layout_in(buffers[buffer], {context.parameters, analysed.signature.parameters.size()});
    }
  }

  void run_iteration(int64_t group) {
    group_ = group;
    int64_t rest = group;
    for (size_t axis = task_.axes.size(); axis-- > 0; rest /= context_.extent[axis]) {
      at(task_.body.arguments[axis]) = Scalar::of_int(Type::I32, context_.begin[axis] + rest % context_.extent[axis]);
    }
    kept_bytes_ = 0;
    run(task_.body);
    if (kept_bytes_ != 0) {
      context_.kept_groups[group] = context_.kept_next;
      context_.kept_next += kept_bytes_;
    }
  }

 private:
  Scalar& at(Value value) { return values_[value.id]; }

  // All at once, since a loop may swap what it carries.
  void assign(std::span<const Value> targets, std::span<const Value> sources) {
    moved_.clear();
    for (const Value source : sources) moved_.push_back(at(source));
    for (size_t i = 0; i < targets.size(); ++i) at(targets[i]) = moved_[i];
  }

  void run(const Block& block) {
    for (const Instruction& instruction : block.instructions) {
      if (instruction.op == Op::If) {
        const Block& arm = instruction.regions[at(instruction.operands[0]).bits != 0 ? 0 : 1];
        run(arm);
        assign(instruction.results, arm.yields);
      } else if (instruction.op == Op::Loop) {
        run_loop(instruction);
      } else {
        const Scalar result = is_access(instruction.op) ? access(instruction) : compute(instruction);
        if (!instruction.results.empty()) at(instruction.result()) = result;
      }
    }
  }

  void run_loop(const Instruction& loop) {
    const Block& body = loop.regions[0];
    const std::span<const Value> carried = std::span(body.arguments).subspan(1);
    const int64_t begin = at(loop.operands[0]).as_int();
    const int64_t end = at(loop.operands[1]).as_int();
    const RunningSums& sums = sums_.running.at(&loop);
    std::map<size_t, double> totals;
    assign(carried, loop.initial());
    for (int64_t step = begin; step < end; ++step) {
      at(body.arguments[0]) = Scalar::of_int(Type::I64, loop.descending ? end - 1 - (step - begin) : step);
      run(body);
      const bool go_on = at(body.yields[0]).bits != 0;
      assign(carried, std::span(body.yields).subspan(1));
      for (const auto& [period, members] : sums) {
        if ((step - begin + 1) % period != 0) continue;
        for (const size_t i : members) totals[i] += std::exchange(at(carried[i]), {}).as_double(Type::F32);
      }
      if (!go_on) break;
      if (++trips_ % Monitor::kTripsPerPoll == 0 && !context_.monitor->poll(context_)) throw Stopped();
    }
    for (const auto& [i, total] : totals)
      at(carried[i]) = Scalar::of_float(Type::F32, total + at(carried[i]).as_double(Type::F32));
    assign(loop.results, carried);
  }

  Scalar compute(const Instruction& instruction) {
    const std::vector<Value>& operands = instruction.operands;
    switch (instruction.op) {
      case Op::Const: return {instruction.immediate};
      case Op::Param: return context_.parameters[instruction.immediate];
      case Op::Undef: return {};
      case Op::Cast: return convert(at(operands[0]), operands[0].type, instruction.result().type);
      case Op::Bitcast: return reinterpret(at(operands[0]), instruction.result().type);
      case Op::Report: return report(instruction);
      case Op::Select: return at(operands[at(operands[0]).bits != 0 ? 1 : 2]);
      case Op::NormRoot: return evaluate_norm(operands[0].type, operands, [&](Value value) { return at(value); });
      case Op::Push: return push(at(operands[0]));
      case Op::Pop: return pop();
      case Op::Keep: return keep(operands[0], slot_offset(operands[1]));
      case Op::Restore:
        return Scalar::read(instruction.result().type, context_.kept_groups[group_] + slot_offset(operands[0]));
      default:
        if (!is_arithmetic(instruction.op)) fail<InternalError>("cannot interpret {}", info(instruction.op).name);
        return evaluate(instruction.op, operands[0].type, at(operands.front()), at(operands.back()));
    }
  }

  Scalar report(const Instruction& instruction) {
    moved_.clear();
    for (const Value operand : instruction.operands) moved_.push_back(at(operand));
    context_.monitor->report(static_cast<int>(instruction.immediate), moved_.data(), group_);
    return {};
  }

  Scalar push(Scalar value) {
    const size_t needed = stack_bytes_ + sizeof(Scalar);
    if (std::cmp_greater(needed, context_.stack_end - context_.stack) &&
        !context_.monitor->grow_stack(context_, stack_bytes_, needed)) {
      throw Stopped();
    }
    value.write(Type::U64, context_.stack + std::exchange(stack_bytes_, needed));
    return value;
  }

  Scalar pop() {
    stack_bytes_ -= sizeof(Scalar);
    return Scalar::read(Type::U64, context_.stack + stack_bytes_);
  }

  size_t slot_offset(Value slot) { return at(slot).bits * task_.slot_size; }

  Scalar keep(Value value, size_t offset) {
    const size_t needed = offset + task_.slot_size;
    if (std::cmp_greater(needed, context_.kept_end - context_.kept_next) &&
        !context_.monitor->grow_kept(context_, kept_bytes_, needed)) {
      throw Stopped();
    }
    kept_bytes_ = std::max(kept_bytes_, needed);
    at(value).write(value.type, context_.kept_next + offset);
    return at(value);
  }

  Scalar access(const Instruction& instruction) {
    const Place place = instruction.place;
    const Buffer& buffer = analysed_.signature.buffers[place.buffer];
    const Layout& layout = buffer.is_fixed() ? buffer.layout : layouts_.at(place.buffer);
    std::array<int32_t, kMaxAxes> indices{};
    std::ranges::transform(instruction.indices(), indices.begin(),
                           [&](Value index) { return static_cast<int32_t>(at(index).as_int()); });
    const bool watched = instruction.op != Op::Load && place.plane == Plane::Primal && context_.watched[place.buffer];
    if ((watched || !layout.within_axes(indices)) &&
        context_.monitor->admit(context_, analysed_.accesses.of(instruction).number, indices.data(), 1, 1) == 0) {
      return {};
    }
    const int64_t element = place.component * layout.plane() + *layout.cell(indices);
    const Type stored = buffer.type_on(place.plane);
    const Type type = working_type(stored);
    std::byte* address = context_.arrays[place.array()] + element * size_of(stored);
    Scalar old = Scalar::read(stored, address);
    if (stored != type) old = convert(old, stored, type);
    const auto write = [&](Scalar value) {
      (stored != type ? convert(value, type, stored) : value).write(stored, address);
    };
    if (instruction.op == Op::Store) write(at(instruction.operands.back()));
    if (instruction.op == Op::Atomic) {
      write(evaluate(instruction.combine, type, at(instruction.operands.back()), old));
      const int number = analysed_.accesses.of(instruction).number;
      if (sums_.piles.contains(number) && --context_.terms_to_spill < 0)
        context_.monitor->spill(context_, number, indices.data(), 1, 1);
    }
    return old;
  }

  const AnalysedTask& analysed_;
  const Task& task_;
  const LongSums& sums_;
  Context& context_;
  std::vector<Scalar> values_;
  std::map<int, Layout> layouts_;  // Of the buffers that are not fixed.
  std::vector<Scalar> moved_;
  size_t stack_bytes_ = 0;
  int64_t group_ = 0;
  size_t kept_bytes_ = 0;
  int64_t trips_ = 0;
};

class InterpretedTask final : public HostExecutable {
 public:
  explicit InterpretedTask(const AnalysedTask& task) : task_(task) {}

  void run(Context& context, int64_t first_group, int64_t end_group) const override {
    Machine machine(task_, sums_, context);
    try {
      for (int64_t group = first_group; group < end_group; ++group) machine.run_iteration(group);
    } catch (const Stopped&) {
      return;
    }
  }

 private:
  const AnalysedTask& task_;
  LongSums sums_{task_};
};

class Interpreter final : public Backend {
 public:
  Tiling tiling(const Task& /*task*/) const override { return {}; }
  std::unique_ptr<Executable> compile(const AnalysedTask& task, const Promises& /*promises*/) override {
    return std::make_unique<InterpretedTask>(task);
  }
};

}  // namespace

std::unique_ptr<Backend> make_interpreter() { return std::make_unique<Interpreter>(); }

}  // namespace pullback::compiler
