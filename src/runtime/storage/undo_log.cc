#include "runtime/storage/undo_log.h"

#include <algorithm>
#include <cstring>

namespace pullback::runtime {

void UndoLog::save(Field& field, const Box& box) {
  const int components = field.layout().components();
  box.for_each_run(field.layout(), [&](int64_t cell, int64_t count) {
    const size_t bytes = count * size_of(field.type());
    auto* contents = contents_.allocate<std::byte>(bytes * components);
    for (int component = 0; component < components; ++component) {
      std::memcpy(contents + component * bytes, field.address(Plane::Primal, cell, component), bytes);
    }
    runs_.push_back({&field, static_cast<int32_t>(cell), static_cast<int32_t>(count), contents});
    position_ = runs_.size();
  });
}

size_t UndoLog::cost(const Field& field, const Box& box) {
  const size_t cell_bytes = static_cast<size_t>(field.layout().components()) * size_of(field.type());
  size_t bytes = 0;
  box.for_each_run(field.layout(),
                   [&](int64_t, int64_t count) { bytes += sizeof(Run) + Arena::padded(count * cell_bytes); });
  return bytes;
}

void UndoLog::seek(size_t position) noexcept {
  while (position_ > position) swap(runs_[--position_]);
  while (position_ < position) swap(runs_[position_++]);
}

void UndoLog::swap(const Run& run) noexcept {
  const size_t bytes = static_cast<size_t>(run.count) * size_of(run.field->type());
  for (int component = 0; component < run.field->layout().components(); ++component) {
    std::byte* saved = run.contents + component * bytes;
    std::swap_ranges(saved, saved + bytes, run.field->address(Plane::Primal, run.cell, component));
  }
}

}  // namespace pullback::runtime
