#include "runtime/tape/deferred.h"

#include <algorithm>
#include <utility>

#include "core/scope_exit.h"

namespace pullback::runtime {
namespace {

std::vector<Box> wanted_cells(const History& history) {
  std::vector<Box> boxes(history.needed.boxes().begin(), history.needed.boxes().end());
  std::ranges::copy(history.seen_by_partners.boxes(), std::back_inserter(boxes));
  return boxes;
}

}  // namespace

std::shared_ptr<DeferredTape> DeferredTape::make(std::shared_ptr<Tape> tape) {
  auto deferred = std::make_shared<DeferredTape>();
  deferred->has_partners_ = std::ranges::any_of(
      tape->steps(), [](const Step& step) { return std::holds_alternative<PartnerStep>(step.action); });
  deferred->tape_ = std::move(tape);
  for (const auto& [field, history] : deferred->tape_->histories()) {
    const std::vector<Box> boxes = wanted_cells(history);
    if (field->is_external()) {
      field->detach(deferred->has_partners_ ? std::vector{Box::whole(field->layout())} : boxes);
    } else if (deferred->has_partners_) {
      // A partner may be the first to change the field, and by then the backward pass has wound it back.
      deferred->save(*field);
    } else if (!boxes.empty()) {
      field->add_dependant(deferred);
    }
  }
  return deferred;
}

void DeferredTape::save(Field& field) {
  for (const Box& box : wanted_cells(tape_->histories().at(&field))) saved_.save(field, box);
}

void DeferredTape::reverse(Launcher& launcher, Adjoints& adjoints, NumberAdjoints* numbers) {
  std::vector<std::tuple<Field*, Block*, Field::GradientState>> swapped;
  for (const std::shared_ptr<Field>& field : tape_->fields()) {
    if (has_partners_) field->prepare_to_change();
    if (!field->has_gradient() || field->is_external()) continue;
    Block& plane = adjoints[field];
    if (plane.size == 0) plane = field->allocate_alike(MemorySpace::Contents::Zeros);
    swapped.emplace_back(field.get(), &plane, Field::GradientState{});
  }
  const auto swap_gradients = [&] {
    for (auto& [field, plane, state] : swapped) {
      std::swap(field->gradient().memory(), *plane);
      std::swap(field->gradient_state, state);
    }
  };
  Snapshot present;
  present.save_cells_of(saved_);
  saved_.restore();
  swap_gradients();
  const ScopeExit put_back([&] {
    swap_gradients();
    present.restore();
  });
  tape_->backward(launcher, numbers);
}

}  // namespace pullback::runtime
