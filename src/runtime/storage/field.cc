#include "runtime/storage/field.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "core/fail.h"
#include "core/parallel.h"
#include "pullback/threads.h"

namespace pullback::runtime {
namespace {

constexpr size_t kMaxSeedsToSearch = 64;

// Calls `visit(first cell)` for each row along the last axis, in the order of the indices.
template <class Visit>
void for_each_row(const compiler::Layout& layout, int axis, int64_t cell, const Visit& visit) {
  if (axis + 1 >= layout.rank()) return visit(cell);
  for (int32_t index = 0; index < layout.axes()[axis].extent; ++index)
    for_each_row(layout, axis + 1, cell + int64_t{index} * layout.axes()[axis].stride, visit);
}

// Between a plane and a dense array.
template <bool kInward, class Byte>
void copy_elements(const Field& field, Plane plane, int only_component, Byte* dense) {
  const compiler::Layout& layout = field.layout();
  const int32_t length = layout.rank() == 0 ? 1 : layout.axes().back().extent;
  const int32_t stride = layout.rank() == 0 ? 1 : layout.axes().back().stride;
  const int64_t components = only_component < 0 ? layout.components() : 1;
  with_element_type(field.type(), [&]<class T>(T) {
    const auto copy = [](Byte* outside, std::byte* inside, size_t bytes) {
      if constexpr (kInward) std::memcpy(inside, outside, bytes);
      if constexpr (!kInward) std::memcpy(outside, inside, bytes);
    };
    for_each_row(layout, 0, 0, [&](int64_t cell) {
      std::byte* row = field.address(plane, cell, std::max(only_component, 0));
      Byte* next = std::exchange(dense, dense + length * components * sizeof(T));
      if (components == 1 && stride == 1) return copy(next, row, length * sizeof(T));
      const int64_t apart = layout.plane();
      for (int64_t i = 0; i < length; ++i) {
        for (int64_t component = 0; component < components; ++component, next += sizeof(T))
          copy(next, row + (component * apart + i * stride) * sizeof(T), sizeof(T));
      }
    });
  });
}

void clear_in_parallel(std::byte* start, size_t bytes) {
  constexpr size_t kChunk = size_t{1} << 20;
  if (bytes <= kChunk) return void(std::memset(start, 0, bytes));
  parallel_for(static_cast<int64_t>((bytes + kChunk - 1) / kChunk), threads_here(), [&](size_t chunk, int) {
    std::memset(start + chunk * kChunk, 0, std::min(kChunk, bytes - chunk * kChunk));
  });
}

}  // namespace

Field::Field(std::string name, Type type, compiler::Layout layout)
    : buffer_{.name = std::move(name), .type = type, .layout = std::move(layout)} {
  allocate(Plane::Primal);
}

Field::Field(std::string name, Type type, compiler::Layout layout, std::shared_ptr<std::byte> memory, bool exclusive)
    : is_array(true),
      buffer_{.name = std::move(name), .type = type, .layout = std::move(layout), .is_borrowed = !exclusive},
      borrowed_{std::move(memory)},
      is_external_(true) {}

void Field::allocate(Plane plane) {
  try {
    memory(plane) = Memory(plane_bytes());
  } catch (const OutOfMemory& error) {
    fail<OutOfMemory>("{} for {}{}, with {} elements of {} x {}", error.what(),
                      plane == Plane::Primal ? "" : "the derivatives of ", name(), layout().cells(),
                      layout().components(), name_of(type()));
  }
}

void Field::add_gradient() {
  if (!is_float(type())) fail("{} is {} but only a float field can have a gradient", name(), name_of(type()));
  if (has_gradient()) return;
  allocate(Plane::Gradient);
  buffer_.has_gradient = true;
}

void Field::borrow_gradient(std::shared_ptr<std::byte> memory) {
  borrowed_[static_cast<int>(Plane::Gradient)] = std::move(memory);
  buffer_.has_gradient = true;
}

void Field::detach(std::span<const Box> boxes) {
  Memory copy(boxes.empty() ? 0 : plane_bytes());
  for (const Box& box : boxes) {
    for_each_stretch(*this, Plane::Primal, box, -1, [&](const std::byte* address, int64_t bytes) {
      std::copy_n(address, bytes, copy.data() + (address - data(Plane::Primal)));
    });
  }
  memory(Plane::Primal) = std::move(copy);
  borrowed_[static_cast<int>(Plane::Primal)].reset();
}

void Field::add_dependant(std::weak_ptr<Dependant> dependant) {
  if (dependants_.size() == dependants_.capacity()) {
    std::erase_if(dependants_, [](const std::weak_ptr<Dependant>& old) { return old.expired(); });
    dependants_.reserve(2 * dependants_.size());
  }
  dependants_.push_back(std::move(dependant));
}

void Field::release_dependants() {
  for (; !dependants_.empty(); dependants_.pop_back()) {
    if (const std::shared_ptr<Dependant> dependant = dependants_.back().lock()) dependant->save(*this);
  }
}

void Field::GradientState::add_seed(const Box& box) {
  if (box.empty()) return;
  Box joined = box;
  for (; !seeds.empty() && seeds.back().waste(joined) == 0; seeds.pop_back()) joined = joined.hull(seeds.back());
  if (seeds.size() < kMaxSeedsToSearch &&
      std::ranges::any_of(seeds, [&](const Box& old) { return old.contains(joined); }))
    return;
  seeds.push_back(joined);
}

void Field::clear_gradient() {
  const GradientState state = std::exchange(gradient_state, {});
  if (state.computed.empty() && state.seeds.empty()) return;
  Box dirty = state.seeds.empty() ? state.computed.boxes().front() : state.seeds.front();
  for (const Box& box : state.computed.boxes()) dirty = dirty.hull(box);
  for (const Box& box : state.seeds) dirty = dirty.hull(box);
  // All the cells from its first to its last, since long stretches are cleared fastest.
  int64_t first = 0;
  int64_t last = 0;
  for (int axis = 0; axis < dirty.rank; ++axis) {
    first += int64_t{dirty.sides[axis].begin} * layout().axes()[axis].stride;
    last += int64_t{dirty.sides[axis].end - 1} * layout().axes()[axis].stride;
  }
  for (int component = 0; component < layout().components(); ++component)
    clear_in_parallel(address(Plane::Gradient, first, component), (last + 1 - first) * size_of(type()));
}

void Field::require_plane(Plane plane) {
  if (plane != Plane::Primal && !has_gradient()) {
    fail("{} has no gradient; create it with needs_grad=True, or call ti.root.lazy_grad() after placing it", name());
  }
  if (plane > Plane::Gradient && data(plane) == nullptr) allocate(plane);
}

int64_t Field::locate(std::span<const int64_t> indices, bool strict) const {
  if (std::cmp_not_equal(indices.size(), layout().rank())) {
    fail<OutOfRange>("{} has {} axes but got {} indices", name(), layout().rank(), indices.size());
  }
  std::array<int64_t, compiler::kMaxAxes> wide{};
  std::array<int32_t, compiler::kMaxAxes> narrow{};
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    constexpr int64_t kFar = int64_t{1} << 62;
    wide[axis] = std::clamp(indices[axis], -kFar, kFar) - layout().axes()[axis].first;
    narrow[axis] = static_cast<int32_t>(std::clamp<int64_t>(wide[axis], INT32_MIN, INT32_MAX));
  }
  const std::optional<int64_t> cell = layout().cell(narrow);
  if (!cell || (strict && !layout().within_axes(narrow))) throw OutOfRange(describe_bad_index(wide));
  return *cell;
}

