#include "compiler/autodiff/flatten.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "compiler/analysis/flat.h"
#include "compiler/analysis/running_sums.h"
#include "compiler/autodiff/activity.h"
#include "compiler/ir/emitter.h"
#include "compiler/ir/parameters.h"
#include "compiler/passes/pipeline.h"
#include "core/fail.h"

namespace pullback::compiler {
namespace {

bool has_op(const Task& task, Op op) {
  bool found = false;
  walk(task.body, [&](const Instruction& instruction) { found = found || instruction.op == op; });
  return found;
}

Value add_one(Emitter& emitter, Value value, int one = 1) {
  return emitter.apply(Op::Add, value, emitter.number(Type::I32, one));
}

// Puts a rising index in the place of `index`, and defines the old one from it.
void count_down(Emitter& emitter, Value& index, Value begin, Value end) {
  const Value falling = std::exchange(index, emitter.task().new_value(index.type));
  const Value last = emitter.apply(Op::Sub, end, emitter.number(index.type, 1));
  emitter.emit({.op = Op::Sub, .results = {falling}, .operands = {last, emitter.apply(Op::Sub, index, begin)}});
}

// Only a rising loop can be reversed.
void make_loops_rise(Task& task) {
  walk(task.body, [&](Instruction& loop) {
    if (!std::exchange(loop.descending, false)) return;
    Block prologue;
    Emitter emitter(task, prologue);
    count_down(emitter, loop.regions[0].arguments[0], loop.operands[0], loop.operands[1]);
    loop.regions[0].insert(0, std::move(prologue));
  });
}

class Flattener {
 public:
  Flattener(const Signature& signature, Task task) {
    flat_.kernel = {signature, {}};
    flat_.kernel.tasks.push_back(std::move(task));
  }

  FlatTask run() {
    expose_locals(signature());
    flat_.planes = flatten_planes(flat_.kernel);
    take_over_range();
    make_loops_rise(task());
    spill({Op::Restore});
    if (has_op(task(), Op::Keep) || has_op(task(), Op::Push)) count_slots();
    spill({Op::Keep, Op::Push, Op::Pop});
    task().slot_size = 0;
    clean_up(signature(), task());
    pin_observed_sums(task());
    task().joins_rows = task().axes.size() > 1 && keeps_regular_across_rows(signature(), task());
    if (flat_.count) {
      // It has the same buffers and parameters.
      const auto last = static_cast<int>(signature().buffers.size());
      flat_.count->signature = signature();
      flat_.count->signature.buffers.push_back({.name = "the number of slots", .type = Type::I32});
      finish_count(last);
    }
    return std::move(flat_);
  }

 private:
  Signature& signature() { return flat_.kernel.signature; }
  Task& task() { return flat_.kernel.tasks.front(); }

  // The reverse of a loop in order runs backwards, which from now on its indices say.
  void take_over_range() {
    const bool runs_backwards = task().is_reverse && task().ordered;
    task().is_from_reverse = task().is_from_reverse || task().is_reverse;
    task().is_reverse = false;
    flat_.first_bound = static_cast<int>(signature().parameters.size());
    Block prologue;
    Emitter emitter(task(), prologue);
    const auto value_of = [&](Bound& bound) {
      const int parameter = signature().add_parameter(Type::I32);
      if (bound.kind == Bound::Kind::Constant) return emitter.number(Type::I32, bound.value);
      if (bound.kind == Bound::Kind::Local) bound = {Bound::Kind::Parameter, parameter};
      return emitter.emit(Type::I32, {.op = Op::Param, .immediate = static_cast<uint64_t>(parameter)});
    };
    for (size_t axis = 0; axis < task().axes.size(); ++axis) {
      const Value begin = value_of(task().axes[axis].begin);
      const Value end = value_of(task().axes[axis].end);
      const Value index = task().body.arguments[axis];
      if (runs_backwards) count_down(emitter, task().body.arguments[axis], begin, end);
      iteration_.push_back(emitter.apply(Op::Sub, index, begin));
    }
    task().body.insert(0, std::move(prologue));
  }

  Place spill_for(bool is_stack, Type type) {
    const auto [known, is_new] = spills_.try_emplace({is_stack, type}, static_cast<int>(signature().buffers.size()));
    if (!is_new) return {known->second};
    if (std::cmp_greater_equal(iteration_.size(), kMaxAxes)) {
      fail<Unsupported>("kernel {} has a loop of {} axes, and so no second derivative; give it fewer", signature().name,
                        iteration_.size());
    }
    std::vector<int> axes(iteration_.size() + 1);
    std::iota(axes.begin(), axes.end(), 0);
    signature().buffers.push_back(
        {.name = "a saved value",
         .type = type,
         .layout = Layout(std::vector<int64_t>(axes.size(), 2), std::vector<int64_t>(axes.size()), axes, 1),
         .has_gradient = is_float(type)});
    open_axes(signature(), known->second, axes, axes);
    flat_.spills.push_back({known->second, is_stack});
    return {known->second};
  }

