#include "runtime/session/forward_mode.h"

#include "core/fail.h"

namespace pullback::runtime {

void ForwardMode::launch(const KernelCall& call) {
  const auto pass_on = [&](const std::shared_ptr<Program>& program) {
    below().launch(
        {program, call.parameters, call.locals, call.local_derivatives, call.muted, call.shield, Scrutiny::Data});
  };
  if (call.shield == Shield::NoGradient) return pass_on(call.program);
  any_launch_ = true;
  updates_.note_launch();
  observers_.tell(&Observer::on_differentiate, call.program);
  // What cannot be differentiated is refused here, before any of the kernel runs.
  const std::shared_ptr<Program>& tangent = call.program->tangent();
  tangent->require(Plane::Dual);
  pass_on(tangent);
}

void ForwardMode::operate(Operation operation) {
  fail<Unsupported>("{} has no forward mode; use a tape", operation.name);
}

Scalar ForwardMode::read(const HostRead& read) {
  if (read.shield != Shield::NoGradient) updates_.note_read(read);
  return below().read(read);
}

void ForwardMode::write(const HostWrite& write) {
  const bool is_update = any_launch_ && updates_.take(write);
  if (is_update) warnings_.add(HostUpdates::describe(*write.field));
  below().write(write);
  const Field* dual = write.field->find(Plane::Dual);
  const bool sets_parameter = write.field.get() == parameter_ && !any_launch_;
  if (write.plane != Plane::Primal || write.shield == Shield::NoGradient || dual == nullptr) return;
  if (!is_update && !sets_parameter) dual->space().fill(dual->region(write.box(), write.component));
}

}  // namespace pullback::runtime
