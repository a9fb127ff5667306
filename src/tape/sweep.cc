#include "tape/sweep.h"

#include <utility>

namespace pullback::tape {
namespace {

using compiler::kReadMark;
using compiler::StoreRule;

// Calls `visit(gradient, shadow)` for the elements of a float field in `box`. Without a shadow plane, that is a dummy.
template <class Visit>
void for_each_gradient(Field& field, const Box& box, int only_component, const Visit& visit) {
  const bool shadowed = field.memory(Plane::Shadow).size() != 0;
  const auto visit_run = [&]<class T>(T dummy, int64_t cell, int64_t count, int component) {
    T* gradient = reinterpret_cast<T*>(field.address(Plane::Gradient, cell, component));
    T* shadow = shadowed ? reinterpret_cast<T*>(field.address(Plane::Shadow, cell, component)) : nullptr;
    for (int64_t i = 0; i < count; ++i) visit(gradient[i], shadowed ? shadow[i] : dummy);
  };
  box.for_each_run(field.layout(), [&](int64_t cell, int64_t count) {
    for (int component = 0; component < field.layout().components(); ++component) {
      if (only_component >= 0 && component != only_component) continue;
      if (field.type() == Type::F32) visit_run(0.0F, cell, count, component);
      if (field.type() == Type::F64) visit_run(0.0, cell, count, component);
    }
  });
}

}  // namespace

Sweep::Sweep(Launcher& launcher, const Histories& histories, bool retain_grad)
    : launcher_(launcher), histories_(histories), retain_grad_(retain_grad) {
  std::vector<std::pair<Field*, Memory>> shadows;
  for (const auto& [field, history] : histories_) {
    if (rule_for(*field) == StoreRule::Shadow) shadows.emplace_back(field, Memory(field->plane_bytes()));
    if (field->has_gradient()) field->gradient_state = {.computed = true};
  }
  for (auto& [field, shadow] : shadows) field->memory(Plane::Shadow) = std::move(shadow);
}

Sweep::~Sweep() {
  for (const auto& [field, history] : histories_) field->memory(Plane::Shadow) = {};
}

StoreRule Sweep::rule_for(Field& field) const {
  if (!field.has_gradient()) return StoreRule::Leave;
  if (!retain_grad_) return StoreRule::Zero;
  return histories_.at(&field).overwritten ? StoreRule::Shadow : StoreRule::Leave;
}

void Sweep::reverse(const Step& step) {
  std::visit([&](const auto& action) { reverse(action); }, step.action);
}

void Sweep::reverse(const TaskStep& step) {
  const auto [rules, is_new] = rules_.try_emplace(step.program);
  if (is_new) {
    for (Field* field : step.program->fields())
      rules->second.push_back(field != nullptr ? rule_for(*field) : StoreRule::Zero);
  }
  Runnable& runnable = step.program->code().reverse(step.task, rules->second);
  if (runnable.analysed().task.body.instructions.empty()) return;
  launcher_.run(runnable, {.fields = step.program->fields(),
                           .parameters = step.parameters,
                           .locals = step.locals,
                           .local_gradients = step.local_gradients,
                           .range = step.range,
                           .strays = step.strayed,
                           .kept_groups = step.kept_groups});
}

void Sweep::reverse(const HostStep& step) {
  if (!step.passes_gradient) reverse_store(*step.field, step.box, step.component);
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
  if (rule_for(field) == StoreRule::Leave) return;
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

}  // namespace pullback::tape
