#include "runtime/session/forward_mode.h"

#include <algorithm>

#include "core/fail.h"
#include "runtime/launch/locals.h"

namespace pullback::runtime {

void ForwardMode::note_use() {
  for (auto& [field, parameter] : parameters_) {
    for (const Box& box : parameter.read.boxes()) parameter.touched.add(box);
    parameter.read = {};
  }
}

void ForwardMode::note_touches(const KernelCall& call, int buffer, Parameter& parameter) {
  KernelCode& code = call.program->code();
  for (size_t task = 0; task < code.task_count(); ++task) {
    const Range range = code.range_of(task, call.parameters, space_, call.locals);
    if (range.iterations() == 0) continue;
    Flows& flows = code.flows(task);
    flows.find_boxes(call.parameters, range);
    for (const compiler::Access& access : flows.accesses()) {
      if (access.place().buffer == buffer) parameter.touched.add(flows.box_of(access));
    }
  }
  parameter.all_touched = parameter.touched.contains(Box::whole(call.program->fields()[buffer]->layout()));
}

void ForwardMode::pass_on(const KernelCall& call, const std::shared_ptr<Program>& program) {
  const std::shared_ptr<Program> flat =
      outer_ != nullptr
          ? outer_->nesting().bind(program->code().flat(/*exposes_locals=*/true), program->fields(), duals_)
          : nullptr;
  KernelCall changed = opened(call.of(flat ? flat : program));
  changed.scrutiny = Scrutiny::Data;
  if (flat) {
    for (const int buffer : flat->code().written_buffers()) flat->fields()[buffer]->prepare_to_change();
  }
  below().launch(changed);
}

void ForwardMode::launch(const KernelCall& call) {
  if (call.shield == Shield::NoGradient && !call.cuts) return pass_on(call, call.program);
  observers_.tell(&Observer::on_differentiate, call.program);
  // What cannot be differentiated is refused here, before any of the kernel runs.
  const std::shared_ptr<Program>& tangent = call.program->tangent();
  if (outer_ == nullptr) tangent->require(Plane::Dual);
  const compiler::Signature& signature = tangent->signature();
  const Locals tangents{space_, signature, call.local_derivatives};
  for (const NumberArgument& argument : call.arguments()) {
    if (argument.buffer < 0) continue;
    tangents.set(argument.buffer, argument.number->tangent);
    note_use();
  }
  pass_on(call, tangent);
  has_launched_ = true;
  const std::span<Field* const> fields = call.program->fields();
  for (auto& [field, parameter] : parameters_) {
    const auto place = parameter.all_touched ? fields.end() : std::ranges::find(fields, field);
    if (place != fields.end()) note_touches(call, static_cast<int>(place - fields.begin()), parameter);
  }
  for (size_t i = 0; call.numbers != nullptr && i < call.numbers->results.size(); ++i) {
    Number& result = *call.numbers->results[i];
    if (result.carries) result.tangent = tangents.get(signature.results[i]);
  }
}

void ForwardMode::operate(Operation operation) {
  if (operation.backward) fail<Unsupported>("{} has no forward mode; use a tape", operation.name);
  if (operation.linear) {
    const auto dual_of = [&](Field& field) -> Field& {
      return outer_ != nullptr ? outer_->nesting().derivatives.state(field, Plane::Dual, duals_)
                               : field.require(Plane::Dual);
    };
    const Operation product = operation.product(dual_of(*operation.inputs.front()), dual_of(*operation.outputs.front()),
                                                /*transposed=*/false);
    outer_ != nullptr ? outer_->operate(product) : product.forward();
  }
  below().operate(std::move(operation));
}

void ForwardMode::begin_call(const CustomCall& call) {
  if (!call.partner) below().begin_call(call);
}

void ForwardMode::end_call(const CustomCall& call, bool succeeded) {
  if (!call.partner) below().end_call(call, succeeded);
}

void ForwardMode::track(const HostRead& read, Number& number) {
  if (outer_ != nullptr) return;
  number.carries = tracks(read.shield) && read.plane == Plane::Primal && read.field->has_gradient();
  const Field* dual = read.field->find(Plane::Dual);
  if (!number.carries || dual == nullptr || read.cell == kAllCells) return;
  number.tangent = dual->read(read.cell, read.component).as_double(dual->type());
  if (const auto known = parameters_.find(read.field.get()); known != parameters_.end())
    known->second.read.add(read.box());
}

void ForwardMode::write(const HostWrite& write) {
  below().write(opened(write));
  if (write.plane != Plane::Primal || write.is_update || !write.field->has_gradient()) return;
  // A number that reaches an inner mode is an outer one's.
  const bool carries = outer_ == nullptr && write.number && write.number->carries && tracks(write.shield);
  if (carries) note_use();
  if (const auto known = parameters_.find(write.field.get()); known != parameters_.end()) {
    if (!carries && !known->second.touched.meets(write.box())) return;
    known->second.touched.add(write.box());
  }
  if (outer_ != nullptr) return write_inside(write);
  const Field* dual = carries ? &write.field->require(Plane::Dual) : write.field->find(Plane::Dual);
  if (dual == nullptr) return;
  dual->space().fill(dual->region(write.box(), write.component),
                     Scalar::of_float(dual->type(), carries ? write.number->tangent : 0));
}

void ForwardMode::write_inside(const HostWrite& write) {
  Derivatives& derivatives = outer_->nesting().derivatives;
  if (derivatives.find_dual(*write.field, duals_) == nullptr) return;
  const std::shared_ptr<Field> dual = derivatives.state(*write.field, Plane::Dual, duals_).shared_from_this();
  const std::vector<Scalar> zeros(write.component < 0 ? dual->layout().components() : 1);
  dual->prepare_to_change();
  below().write(opened(HostWrite{.field = dual,
                                 .plane = Plane::Primal,
                                 .cell = write.cell,
                                 .component = write.component,
                                 .values = zeros,
                                 .shield = write.shield,
                                 .is_literal = true}));
}

}  // namespace pullback::runtime
