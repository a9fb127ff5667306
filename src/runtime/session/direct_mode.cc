#include "runtime/session/direct_mode.h"

#include "core/scope_exit.h"
#include "runtime/launch/faults.h"

namespace pullback::runtime {

void DirectMode::launch(const KernelCall& call) {
  KernelCode& code = call.program->code();
  Launch launch{.fields = call.program->fields(),
                .parameters = call.parameters,
                .locals = call.locals,
                .local_derivatives = call.local_derivatives,
                .deterministic = call.manner.deterministic,
                .strays = call.manner.strays,
                .muted = call.manner.muted};
  for (size_t task = 0; task < code.task_count(); ++task) {
    if (call.manner.prepare != nullptr) (*call.manner.prepare)(task, call.locals);
    launch.range = code.range_of(task, call.parameters, *device_.space(), call.locals);
    // What an inner tape hands over has been checked for races.
    heard_ == nullptr ? code.run(task, device_, launch, call.scrutiny) : run_and_listen(code.plain(task), launch);
  }
}

void DirectMode::run_and_listen(Runnable& runnable, const Launch& launch) {
  const auto listener = std::make_shared<const StrayListener>([&](void* ticket, std::span<const Stray> strays) {
    for (const Stray& stray : strays) {
      const Field* field = launch.fields[stray.access->place().buffer];
      heard_->push_back({&runnable, stray.access, field, stray.cell});
      if (launch.listener == nullptr)
        require_harmless(runnable, stray, field->buffer(), launch.parameters, launch.range);
    }
    if (launch.listener != nullptr) (**launch.listener)(ticket, strays);
  });
  Launch overheard = launch;
  overheard.listener = &listener;
  overheard.prompt = true;
  device_.run(runnable, overheard);
}

std::vector<DirectMode::Strayed> DirectMode::listen(const std::function<void()>& action) {
  std::vector<Strayed> heard;
  std::vector<Strayed>* const outer = std::exchange(heard_, &heard);
  const ScopeExit finish([&] { heard_ = outer; });
  action();
  if (outer != nullptr) outer->insert(outer->end(), heard.begin(), heard.end());
  return heard;
}

void DirectMode::note_gradient(Field& field, const Box& box, GradientOrigin origin) {
  origin == GradientOrigin::Seed ? field.gradient_state.add_seed(box) : field.gradient_state.computed.add(box);
}

}  // namespace pullback::runtime
