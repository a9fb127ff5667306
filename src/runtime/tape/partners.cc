#include "runtime/tape/partners.h"

#include <algorithm>

#include "core/fail.h"

namespace pullback::runtime {

Touch touch_of(const Footprint& footprint) {
  const compiler::Instruction& access = *footprint.example;
  if (access.op == compiler::Op::Store) return Touch::Stores;
  return access.results.empty() ? Touch::Adds : Touch::Reads;
}

void CallState::note(Field& field, const Box& box, Touch touch, Shield shield) {
  if (box.empty() || (shield != Shield::Replaced && touch != Touch::Stores)) return;
  Use& use = uses_[&field];
  if (touch == Touch::Stores) use.reset.add(box);
  if (shield != Shield::Replaced) return;
  use.touched.add(box);
  use.is_read = use.is_read || touch == Touch::Reads;
  use.has_history = use.has_history || !use.reset.contains(box);
}

void CallState::end_call(const std::function<void(Field&, const Box&)>& keep) {
  for (const auto& [field, use] : std::exchange(uses_, {})) {
    // A single element takes less room than the record of the step that overwrites it.
    if (!(use.is_read && use.has_history) && field->layout().cells() != 1) continue;
    for (const Box& box : use.touched.boxes()) keep(*field, box);
  }
}

void LostCells::pass(const Step& step) {
  const auto overwrite = [&](const Field& field, const Box& box) {
    const auto saved = std::ranges::find_if(step.overwrites, [&](const Overwrite& each) {
      return each.field == &field && each.need == kByReverse && each.box.contains(box);
    });
    if (saved == step.overwrites.end()) return lost_[&field].add(box);
    if (!saved->on_demand) lost_[&field].remove_within(box);
  };
  if (const auto* host = std::get_if<HostStep>(&step.action)) {
    overwrite(*host->field, host->box);
  } else if (const auto* task = std::get_if<TaskStep>(&step.action)) {
    task->for_each_footprint([&](Field& field, const Footprint& footprint, const Box& box) {
      if (footprint.writes) overwrite(field, box);
    });
  } else if (const auto* operation = std::get_if<std::shared_ptr<const Operation>>(&step.action)) {
    for (const std::shared_ptr<Field>& output : (*operation)->outputs) overwrite(*output, Box::whole(output->layout()));
  }
}

void LostCells::check(Field& field, const Box& box, Touch touch, const std::string& call, const std::string& reader) {
  const auto lost = lost_.find(&field);
  if (lost == lost_.end() || touch == Touch::Adds) return;
  if (touch == Touch::Stores) return reset_[&field].add(box);
  for (const Box& each : lost->second.boxes()) {
    if (!each.meets(box) || reset_[&field].contains(each.intersection(box))) continue;
    fail<GradientError>(
        "the custom gradient of {0} reads {1} in {2}, but later steps have overwritten what {0} left there. The tape "
        "saves only fields that the call reads before it resets them; have the gradient work {1} out again, or index "
        "it by step.",
        call, field.name(), reader);
  }
}

}  // namespace pullback::runtime
