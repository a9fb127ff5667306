#include "runtime/session/direct_mode.h"

namespace pullback::runtime {

void DirectMode::launch(const KernelCall& call) {
  KernelCode& code = call.program->code();
  Launch launch{.fields = call.program->fields(),
                .parameters = call.parameters,
                .locals = call.locals,
                .local_derivatives = call.local_derivatives,
                .muted = call.muted};
  for (size_t task = 0; task < code.task_count(); ++task) {
    launch.range = code.range_of(task, call.parameters, *device_.space(), call.locals);
    code.run(task, device_, launch, call.scrutiny);
  }
}

void DirectMode::note_gradient(Field& field, const Box& box, GradientOrigin origin) {
  origin == GradientOrigin::Seed ? field.gradient_state.add_seed(box) : field.gradient_state.computed.add(box);
}

}  // namespace pullback::runtime
