#include "runtime/tape/late_inputs.h"

#include <algorithm>
#include <limits>

namespace pullback::runtime {
namespace {

constexpr size_t kNever = std::numeric_limits<size_t>::max();

template <class Visit>
void for_each_cell(const compiler::Layout& layout, const Box& box, const Visit& visit, int axis = 0, int64_t cell = 0) {
  if (axis == box.rank) return visit(cell);
  for (int32_t index = box.sides[axis].begin; index < box.sides[axis].end; ++index)
    for_each_cell(layout, box, visit, axis + 1, cell + int64_t{index} * layout.axes()[axis].stride);
}

}  // namespace

void LateInputs::Input::touch(const Field& field, const Box& box, size_t step) {
  if (untouched == 0 || (std::exchange(latest, box) == box && box.rank != 0)) return;
  for_each_cell(field.layout(), box, [&](int64_t cell) {
    if (first_touch[cell] != kNever) return;
    first_touch[cell] = last_first_touch = step;
    --untouched;
  });
}

LateInputs::LateInputs(const Steps& steps, const std::vector<Field*>& fields, Mover* mover) : mover_(mover) {
  for (Field* field : fields) {
    const int64_t cells = field->layout().cells();
    inputs_[field] = {.first_touch = std::vector(cells, kNever), .untouched = cells};
  }
  const auto is_open = [&](Field* field) { return inputs_.contains(field) && inputs_.at(field).untouched != 0; };
  for (size_t number = 0; !fields.empty() && number < steps.size(); ++number) {
    const auto* task = std::get_if<TaskStep>(&steps[number].action);
    if (task == nullptr || std::ranges::none_of(task->program->fields(), is_open)) continue;
    Flows& flows = task->program->code().flows(task->task);
    flows.find_boxes(task->parameters, task->range);
    for (const compiler::Access& access : flows.accesses()) {
      Field* field = task->program->fields()[access.place().buffer];
      if (access.place().plane == Plane::Primal && is_open(field) && flows.fills_box(access))
        inputs_.at(field).touch(*field, flows.box_of(access), number);
    }
  }
}

void LateInputs::note(const HostStep& write, size_t step) {
  const auto found = inputs_.find(write.field);
  if (found == inputs_.end()) return;
  Input& input = found->second;
  if (input.untouched == 0 && input.last_first_touch < step) return;
  Field& gradient = write.field->gradient();
  const compiler::Layout& layout = gradient.layout();
  const std::vector<double> all = write.box.cells() > 1 ? gradient.numbers() : std::vector<double>();
  for_each_cell(layout, write.box, [&](int64_t cell) {
    for (int component = 0; input.first_touch[cell] > step && component < layout.components(); ++component) {
      if (write.component >= 0 && component != write.component) continue;
      const double value = all.empty() ? gradient.read(cell, component).as_double(gradient.type())
                                       : all[component * layout.plane() + cell];
      // A gradient of zero may still have a derivative.
      if (value == 0 && (mover_ == nullptr || input.gradients.contains({cell, component}))) continue;
      input.gradients[{cell, component}] = {
          Scalar::of_float(gradient.type(), value),
          mover_ != nullptr ? mover_->save(gradient, Box::of_cell(layout, cell)) : nullptr};
    }
  });
}

void LateInputs::finish() {
  for (const auto& [field, input] : inputs_) {
    if (input.gradients.empty()) continue;
    const std::vector<double> earlier = field->gradient().numbers();
    for (const auto& [element, kept] : input.gradients) {
      const auto [cell, component] = element;
      if (earlier[component * field->layout().plane() + cell] != 0) continue;
      if (kept.copy) {
        mover_->apply(BulkOp::Drain, field->gradient(), Box::of_cell(field->layout(), cell), kept.copy.get(), component,
                      0);
      } else {
        field->gradient().write(cell, component, kept.value);
      }
    }
  }
}

}  // namespace pullback::runtime
