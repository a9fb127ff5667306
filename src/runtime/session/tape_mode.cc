#include "runtime/session/tape_mode.h"

namespace pullback::runtime {

void TapeMode::launch(const KernelCall& call) {
  if (outer_ == nullptr) return record(below(), call);
  outer_->pass_on(call, [&] { record(*outer_, call); });
}

void TapeMode::record(Launcher& launcher, const KernelCall& call) {
  if (call.cuts) return tape_->launch_cuts(launcher, call.program, call.parameters, call.locals, call.manner);
  if (call.shield != Shield::None)
    return tape_->launch(launcher, call.program, call.parameters, call.locals, call.manner);
  observers_.tell(&Observer::on_differentiate, call.program);
  if (tape_->validates()) call.program->require(Plane::Shadow);
  const std::shared_ptr<Program>& program = tape_->validates() ? call.program->validating() : call.program;
  for (const NumberArgument& argument : call.arguments()) {
    if (argument.buffer >= 0) tape_->note_argument(program, argument.buffer, argument.number);
  }
  tape_->launch(launcher, program, call.parameters, call.locals, call.manner);
  for (size_t i = 0; call.numbers != nullptr && i < call.numbers->results.size(); ++i)
    tape_->note_result(*program, program->signature().results[i], *call.numbers->results[i]);
}

void TapeMode::track(const HostRead& read, Number& number) {
  if (read.plane != Plane::Primal) return;
  if (read.shield != Shield::None) tape_->note_host_read(read.field, read.box());
  if (read.shield != Shield::None || outer_ != nullptr) return;
  number.carries = read.field->has_gradient();
  if (number.carries && read.cell != kAllCells) tape_->note_source(read.field, read.cell, read.component, number);
}

void TapeMode::write(const HostWrite& write) {
  if (write.plane != Plane::Primal) return below().write(write);
  HostStep step{write.field.get(), write.box(), write.component, /*passes_gradient=*/write.is_update};
  // A number that reaches an inner mode is an outer one's.
  if (outer_ == nullptr && write.number && write.number->carries && tracks(write.shield) && write.field->has_gradient())
    step.number = write.number;
  if (outer_ == nullptr && tape_->has_checkpoints() && !write.values.empty()) {
    step.repeat = [field = write.field, cell = write.cell, component = write.component,
                   values = std::vector(write.values.begin(), write.values.end())] {
      HostWrite{field, Plane::Primal, cell, component, values}.perform();
    };
  }
  tape_->write_from_host(write.field, std::move(step),
                         [&] { below().write(outer_ != nullptr ? opened(write) : write); });
}

void TapeMode::begin_call(const CustomCall& call) {
  tape_->begin_shield(call.shield());
  if (outer_ != nullptr) outer_->begin_call(call);
}

void TapeMode::end_call(const CustomCall& call, bool succeeded) {
  if (!succeeded && call.partner) tape_->spoil();
  try {
    if (outer_ != nullptr) outer_->end_call(call, succeeded);
  } catch (...) {
    tape_->end_shield(call.partner, call.name);
    throw;
  }
  tape_->end_shield(call.partner, call.name);
}

void BackwardMode::launch(const KernelCall& call) {
  if (outer_ == nullptr) return tape_.launch(below(), call.program, call.parameters, call.locals, call.manner);
  outer_->pass_on(call, [&] { tape_.launch(*outer_, call.program, call.parameters, call.locals, call.manner); });
}

void BackwardMode::begin_call(const CustomCall& call) {
  if (outer_ != nullptr) outer_->begin_call(call);
}

void BackwardMode::end_call(const CustomCall& call, bool succeeded) {
  if (outer_ != nullptr) outer_->end_call(call, succeeded);
}

// A kernel's reverse, called by hand.
void BackwardMode::run(Runnable& runnable, const Launch& launch) {
  if (launch.range.iterations() != 0) {
    for_each_footprint(runnable, launch.fields, launch.parameters, launch.range,
                       [&](Field& field, const Footprint& footprint, const Box& box) {
                         tape_.check_partner(field, box, touch_of(footprint), runnable.analysed().signature.name);
                       });
  }
  below().run(runnable, launch);
}

void BackwardMode::track(const HostRead& read, Number& /*number*/) {
  if (read.plane == Plane::Primal) tape_.note_host_read(read.field, read.box());
}

void BackwardMode::write(const HostWrite& write) {
  const auto perform = [&] { outer_ != nullptr ? below().write(opened(write)) : write.perform(); };
  if (write.plane != Plane::Primal) return perform();
  tape_.write_from_host(write.field, {write.field.get(), write.box(), write.component}, perform);
}

}  // namespace pullback::runtime
