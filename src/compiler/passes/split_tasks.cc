#include <algorithm>
#include <iterator>
#include <map>
#include <optional>
#include <utility>

#include "compiler/ir/emitter.h"
#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

// The host works these out at each launch, and a GPU has little room for parameters.
constexpr int kMaxStepsPerBound = 32;
constexpr size_t kMaxDerivedParameters = 128;

template <class Visit>
void for_each_value(Task& task, const Visit& visit) {
  std::ranges::for_each(task.body.arguments, visit);
  walk(task.body, [&](Instruction& instruction) {
    std::ranges::for_each(instruction.results, visit);
    std::ranges::for_each(instruction.operands, visit);
    for (Block& region : instruction.regions) {
      std::ranges::for_each(region.arguments, visit);
      std::ranges::for_each(region.yields, visit);
    }
  });
}

// Closes the gaps between a task's ids, so that its tables by value are not as large as the whole kernel.
void renumber(Task& task) {
  std::map<int32_t, int32_t> ids;
  for_each_value(task, [&](const Value& value) { ids[value.id]; });
  task.value_count = 0;
  for (auto& [old_id, new_id] : ids) new_id = task.value_count++;
  for_each_value(task, [&](Value& value) { value.id = ids.at(value.id); });
}

class Splitter {
 public:
  Splitter(Signature& signature, const Task& whole)
      : signature_(signature), whole_(whole), definitions_(find_definitions(whole)) {}

  std::vector<Task> split() {
    start_task();
    for (const Instruction& instruction : whole_.body.instructions) {
      const auto repeatable = [&](Value operand) { return origins_.at(operand).repeatable; };
      if (instruction.op == Op::Parallel) {
        add_parallel_task(instruction);
        start_task();
      } else if (is_pure(instruction.op) && std::ranges::all_of(instruction.operands, repeatable)) {
        origins_[instruction.result()] = {.repeatable = true, .host_steps = count_host_steps(instruction)};
      } else {
        Instruction copy = instruction;
        import_into(copy);
        for (const Value result : copy.results) origins_[result].task = tasks_.size() - 1;
        tasks_.back().body.instructions.push_back(std::move(copy));
      }
    }
    std::erase_if(tasks_, [](const Task& task) { return task.body.instructions.empty(); });
    std::ranges::for_each(tasks_, renumber);
    return std::move(tasks_);
  }

 private:
  struct Origin {
    bool repeatable = false;  // It depends on parameters and constants alone.
    int host_steps = kMaxStepsPerBound + 1;
    std::optional<int> parameter;
    std::optional<size_t> task;
    std::optional<int> local;
    std::optional<size_t> imported_by;
  };

  void start_task() { tasks_.emplace_back(); }

  void add_parallel_task(const Instruction& loop) {
    std::vector<Task::Axis> axes;
    for (size_t i = 0; i < loop.operands.size(); i += 2)
      axes.push_back({bound(loop.operands[i]), bound(loop.operands[i + 1])});
    start_task();
    Block body = loop.regions[0];
    for (Instruction& instruction : body.instructions) import_into(instruction);
    Task& task = tasks_.back();
    task.axes = std::move(axes);
    task.block_size = static_cast<int>(loop.immediate);
    task.body.arguments = body.arguments;
    std::ranges::move(body.instructions, std::back_inserter(task.body.instructions));
  }

  Bound bound(Value value) {
    const Instruction& definition = *definitions_.at(value);
    const auto immediate = static_cast<int32_t>(definition.immediate);
    if (definition.op == Op::Const) return {Bound::Kind::Constant, immediate};
    if (definition.op == Op::Param) return {Bound::Kind::Parameter, immediate};
    if (origins_.at(value).host_steps <= kMaxStepsPerBound && signature_.derived.size() < kMaxDerivedParameters) {
      return {Bound::Kind::Parameter, parameter_holding(value)};
    }
    if (origins_.at(value).repeatable && !origins_.at(value).local) {
      import(value);
      origins_[value].task = tasks_.size() - 1;
    }
    return {Bound::Kind::Local, local_holding(value)};
  }

  // More than the limit if the host must not do it: it would get other bits, or hide from `kernel.grad()` that a bound
  // is random.
  int count_host_steps(const Instruction& pure) const {
    const bool is_seed = pure.op == Op::Param && std::cmp_equal(pure.immediate, signature_.seed_parameter);
    if (is_seed || pure.op == Op::Undef || is_approximate(pure.op)) return kMaxStepsPerBound + 1;
    int steps = pure.op == Op::Param ? 0 : 1;
    for (const Value operand : pure.operands) steps += origins_.at(operand).host_steps;
    return std::min(steps, kMaxStepsPerBound + 1);
  }

  int parameter_holding(Value value) {
    const Instruction& definition = *definitions_.at(value);
    if (definition.op == Op::Param) return static_cast<int>(definition.immediate);
    if (const std::optional<int> known = origins_.at(value).parameter) return *known;
    std::vector<int> operands;
    operands.reserve(definition.operands.size());
    for (const Value operand : definition.operands) operands.push_back(parameter_holding(operand));
    const int parameter = signature_.add_parameter(value.type);
    signature_.derived.push_back({parameter, definition.op, std::move(operands), {definition.immediate}});
    origins_[value].parameter = parameter;
    return parameter;
  }

  int local_holding(Value value) {
    Origin& origin = origins_[value];
    if (!origin.local) {
      origin.local = signature_.add_local(value.type);
      Task& producer = tasks_[*origin.task];
      Emitter emitter(producer, producer.body);
      emitter.set_position(definitions_.at(value)->position);
      emitter.store({.buffer = *origin.local}, {}, value);
    }
    return *origin.local;
  }

  void import_into(const Instruction& instruction) {
    for (const Value operand : instruction.operands) import(operand);
    for (const Block& region : instruction.regions) {
      for (const Instruction& inner : region.instructions) import_into(inner);
      for (const Value yield : region.yields) import(yield);
    }
  }

  // Defines a value of the kernel's top level in the newest task, under the same number. A worklist, since a chain
  // of repeatable values can be as long as the kernel.
  void import(Value wanted) {
    const size_t task = tasks_.size() - 1;
    const auto missing = [&](Value value) {
      const Origin& origin = origins_.at(value);
      return (origin.repeatable || origin.task) && origin.task != task && origin.imported_by != task;
    };
    for (std::vector<Value> pending = {wanted}; !pending.empty();) {
      const Value value = pending.back();
      if (!missing(value)) {
        pending.pop_back();
        continue;
      }
      const Instruction& definition = *definitions_.at(value);
      if (!origins_.at(value).repeatable) {
        const Place place{.buffer = local_holding(value)};
        tasks_[task].body.instructions.push_back(
            {.op = Op::Load, .results = {value}, .place = place, .position = definition.position});
      } else if (std::ranges::any_of(definition.operands, missing)) {
        pending.insert(pending.end(), definition.operands.begin(), definition.operands.end());
        continue;
      } else {
        tasks_[task].body.instructions.push_back(definition);
      }
      origins_[value].imported_by = task;
    }
  }

  Signature& signature_;
  const Task& whole_;
  ValueMap<const Instruction*> definitions_;
  ValueMap<Origin> origins_;
  std::vector<Task> tasks_;
};

}  // namespace

void split_tasks(Kernel& kernel) { kernel.tasks = Splitter(kernel.signature, kernel.tasks.front()).split(); }

}  // namespace pullback::compiler
