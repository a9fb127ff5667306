#include "compiler/backends/interpreter/inspector.h"

#include <fmt/ranges.h>

#include <cmath>

#include "core/fail.h"

namespace pullback::compiler {

Inspector::Inspector(const AnalysedTask& task) : task_(task), origins_(task.task.value_count) {}

void Inspector::accessing(const Instruction& access, std::span<const int32_t> indices,
                          std::span<const Scalar> values) const {
  if (task_.task.is_reverse && access.op != Op::Load && access.place.plane == Plane::Gradient) {
    require_finite(access, indices, values[access.operands.back().id]);
  }
}

std::string Inspector::describe_element(const Instruction& access, std::span<const int32_t> indices) const {
  const Buffer& buffer = task_.signature.buffers[access.place.buffer];
  std::vector<int64_t> written;
  for (const Layout::Axis& axis : buffer.layout.axes())
    written.push_back(int64_t{indices[written.size()]} + axis.first);
  return fmt::format("{}{}[{}]{}", buffer.name, access.place.plane == Plane::Gradient ? ".grad" : "",
                     written.empty() ? "None" : fmt::format("{}", fmt::join(written, ", ")),
                     buffer.layout.components() > 1 ? fmt::format(", component {}", access.place.component) : "");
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
