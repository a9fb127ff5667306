#include "runtime/session/forward_mode.h"

#include <algorithm>

#include "core/fail.h"
#include "runtime/launch/locals.h"

namespace pullback::runtime {

void ForwardMode::note_use() {
  for (const Box& box : read_.boxes()) touched_.add(box);
  read_ = {};
}

void ForwardMode::note_touches(const KernelCall& call) {
  const std::span<Field* const> fields = call.program->fields();
  const auto buffer = std::ranges::find(fields, parameter_) - fields.begin();
  if (all_touched_ || parameter_ == nullptr || buffer == std::ssize(fields)) return;
  KernelCode& code = call.program->code();
  for (size_t task = 0; task < code.task_count(); ++task) {
    const Range range = code.range_of(task, call.parameters, space_, call.locals);
    if (range.iterations() == 0) continue;
    Flows& flows = code.flows(task);
    flows.find_boxes(call.parameters, range);
    for (const compiler::Access& access : flows.accesses()) {
      if (access.place().buffer == buffer) touched_.add(flows.box_of(access));
    }
  }
  all_touched_ = touched_.contains(Box::whole(parameter_->layout()));
}

void ForwardMode::launch(const KernelCall& call) {
  const auto pass_on = [&](const std::shared_ptr<Program>& program) {
    KernelCall changed = call.of(program);
    changed.scrutiny = Scrutiny::Data;
    below().launch(changed);
  };
  if (call.shield == Shield::NoGradient && !call.cuts) return pass_on(call.program);
  observers_.tell(&Observer::on_differentiate, call.program);
  // What cannot be differentiated is refused here, before any of the kernel runs.
  const std::shared_ptr<Program>& tangent = call.program->tangent();
  tangent->require(Plane::Dual);
  const compiler::Signature& signature = tangent->signature();
  const Locals tangents{space_, signature, call.local_derivatives};
  for (const NumberArgument& argument : call.arguments()) {
    if (argument.buffer < 0) continue;
    tangents.set(argument.buffer, argument.number->tangent);
    note_use();
  }
  pass_on(tangent);
  note_touches(call);
  for (size_t i = 0; call.numbers != nullptr && i < call.numbers->results.size(); ++i) {
    Number& result = *call.numbers->results[i];
    if (result.carries) result.tangent = tangents.get(signature.results[i]);
  }
}

void ForwardMode::operate(Operation operation) {
  if (operation.backward) fail<Unsupported>("{} has no forward mode; use a tape", operation.name);
  if (operation.linear) {
    operation.linear(operation.inputs.front()->require(Plane::Dual), operation.outputs.front()->require(Plane::Dual),
                     /*transposed=*/false);
  }
  below().operate(std::move(operation));
}

void ForwardMode::track(const HostRead& read, Number& number) {
  number.carries = tracks(read.shield) && read.plane == Plane::Primal && read.field->has_gradient();
  const Field* dual = read.field->find(Plane::Dual);
  if (!number.carries || dual == nullptr || read.cell == kAllCells) return;
  number.tangent = dual->read(read.cell, read.component).as_double(dual->type());
  if (read.field.get() == parameter_) read_.add(read.box());
}

void ForwardMode::write(const HostWrite& write) {
  below().write(write);
  if (write.plane != Plane::Primal || write.is_update || !write.field->has_gradient()) return;
  const bool carries = write.number && write.number->carries && tracks(write.shield);
  if (carries) note_use();
  if (write.field.get() == parameter_) {
    if (!carries && !touched_.meets(write.box())) return;
    touched_.add(write.box());
  }
  const Field* dual = carries ? &write.field->require(Plane::Dual) : write.field->find(Plane::Dual);
  if (dual == nullptr) return;
  dual->space().fill(dual->region(write.box(), write.component),
                     Scalar::of_float(dual->type(), carries ? write.number->tangent : 0));
}

}  // namespace pullback::runtime
