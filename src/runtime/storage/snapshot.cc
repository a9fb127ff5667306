#include "runtime/storage/snapshot.h"

#include <algorithm>
#include <ranges>

#include "core/scope_exit.h"

namespace pullback::runtime {

namespace {

size_t bytes_in(const Field& field, const Box& box) {
  return box.cells() * field.layout().components() * size_of(field.type());
}

}  // namespace

bool Snapshot::covers(Field* field, const Box& box) const {
  const auto known = coverage_.find(field);
  return box.empty() || (known != coverage_.end() && (field->is_resizable() || known->second.largest.contains(box) ||
                                                      known->second.boxes.contains(box)));
}

void Snapshot::add(Part part) {
  Coverage& coverage = coverage_[part.field];
  if (coverage.boxes.empty() || part.box.cells() > coverage.largest.cells()) coverage.largest = part.box;
  coverage.boxes.insert(part.box);
  coverage.pin = part.field->pin();
  coverage.bytes += sizeof(Part) + bytes_in(*part.field, part.box);
  bytes_ += sizeof(Part) + bytes_in(*part.field, part.box);
  parts_.push_back(std::move(part));
}

Snapshot::Part Snapshot::copy_of(Field& field, const Box& box) const {
  if (mover_ != nullptr) return {&field, box, mover_->save(field, box)};
  Part part{&field, box, field.space().allocate(bytes_in(field, box), MemorySpace::Contents::Unset).memory};
  field.space().apply(BulkOp::Save, field.region(box), Counterpart::packed(part.bytes()));
  return part;
}

void Snapshot::put_back(const Part& part) const {
  if (part.field->is_resizable()) {
    Box added = Box::whole(part.field->layout());
    added.sides[0].begin = part.box.sides[0].end;
    if (!added.empty()) apply(mover_, BulkOp::Fill, *part.field, added, nullptr);
  }
  if (mover_ != nullptr)
    return mover_->apply(BulkOp::Restore, *part.field, part.box, *static_cast<Field*>(part.contents.get()));
  part.field->space().apply(BulkOp::Restore, part.field->region(part.box), Counterpart::packed(part.bytes()));
}

void Snapshot::save(Field& field, const Box& box) {
  if (covers(&field, box)) return;
  const Box whole = Box::whole(field.layout());
  add(copy_of(field, field.is_resizable() ? whole : box));
  if (coverage_.at(&field).bytes <= sizeof(Part) + bytes_in(field, whole)) return;

  // Many small or overlapping parts now outweigh their field, so one copy of it takes their place.
  const auto is_of_field = [&](const Part& part) { return part.field == &field; };
  const Part present = copy_of(field, whole);
  const ScopeExit return_to_present([&] { put_back(present); });
  for (const Part& part : std::views::reverse(parts_) | std::views::filter(is_of_field)) put_back(part);
  Part merged = copy_of(field, whole);
  std::erase_if(parts_, is_of_field);
  bytes_ -= coverage_.extract(&field).mapped().bytes;
  add(std::move(merged));
}

bool Snapshot::operator==(const Snapshot& other) const {
  // Equal values need not have equal derivatives.
  return mover_ == nullptr && other.mover_ == nullptr &&
         std::ranges::equal(parts_, other.parts_, [](const Part& a, const Part& b) {
           return a.field == b.field && a.box == b.box &&
                  !a.field->space().differs(
                      {a.bytes(), a.field->type(), a.box.cells() * a.field->layout().components()},
                      Counterpart::packed(b.bytes()));
         });
}

void Snapshot::save_cells_of(const Snapshot& other) {
  for (const Part& part : other.parts_) save(*part.field, part.box);
}

void Snapshot::absorb(Snapshot later) {
  for (Part& part : later.parts_) {
    if (!covers(part.field, part.box)) add(std::move(part));
  }
}

// Last first, so that where parts overlap the earliest wins.
void Snapshot::restore() const {
  for (const Part& part : std::views::reverse(parts_)) put_back(part);
}

}  // namespace pullback::runtime
