#include "runtime/tape/sweep.h"

#include <utility>

namespace pullback::runtime {
namespace {

using compiler::kReadMark;
using compiler::StoreRule;

// Calls `visit(gradient, shadow)` for the elements of a float field with a shadow plane.
template <class Visit>
void for_each_gradient(Field& field, const Box& box, int component, const Visit& visit) {
  for_each_stretch(field, Plane::Gradient, box, component, [&](std::byte* address, int64_t bytes) {
    std::byte* shadow = field.data(Plane::Shadow) + (address - field.data(Plane::Gradient));
    const auto visit_all = [&]<class T>(T) {
      for (size_t i = 0; i < bytes / sizeof(T); ++i)
        visit(reinterpret_cast<T*>(address)[i], reinterpret_cast<T*>(shadow)[i]);
    };
    field.type() == Type::F32 ? visit_all(float{}) : visit_all(double{});
  });
}

}  // namespace

Sweep::Sweep(Launcher& launcher, const Histories& histories, bool retain_grad)
    : launcher_(launcher), histories_(histories), retain_grad_(retain_grad) {
  std::vector<std::pair<Field*, Memory>> shadows;
  for (const auto& [field, history] : histories_) {
    if (!field->has_gradient()) continue;
    if (rule_for(*field) == StoreRule::Shadow) shadows.emplace_back(field, Memory(field->plane_bytes()));
    Field::GradientState& state = field->gradient_state;
    for (const Box& box : std::exchange(state.seeds, {})) state.computed.add(box);
    for (const Box& box : history.touched.boxes()) state.computed.add(box);
    if (field->is_external()) state.computed.add(Box::whole(field->layout()));
  }
  for (auto& [field, shadow] : shadows) field->memory(Plane::Shadow) = std::move(shadow);
}

Sweep::~Sweep() {
  for (const auto& [field, history] : histories_) field->memory(Plane::Shadow) = {};
}

// A partner leaves no marks in a shadow, and of external memory the tape knows too little.
StoreRule Sweep::rule_for(Field& field) const {
  if (!field.has_gradient()) return StoreRule::Leave;
  if (!retain_grad_ || field.is_external()) return StoreRule::Zero;
  const History& history = histories_.at(&field);
  if (!history.overwritten) return StoreRule::Leave;
  return history.seen_by_partners.empty() ? StoreRule::Shadow : StoreRule::Zero;
}

void Sweep::reverse(const Step& step) {
  if (const auto* task = std::get_if<TaskStep>(&step.action)) {
    if (task->shield == Shield::None) reverse(*task, step.launch);
  } else if (const auto* host = std::get_if<HostStep>(&step.action)) {
    if (!host->passes_gradient) reverse_store(*host->field, host->box, host->component);
  } else if (const auto* operation = std::get_if<std::shared_ptr<const Operation>>(&step.action)) {
    reverse(**operation);
  }
}

Runnable& Sweep::reverse_of(const TaskStep& step) {
  std::vector<Runnable*>& reverses = reverses_[step.program];
  reverses.resize(step.program->code().task_count());
  if (reverses[step.task] == nullptr) {
    std::vector<StoreRule> rules;
    for (Field* field : step.program->fields()) rules.push_back(field != nullptr ? rule_for(*field) : StoreRule::Zero);
    reverses[step.task] = &step.program->code().reverse(step.task, rules);
  }
  return *reverses[step.task];
}

void Sweep::reverse(const TaskStep& step, int64_t launch) {
  if (std::exchange(launch_, launch) != launch) local_gradients_.assign(step.program->fields().size(), {});
  Runnable& runnable = reverse_of(step);
  if (runnable.analysed().task.body.instructions.empty()) return;
  launcher_.run(runnable, {.fields = step.program->fields(),
                           .parameters = step.parameters,
                           .locals = step.locals,
                           .local_gradients = local_gradients_.data(),
                           .range = step.range,
                           .strays = step.strayed,
                           .kept_groups = step.kept_groups});
}

void Sweep::reverse(const Operation& operation) {
  operation.backward();
  for (const std::shared_ptr<Field>& output : operation.outputs)
    reverse_store(*output, Box::whole(output->layout()), -1);
  for (const std::shared_ptr<Field>& input : operation.inputs) {
    if (rule_for(*input) != StoreRule::Shadow) continue;
    for_each_gradient(*input, Box::whole(input->layout()), -1, [](auto&, auto& shadow) { shadow = kReadMark; });
  }
}

// What the reverse of a kernel's store does.
void Sweep::reverse_store(Field& field, const Box& box, int component) const {
  const StoreRule rule = rule_for(field);
  if (rule == StoreRule::Zero) fill_with_zeros(field, Plane::Gradient, box, component);
  if (rule != StoreRule::Shadow) return;
  for_each_gradient(field, box, component, [](auto& gradient, auto& shadow) {
    if (shadow == kReadMark || gradient != 0) shadow = gradient;
    gradient = 0;
  });
}

void Sweep::finish() {
  for (const auto& [field, history] : histories_) {
    if (rule_for(*field) != StoreRule::Shadow) continue;
    for (const Box& box : history.touched.boxes()) {
      // Marked once it is shown, since boxes may overlap.
      for_each_gradient(*field, box, -1, [](auto& gradient, auto& shadow) {
        if (shadow != kReadMark) gradient += std::exchange(shadow, kReadMark);
      });
    }
  }
}

}  // namespace pullback::runtime
