#include "runtime/session/tape_mode.h"

namespace pullback::runtime {

void TapeMode::launch(const KernelCall& call) {
  if (call.cuts) return tape_->launch_cuts(below(), call.program, call.parameters, call.locals);
  if (call.shield != Shield::None) return tape_->launch(below(), call.program, call.parameters, call.locals);
  observers_.tell(&Observer::on_differentiate, call.program);
  if (tape_->validates()) call.program->require(Plane::Shadow);
  const std::shared_ptr<Program>& program = tape_->validates() ? call.program->validating() : call.program;
  for (const NumberArgument& argument : call.arguments()) {
    if (argument.buffer >= 0) tape_->note_argument(program, argument.buffer, argument.number);
  }
  tape_->launch(below(), program, call.parameters, call.locals);
  for (size_t i = 0; call.numbers != nullptr && i < call.numbers->results.size(); ++i)
    tape_->note_result(*program, program->signature().results[i], *call.numbers->results[i]);
}

void TapeMode::track(const HostRead& read, Number& number) {
  if (read.plane != Plane::Primal) return;
  if (read.shield != Shield::None) return tape_->note_host_read(read.field, read.box());
  number.carries = read.field->has_gradient();
  if (number.carries && read.cell != kAllCells) tape_->note_source(read.field, read.cell, read.component, number);
}

void TapeMode::write(const HostWrite& write) {
  if (write.plane != Plane::Primal) return below().write(write);
  HostStep step{write.field.get(), write.box(), write.component, /*passes_gradient=*/write.is_update};
  if (write.number && write.number->carries && tracks(write.shield) && write.field->has_gradient())
    step.number = write.number;
  if (tape_->has_checkpoints() && !write.values.empty()) {
    step.repeat = [field = write.field, cell = write.cell, component = write.component,
                   values = std::vector(write.values.begin(), write.values.end())] {
      HostWrite{field, Plane::Primal, cell, component, values}.perform();
    };
  }
  tape_->write_from_host(write.field, std::move(step), [&] { below().write(write); });
}

void TapeMode::note_gradient(Field& field, const Box& box, GradientOrigin origin) {
  below().note_gradient(field, box, origin == GradientOrigin::ByHand ? GradientOrigin::Seed : origin);
}

void TapeMode::end_call(const CustomCall& call, bool succeeded) {
  if (!succeeded && call.partner) tape_->spoil();
  tape_->end_shield(call.partner, call.name);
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
  if (write.plane != Plane::Primal) return write.perform();
  tape_.write_from_host(write.field, {write.field.get(), write.box(), write.component}, [&] { write.perform(); });
}

}  // namespace pullback::runtime