  void spill(const std::set<Op>& ops) {
    Block prologue;
    Emitter top(task(), prologue);
    std::map<Type, Variable> heights;
    rewrite_nested(task(), task().body, [&](Emitter& emitter, Instruction& instruction) {
      if (!ops.contains(instruction.op)) return emitter.append(std::move(instruction));
      const bool is_stack = instruction.op == Op::Push || instruction.op == Op::Pop;
      const bool saves = instruction.op == Op::Push || instruction.op == Op::Keep;
      const Value value = saves ? instruction.operands.front() : instruction.result();
      const Type type = value.type == Type::Bool ? Type::I32 : value.type;
      std::vector<Value> indices = iteration_;
      if (is_stack) {
        if (!heights.contains(type)) heights[type] = top.declare(top.number(Type::I32, 0));
        const Value before = emitter.get(heights.at(type));
        const Value after = add_one(emitter, before, saves ? 1 : -1);
        emitter.set(heights.at(type), after);
        indices.insert(indices.begin(), saves ? before : after);
      } else {
        indices.insert(indices.begin(), instruction.operands.back());
      }
      const Place place = spill_for(is_stack, type);
      if (saves) emitter.store(place, indices, emitter.cast(value, type));
      if (instruction.results.empty()) return;
      emitter.emit({.op = Op::Cast,
                    .results = instruction.results,
                    .operands = {saves ? value : emitter.load(type, place, indices)}});
    });
    task().body.insert(0, std::move(prologue));
  }

  void count_slots() {
    const ValueMap<const Instruction*> definitions = find_definitions(task());
    bool is_fixed = !has_op(task(), Op::Push);
    walk(task().body, [&](const Instruction& keep) {
      if (keep.op != Op::Keep) return;
      const Instruction* slot = definitions.at(keep.operands.back());
      is_fixed = is_fixed && slot != nullptr && slot->op == Op::Const;
      if (is_fixed) flat_.slots = std::max(flat_.slots, static_cast<int>(slot->immediate) + 1);
    });
    if (!is_fixed) flat_.count = flat_.kernel;
  }

  void finish_count(int buffer) {
    Task& count = flat_.count->tasks.front();
    count.slot_size = 0;
    Block prologue;
    Emitter top(count, prologue);
    const Variable height = top.declare(top.number(Type::I32, 0));
    const Variable most = top.declare(top.number(Type::I32, 0));
    rewrite_nested(count, count.body, [&](Emitter& emitter, Instruction& instruction) {
      const Op op = instruction.op;
      if (op == Op::Keep) emitter.set(height, add_one(emitter, instruction.operands.back()));
      if (op == Op::Push || op == Op::Pop)
        emitter.set(height, add_one(emitter, emitter.get(height), op == Op::Push ? 1 : -1));
      if (op == Op::Keep || op == Op::Push)
        emitter.set(most, emitter.apply(Op::Max, emitter.get(most), emitter.get(height)));
      if (op == Op::Keep)
        instruction = {.op = Op::Cast, .results = instruction.results, .operands = {instruction.operands[0]}};
      if (op != Op::Report) emitter.append(std::move(instruction));
    });
    count.body.insert(0, std::move(prologue));
    Emitter tail(count, count.body);
    tail.atomic(Op::Max, {buffer}, {}, tail.get(most));
    clean_up(flat_.count->signature, count);

    // The lengths of the loops seldom depend on what the task itself writes.
    Task slice = count;
    std::set<int> written;
    rewrite_nested(slice, slice.body, [&](Emitter& emitter, Instruction& instruction) {
      if (is_write(instruction.op) && instruction.place.buffer != buffer) {
        written.insert(instruction.place.buffer);
        if (instruction.results.empty()) return;
        instruction.op = Op::Load;
        instruction.operands.pop_back();
      }
      emitter.append(std::move(instruction));
    });
    clean_up(flat_.count->signature, slice);
    walk(slice.body, [&](const Instruction& load) {
      flat_.count_writes = flat_.count_writes || (load.op == Op::Load && written.contains(load.place.buffer));
    });
    if (!flat_.count_writes) count = std::move(slice);
  }

  FlatTask flat_;
  std::vector<Value> iteration_;  // Its indices, counted from zero.
  std::map<std::pair<bool, Type>, int> spills_;
};

}  // namespace

std::vector<FlatPlane> flatten_planes(Kernel& kernel) {
  std::vector<Buffer>& buffers = kernel.signature.buffers;
  std::map<FlatPlane, int> numbers;
  std::vector<FlatPlane> planes;
  for (Task& task : kernel.tasks) {
    walk(task.body, [&](Instruction& access) {
      const FlatPlane plane{access.place.buffer, access.place.plane};
      if (!is_access(access.op) || plane.plane == Plane::Primal) return;
      const auto [known, is_new] = numbers.try_emplace(plane, static_cast<int>(buffers.size()));
      access.place = {known->second, access.place.component};
      if (!is_new) return;
      Buffer buffer = buffers[plane.buffer];
      buffer.name += plane.plane == Plane::Dual ? ".dual" : ".grad";
      buffer.type = buffer.type_on(plane.plane);
      buffer.is_borrowed = false;
      buffers.push_back(std::move(buffer));
      planes.push_back(plane);
    });
  }
  find_local_gradients(kernel);
  return planes;
}

void expose_locals(Signature& signature) {
  for (Buffer& buffer : signature.buffers) buffer.is_local = false;
  signature.results.clear();
}

FlatTask flatten_task(const Signature& signature, Task task) { return Flattener(signature, std::move(task)).run(); }

}  // namespace pullback::compiler
