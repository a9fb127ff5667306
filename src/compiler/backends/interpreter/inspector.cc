#include "compiler/backends/interpreter/inspector.h"

#include <fmt/ranges.h>

#include <cmath>

#include "compiler/autodiff/activity.h"
#include "core/fail.h"

namespace pullback::compiler {

// Of one element by one access. Two unlike stores are already enough to conflict with any later one.
constexpr size_t kMaxTouches = 8;

Inspector::Inspector(const AnalysedTask& task)
    : task_(task),
      varied_(find_varied(task.signature, task.task)),
      written_(task.signature.buffers.size() * kPlanes),
      origins_(task.task.value_count) {
  if (task.task.is_reverse || task.task.axes.empty()) return;
  for (const Access& access : task.accesses.all()) {
    if (access.writes() && access.place().plane != Plane::Dual) written_[access.place().array()] = true;
  }
}

void Inspector::begin_run() { touches_.assign(written_.size(), {}); }

// Iterations may share an element by all reading it, all applying one kind of atomic, or all storing one constant.
bool Inspector::conflict(const Touch& earlier, const Touch& later) const {
  const Instruction& a = *earlier.access;
  const Instruction& b = *later.access;
  if (a.combine != Op::Add && a.combine == b.combine) return false;
  if (a.op != b.op || a.combine != b.combine) return true;
  return a.op == Op::Store &&
         (earlier.stored != later.stored || varied_.at(a.operands.back()) || varied_.at(b.operands.back()));
}

void Inspector::accessing(const Instruction& access, std::span<const int32_t> indices, int64_t element,
                          int64_t iteration, const Context& context, std::span<const Scalar> values) {
  const Scalar operand = access.op == Op::Load ? Scalar{} : values[access.operands.back().id];
  if (task_.task.is_reverse && access.op != Op::Load && access.place.plane == Plane::Gradient) {
    require_finite(access, indices, operand);
  }
  if (!written_[access.place.array()]) return;
  const Touch touch{&access, iteration, operand};
  auto& touches = touches_[access.place.array()];
  bool is_new = true;
  for (auto [entry, end] = touches.equal_range(element); entry != end; ++entry) {
    const Touch& earlier = entry->second;
    const bool conflicts = conflict(earlier, touch);
    if (conflicts && earlier.iteration != iteration) {
      fail<DataRace>(
          "in kernel {}, two iterations of a parallel loop race for {}. Give each its own element, use += "
          "alone, or make the loop serial.\n{}\n{}",
          task_.signature.name, describe_element(access, indices), describe_touch(earlier, context),
          describe_touch(touch, context));
    }
    is_new = is_new && conflicts && (earlier.access != &access || touches.count(element) < kMaxTouches);
  }
  if (is_new) touches.emplace(element, touch);
}

std::string Inspector::describe_element(const Instruction& access, std::span<const int32_t> indices) const {
  const Buffer& buffer = task_.signature.buffers[access.place.buffer];
  if (buffer.is_local) return "a local that is declared outside the loop";
  std::vector<int64_t> written;
  for (const Layout::Axis& axis : buffer.layout.axes())
    written.push_back(int64_t{indices[written.size()]} + axis.first);
  return fmt::format("{}{}[{}]{}", buffer.name, access.place.plane == Plane::Gradient ? ".grad" : "",
                     written.empty() ? "None" : fmt::format("{}", fmt::join(written, ", ")),
                     buffer.layout.components() > 1 ? fmt::format(", component {}", access.place.component) : "");
}

std::string Inspector::describe_touch(const Touch& touch, const Context& context) const {
  std::vector<int64_t> indices(task_.task.axes.size());
  int64_t rest = touch.iteration;
  for (size_t axis = indices.size(); axis-- > 0; rest /= context.extent[axis]) {
    indices[axis] = context.begin[axis] + rest % context.extent[axis];
  }
  const Instruction& access = *touch.access;
  const std::string verb = access.op == Op::Load ? "reads it"
                           : access.op == Op::Store
                               ? "writes it"
                               : fmt::format("applies an atomic {} to it", info(access.combine).name);
  return fmt::format("Iteration ({}) {}:\n{}", fmt::join(indices, ", "), verb,
                     task_.signature.positions[access.position].to_string());
}

// An infinite partial derivative is harmless while its adjoint is zero, so only what reaches a gradient is reported.
void Inspector::require_finite(const Instruction& write, std::span<const int32_t> indices, Scalar value) const {
  const Value operand = write.operands.back();
  const double number = value.as_double(operand.type);
  if (std::isfinite(number)) return;
  const Instruction* origin = origins_[operand.id] != nullptr ? origins_[operand.id] : &write;
  const bool was_there = origin->op == Op::Load || origin->op == Op::Restore || origin->op == Op::Param;
  fail<GradientError>("in the backward pass of kernel {}, {} reaches {}. It {} here:\n{}", task_.signature.name,
                      std::isnan(number) ? "a NaN" : "an infinity",
                      task_.signature.buffers[write.place.buffer].is_local ? "the gradient of a local"
                                                                           : describe_element(write, indices),
                      was_there ? "comes from a value that is not finite, which is read" : "first arises",
                      task_.signature.positions[origin->position].to_string());
}

void Inspector::computed(const Instruction& instruction, std::span<const Scalar> values) {
  if (!task_.task.is_reverse) return;
  if (instruction.op == Op::Push) stacked_origins_.push_back(origins_[instruction.operands[0].id]);
  if (instruction.results.empty()) return;
  const Value result = instruction.result();
  const Instruction*& origin = origins_[result.id] = nullptr;
  if (instruction.op == Op::Pop) {
    origin = stacked_origins_.back();
    stacked_origins_.pop_back();
    return;
  }
  // A constant has no line of its own, so the blame goes to what uses it.
  if (std::isfinite(values[result.id].as_double(result.type)) || instruction.op == Op::Const) return;
  std::span<const Value> causes = instruction.operands;
  if (instruction.op == Op::Select) causes = causes.subspan(values[causes[0].id].bits != 0 ? 1 : 2, 1);
  for (const Value cause : causes) {
    if (origin == nullptr) origin = origins_[cause.id];
  }
  if (origin == nullptr) origin = &instruction;
}

void Inspector::moved(std::span<const Value> targets, std::span<const Value> sources) {
  if (!task_.task.is_reverse) return;
  const size_t mark = stacked_origins_.size();
  for (const Value source : sources) stacked_origins_.push_back(origins_[source.id]);
  for (size_t i = 0; i < targets.size(); ++i) origins_[targets[i].id] = stacked_origins_[mark + i];
  stacked_origins_.resize(mark);
}

}  // namespace pullback::compiler
