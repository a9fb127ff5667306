#include "runtime/tape/seeds.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/fail.h"

namespace pullback::runtime {

bool has_seed(const std::shared_ptr<Field>& field) {
  return std::ranges::any_of(field->gradient_state.seeds,
                             [&](const Box& box) { return field->space().differs(field->gradient().region(box), {}); });
}

void note_mixed_seeds(Field& field, const Box& box, bool replaces, const std::function<std::string()>& describe) {
  Field::GradientState& state = field.gradient_state;
  if (replaces) return state.mixed.remove_within(box);
  if (!state.computed.meets(box) || state.mixed.contains(box) ||
      (!state.is_inner && !field.space().differs(field.gradient().region(box), {})))
    return;
  if (state.mixed.empty()) state.mixed_by = describe();
  state.mixed.add(box);
}

void note_mixed_seeds(const Program& program, size_t task, std::span<const Scalar> parameters) {
  const auto was_computed = [](const Field* field) {
    return field != nullptr && !field->gradient_state.computed.empty();
  };
  if (std::ranges::none_of(program.fields(), was_computed)) return;
  KernelCode& code = program.code();
  const auto is_local = [](const compiler::Task::Axis& axis) {
    return axis.begin.kind == compiler::Bound::Kind::Local || axis.end.kind == compiler::Bound::Kind::Local;
  };
  const bool is_bounded = std::ranges::none_of(code.kernel().tasks[task].axes, is_local);
  Flows& flows = code.flows(task);
  std::vector<bool> is_update(flows.accesses().size());
  for (const compiler::Access& access : flows.accesses()) {
    if (access.place().plane != Plane::Gradient) continue;
    if (!access.writes()) {
      for (const int write : flows.uses_of(access))
        is_update[write] = is_update[write] || flows.accesses()[write].place().array() == access.place().array();
      continue;
    }
    Field& field = *program.fields()[access.place().buffer];
    if (is_bounded) flows.find_boxes(parameters, code.range_of(task, parameters, field.space(), nullptr));
    const bool replaces = is_bounded && access.instruction->op == compiler::Op::Store && !is_update[access.number] &&
                          flows.fills_box(access);
    note_mixed_seeds(field, is_bounded ? flows.box_of(access) : Box::whole(field.layout()), replaces, [&] {
      return fmt::format("kernel {}:\n{}", code.signature().name,
                         code.signature().positions[access.instruction->position].to_string());
    });
  }
}

// The gradient of a field that the tape does not compute goes no further, so there the mixture does no harm.
void refuse_mixed_seeds(const Tape& tape) {
  for (const auto& [field, history] : tape.histories()) {
    if (field->gradient_state.mixed.empty() || !history.is_computed || field == tape.loss().get()) continue;
    fail<GradientError>(
        "{0}.grad holds seeds that are mixed with what an earlier backward pass left there, which this tape would "
        "carry "
        "back a second time. Clear {0}.grad before seeding it. It was updated, or written under a branch or at an "
        "index "
        "from data, by {1}",
        field->name(), field->gradient_state.mixed_by);
  }
}

EarlierGradients::EarlierGradients(const std::set<std::shared_ptr<Field>>& fields, const Field& loss, Mover* mover)
    : mover_(mover) {
  for (const std::shared_ptr<Field>& field : fields) {
    if (field.get() == &loss || field->gradient_state.computed.empty()) continue;
    earlier_.emplace_back(field, mover != nullptr ? mover->borrow(*field, Box::whole(field->layout()))
                                                  : field->make_alike(field->name() + ".grad"));
  }
  for (const auto& [field, earlier] : earlier_) {
    Field& gradient = field->gradient();
    const Box whole = Box::whole(field->layout());
    if (mover != nullptr || field->is_external()) {
      apply(mover, BulkOp::Save, gradient, whole, earlier.get());
      apply(mover, BulkOp::Fill, gradient, whole, nullptr);
    } else {
      std::swap(gradient.memory(), earlier->memory());
    }
    for (const Box& box : field->gradient_state.seeds) apply(mover, BulkOp::Drain, gradient, box, earlier.get());
  }
}

EarlierGradients::~EarlierGradients() {
  for (const auto& [field, earlier] : earlier_)
    apply(mover_, BulkOp::Drain, field->gradient(), Box::whole(field->layout()), earlier.get());
}

}  // namespace pullback::runtime
