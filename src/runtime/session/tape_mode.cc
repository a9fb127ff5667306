#include "runtime/session/tape_mode.h"

namespace pullback::runtime {

void TapeMode::launch(const KernelCall& call) {
  if (call.shield != Shield::None) return tape_->launch(below(), call.program, call.parameters, call.locals);
  updates_.note_launch();
  observers_.tell(&Observer::on_differentiate, call.program);
  if (tape_->validates()) call.program->require(Plane::Shadow);
  tape_->launch(below(), tape_->validates() ? call.program->validating() : call.program, call.parameters, call.locals);
}

void TapeMode::operate(Operation operation) {
  updates_.note_launch();
  tape_->run(std::move(operation));
}

Scalar TapeMode::read(const HostRead& read) {
  if (read.shield == Shield::None) updates_.note_read(read);
  if (read.plane == Plane::Primal) tape_->note_host_read(read.field, read.cell);
  return below().read(read);
}

void TapeMode::write(const HostWrite& write) {
  if (write.plane != Plane::Primal) return below().write(write);
  HostStep step{write.field.get(), write.box(), write.component};
  step.passes_gradient =
      write.cell != HostWrite::kAllCells && tape_->touches(*write.field, step.box) && updates_.take(write);
  if (step.passes_gradient) warnings_.add(HostUpdates::describe(*write.field));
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

void TapeMode::begin_call(const CustomCall& call) {
  updates_.note_launch();
  tape_->begin_shield(call.shield());
}

void TapeMode::end_call(const CustomCall& call, bool succeeded) {
  if (!succeeded && call.partner) tape_->spoil();
  tape_->end_shield(call.partner);
}

void BackwardMode::write(const HostWrite& write) {
  if (write.plane != Plane::Primal) return write.perform();
  tape_.write_from_host(write.field, {write.field.get(), write.box(), write.component}, [&] { write.perform(); });
}

}  // namespace pullback::runtime