std::string Field::describe_bad_index(std::span<const int64_t> indices) const {
  std::vector<int64_t> written;
  std::string fault;
  for (const compiler::Layout::Axis& axis : layout().axes()) {
    const int64_t index = indices[written.size()];
    if (fault.empty() && (index < 0 || index >= axis.extent)) {
      fault = fmt::format("axis {} runs from {} to {}", written.size(), axis.first, axis.first + (axis.extent - 1));
    }
    written.push_back(index + axis.first);
  }
  return fmt::format("{}{} is out of range: {}", name(), written, fault);
}

void Field::copy_out(Plane plane, std::byte* target, int component) const {
  copy_elements<false>(*this, plane, component, target);
}

void Field::copy_in(Plane plane, const std::byte* source, int component) {
  copy_elements<true>(*this, plane, component, source);
}

bool is_zero(const std::byte* start, size_t bytes) {
  return bytes == 0 || (start[0] == std::byte{} && std::memcmp(start, start + 1, bytes - 1) == 0);
}

void fill_with_zeros(const Field& field, Plane plane, const Box& box, int component) {
  for_each_stretch(field, plane, box, component,
                   [](std::byte* address, int64_t bytes) { std::fill_n(address, bytes, std::byte{}); });
}

void drain_into(Type type, std::byte* source, std::byte* target, int64_t count) {
  with_element_type(type, [&]<class T>(T) {
    T* from = reinterpret_cast<T*>(source);
    T* to = reinterpret_cast<T*>(target);
    // A thread adds into only part of its copy. Skipping the rest spares the cache lines of both a trip between cores.
    constexpr int64_t kStretch = 256 / sizeof(T);
    static constexpr T kZeros[kStretch] = {};
    for (int64_t start = 0; start < count; start += kStretch) {
      const int64_t end = std::min(count, start + kStretch);
      if (std::memcmp(from + start, kZeros, (end - start) * sizeof(T)) == 0)
        continue;  // NOLINT(bugprone-suspicious-memory-comparison)
      for (int64_t i = start; i < end; ++i) to[i] += from[i];
      std::fill(from + start, from + end, T{});
    }
  });
}

}  // namespace pullback::runtime
