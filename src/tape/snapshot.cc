#include "tape/snapshot.h"

#include <algorithm>
#include <ranges>

namespace pullback::tape {
namespace {

// Calls `visit(address, bytes)` for each stretch of the box, always in the same order.
template <class Visit>
void for_each_stretch(const Field& field, Plane plane, const Box& box, const Visit& visit) {
  box.for_each_run(field.layout(), [&](int64_t cell, int64_t count) {
    for (int component = 0; component < field.layout().components(); ++component) {
      visit(field.address(plane, cell, component), count * size_of(field.type()));
    }
  });
}

}  // namespace

bool Snapshot::covers(Field* field, Plane plane, const Box& box) const {
  const auto known = coverage_.find({field, plane});
  return box.empty() ||
         (known != coverage_.end() && (known->second.largest.contains(box) || known->second.boxes.contains(box)));
}

void Snapshot::add(Part part) {
  Coverage& coverage = coverage_[{part.field, part.plane}];
  if (coverage.boxes.empty() || part.box.cells() > coverage.largest.cells()) coverage.largest = part.box;
  coverage.boxes.insert(part.box);
  bytes_ += sizeof(Part) + part.contents.size();
  parts_.push_back(std::move(part));
}

void Snapshot::save(Field& field, Plane plane, const Box& box) {
  if (covers(&field, plane, box)) return;
  std::vector<std::byte> contents;
  contents.reserve(box.cells() * field.layout().components() * size_of(field.type()));
  for_each_stretch(field, plane, box, [&](const std::byte* address, int64_t bytes) {
    contents.insert(contents.end(), address, address + bytes);
  });
  add({&field, plane, box, std::move(contents)});
}

void Snapshot::save_cells_of(const Snapshot& other) {
  for (const Part& part : other.parts_) save(*part.field, part.plane, part.box);
}

void Snapshot::absorb(Snapshot later) {
  for (Part& part : later.parts_) {
    if (!covers(part.field, part.plane, part.box)) add(std::move(part));
  }
}

// Last first, so that where parts overlap the earliest wins.
void Snapshot::restore() const {
  for (const Part& part : std::views::reverse(parts_)) {
    const std::byte* next = part.contents.data();
    for_each_stretch(*part.field, part.plane, part.box, [&](std::byte* address, int64_t bytes) {
      std::copy_n(next, bytes, address);
      next += bytes;
    });
  }
}

}  // namespace pullback::tape
