#include "runtime/tape/deferred.h"

#include <algorithm>
#include <utility>

#include "core/scope_exit.h"

namespace pullback::runtime {
namespace {

using Contents = MemorySpace::Contents;

void take_memory(Field& array) {
  array.memory() = {};
  if (array.has_gradient()) array.gradient().memory() = {};
}

}  // namespace

std::shared_ptr<DeferredTape> DeferredTape::make(std::shared_ptr<Tape> tape) {
  auto deferred = std::make_shared<DeferredTape>();
  deferred->has_partners_ = std::ranges::any_of(
      tape->steps(), [](const Step& step) { return std::holds_alternative<PartnerStep>(step.action); });
  deferred->tape_ = std::move(tape);
  for (const auto& [field, history] : deferred->tape_->histories()) {
    if (field->is_external() || field->only_gains) continue;
    if (deferred->has_partners_) {
      // A partner may be the first to change the field, and by then the backward pass has wound it back.
      deferred->save(*field);
    } else if (!deferred->wanted_cells(*field).empty()) {
      field->add_dependant(deferred);
    }
  }
  return deferred;
}

std::vector<Box> DeferredTape::wanted_cells(Field& field) const {
  if (field.is_external() && has_partners_) return {Box::whole(field.layout())};
  const History& history = tape_->histories().at(&field);
  // Steps that run again from a checkpoint read more than their reverses do.
  const std::span<const Box> read = tape_->has_checkpoints() ? history.touched.boxes() : history.needed.boxes();
  std::vector<Box> boxes(read.begin(), read.end());
  std::ranges::copy(history.seen_by_partners.boxes(), std::back_inserter(boxes));
  return boxes;
}

void DeferredTape::save(Field& field) {
  for (const Box& box : wanted_cells(field)) saved_.save(field, box);
}

void DeferredTape::let_go_of_arrays(ArrayCopies& copies) {
  for (const std::shared_ptr<Field>& field : tape_->fields()) {
    if (!field->is_external()) continue;
    std::vector<CellCopy>& cells = arrays_[field.get()];
    for (const Box& box : wanted_cells(*field)) cells.push_back(take_copy(copies, *field, box));
    take_memory(*field);
  }
}

// Only the pages that are touched cost anything, so a step on one row of a long table stays cheap.
void DeferredTape::restore_array(Field& array, const std::vector<CellCopy>& cells) const {
  const Box whole = Box::whole(array.layout());
  const History& history = tape_->histories().at(&array);
  const bool may_change = has_partners_ || (tape_->has_checkpoints() && !history.written.empty());
  if (const auto all = std::ranges::find(cells, whole, &CellCopy::box); all != cells.end() && !may_change) {
    array.memory() = all->contents;
  } else if (!cells.empty()) {
    array.memory() = array.allocate_alike(Contents::Sparse);
    for (const CellCopy& copy : cells) copy.put_in(array, array.memory());
  }
  if (!array.has_gradient() || array.gradient().data() != nullptr) return;
  Field& gradient = array.gradient();
  gradient.memory() = gradient.allocate_alike(Contents::Sparse);
  for (const Box& box : has_partners_ ? std::span(&whole, 1) : history.touched.boxes())
    gradient.space().fill(gradient.region(box));
}

void DeferredTape::reverse(Launcher& launcher, Adjoints& adjoints, NumberAdjoints* numbers) {
  const ScopeExit let_go([&] {
    for (const auto& [array, cells] : arrays_) take_memory(*array);
  });
  for (const auto& [array, cells] : arrays_) restore_array(*array, cells);
  std::vector<std::tuple<Field*, Block*, Field::GradientState>> swapped;
  for (const std::shared_ptr<Field>& field : tape_->fields()) {
    if (has_partners_) field->prepare_to_change();
    if (!field->has_gradient() || field->is_external()) continue;
    Block& plane = adjoints[field];
    if (plane.size == 0) plane = field->gradient().allocate_alike(Contents::Zeros);
    swapped.emplace_back(field.get(), &plane, Field::GradientState{});
  }
  const auto swap_gradients = [&] {
    for (auto& [field, plane, state] : swapped) {
      field->gradient().fit(*plane);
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
