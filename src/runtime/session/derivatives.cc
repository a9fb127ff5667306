#include "runtime/session/derivatives.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "core/scope_exit.h"

namespace pullback::runtime {

void Derivatives::exchange(Field& field, Hidden& hidden) {
  hidden.gradient = field.exchange(Plane::Gradient, std::move(hidden.gradient));
  std::swap(field.gradient_state, hidden.state);
}

// The new gradient begins as the old one was. Of another library's array only the seeds are known to be meant.
void Derivatives::hide(OpenTape& tape, const std::shared_ptr<Field>& field) {
  if (tape.hidden.contains(field)) return;
  Field& own = field->require(Plane::Gradient);
  if (tape.outer != nullptr) workshop_.make_state(own);
  Hidden fresh{field->make_alike(field->name() + ".grad"), field->gradient_state};
  Field& shown = workshop_.make_state(*fresh.gradient);
  fresh.state.is_inner = true;
  if (field->is_external()) fresh.state.computed = {};
  for (const Box& box : fresh.state.computed.boxes()) apply(tape.outer, BulkOp::Save, own, box, &shown);
  for (const Box& box : fresh.state.seeds) apply(tape.outer, BulkOp::Save, own, box, &shown);
  for (const Box& box : std::exchange(field->gradient_state.seeds, {}))
    apply(tape.outer, BulkOp::Fill, own, box, nullptr);
  if (left_behind_.erase(field) != 0 && tape.is_deferred && !fresh.state.computed.empty()) {
    cuts_.set(
        fresh.gradient, Plane::Primal, Box::whole(field->layout()), -1,
        std::make_shared<const std::string>(fmt::format(
            "the result depends on what an earlier differentiable call left in {0}.grad, through which no gradient "
            "can flow back; work it out again in this call, or return {0}.grad.to_torch() and pass that in",
            field->name())));
  }
  exchange(*field, tape.hidden[field] = std::move(fresh));
}

void Derivatives::keep_inner(Field& field, Hidden& hidden) {
  apply(nullptr, BulkOp::Save, field.gradient(), Box::whole(field.layout()), &workshop_.make_state(*hidden.gradient));
  hidden.state = field.gradient_state;
  hidden.state.is_inner = false;
  hidden.state.computed.add(Box::whole(field.layout()));
  std::erase_if(left_behind_, [](const std::weak_ptr<Field>& each) { return each.expired(); });
  left_behind_.insert(field.weak_from_this());
}

// An update of what an inner derivative left is part of its result. So is the clearing for the next one.
void Derivatives::take_seeds(const OpenTape& tape, Field& field, Hidden& hidden) {
  Field::GradientState& shown = field.gradient_state;
  if (hidden.is_used) {
    for (const Box& box : shown.mixed.boxes()) shown.use_seeds(box);
  } else {
    hidden.state.mixed = shown.mixed;
    hidden.state.mixed_by = shown.mixed_by;
  }
  for (const Box& box : shown.seeds) {
    if (hidden.is_used && tape.outer == nullptr && !field.space().differs(field.gradient().region(box), {})) continue;
    apply(tape.outer, BulkOp::Save, field.gradient(), box, hidden.gradient.get());
    hidden.state.add_seed(box);
  }
}

void Derivatives::close_tape() {
  OpenTape tape = std::move(tapes_.back());
  tapes_.pop_back();
  const ScopeExit bring_back([&] {
    for (auto& [field, hidden] : tape.hidden) exchange(*field, hidden);
  });
  for (auto& [field, hidden] : tape.hidden) {
    const bool is_cut = cuts_.find(field->gradient(), Plane::Primal, Box::whole(field->layout())) != nullptr;
    const bool stays = tape.is_deferred && (hidden.is_used || is_cut) && !field->is_internal() && !field->is_external();
    stays ? keep_inner(*field, hidden) : take_seeds(tape, *field, hidden);
  }
}

void Derivatives::release_external() {
  auto& all = tapes_.back().hidden;
  for (auto& [field, hidden] : all) {
    if (field->is_external()) exchange(*field, hidden);
  }
  std::erase_if(all, [](const auto& entry) { return entry.first->is_external(); });
}

void Derivatives::set_aside(bool is_aside) {
  const auto exchange_all = [](OpenTape& tape) {
    for (auto& [field, hidden] : tape.hidden) exchange(*field, hidden);
  };
  if (is_aside) std::ranges::for_each(std::views::reverse(tapes_), exchange_all);
  if (!is_aside) std::ranges::for_each(tapes_, exchange_all);
}

int Derivatives::open_forward_mode() {
  shown_duals_ = forward_modes_++;
  if (std::ssize(inner_duals_) < shown_duals_) inner_duals_.emplace_back();
  return shown_duals_;
}

void Derivatives::close_forward_mode() {
  shown_duals_ = --forward_modes_;
  inner_duals_.resize(shown_duals_);
}

Field* Derivatives::find_dual(Field& field, int duals) {
  if (duals == 0) return field.find(Plane::Dual);
  const auto known = inner_duals_[duals - 1].find(field.weak_from_this());
  return known != inner_duals_[duals - 1].end() ? known->second.get() : nullptr;
}

Field& Derivatives::state(Field& field, Plane plane, int duals) {
  Field& own = field.require(plane);
  if (plane == Plane::Dual && duals != 0) {
    std::shared_ptr<Field>& dual = inner_duals_[duals - 1][field.weak_from_this()];
    if (!dual) dual = field.make_alike(field.name() + ".dual");
    return workshop_.make_state(*dual);
  }
  if (plane != Plane::Gradient || field.is_external()) return workshop_.make_state(own);
  hide(field);
  return workshop_.make_state(field.gradient());
}

void Derivatives::hide(Field& field) {
  const std::shared_ptr<Field> share = field.shared_from_this();
  if (tapes_.empty() || tapes_.back().hidden.contains(share)) return;
  for (OpenTape& tape : tapes_) hide(tape, share);
}

Field& Derivatives::inner_gradient(Field& field, bool by_hand) {
  // What a reverse leaves in another library's array is for that library to see.
  if (by_hand && field.is_external()) return state(field, Plane::Gradient, 0);
  hide(field);
  Field& gradient = state(field, Plane::Gradient, 0);
  if (tapes_.empty()) return gradient;
  Hidden& hidden = tapes_.back().hidden.at(field.shared_from_this());
  hidden.is_used = true;
  hidden.by_hand = hidden.by_hand || by_hand;
  return gradient;
}

Field* Derivatives::find_state(Field& field, Plane plane) {
  const bool is_inner_dual = plane == Plane::Dual && shown_duals_ != 0;
  return is_inner_dual || field.require(plane).is_internal() ? &state(field, plane, shown_duals_) : nullptr;
}

void Derivatives::note_read(Field& field, const Box& box) {
  if (!hides_any()) return;
  const auto hidden = tapes_.back().hidden.find(field.shared_from_this());
  if (hidden == tapes_.back().hidden.end() || !hidden->second.is_used) return;
  field.gradient_state.use_seeds(box);
  field.gradient_state.computed.add(box);
}

void Derivatives::clear_gradient(Field& field, Mover* top, bool keeps_seeds) {
  if (field.gradient_state.computed.empty() && field.gradient_state.seeds.empty()) return;
  if (!field.gradient().is_internal() && (!keeps_seeds || tapes_.empty())) return field.clear_gradient();
  Field& gradient = state(field, Plane::Gradient, 0);
  if (!tapes_.empty() && tapes_.back().hidden.contains(field.shared_from_this())) {
    Hidden& hidden = tapes_.back().hidden.at(field.shared_from_this());
    if (keeps_seeds) take_seeds(tapes_.back(), field, hidden);
    if (std::exchange(hidden.by_hand, false)) field.gradient_state.computed.add(Box::whole(field.layout()));
  }
  if (const std::optional<Box> dirty = field.gradient_state.clear())
    apply(top, BulkOp::Fill, gradient, *dirty, nullptr);
}

}  // namespace pullback::runtime
