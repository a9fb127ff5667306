#include "tape/field.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "core/fail.h"
#include "core/parallel.h"
#include "pullback/threads.h"

namespace pullback::tape {
namespace {

constexpr size_t kMostSeedsToSearch = 64;

// Calls `visit(element in a dense array, element in the field)` for all of them.
template <class Visit>
void pair_elements(const compiler::Layout& layout, size_t axis, int64_t& dense, int64_t cell, const Visit& visit) {
  const bool last = axis + 1 >= layout.axes().size();
  const auto [first, extent, stride] = layout.rank() == 0 ? compiler::Layout::Axis{0, 1, 0} : layout.axes()[axis];
  for (int32_t index = 0; index < extent; ++index, cell += stride) {
    if (!last) {
      pair_elements(layout, axis + 1, dense, cell, visit);
      continue;
    }
    for (int component = 0; component < layout.components(); ++component)
      visit(dense++, component * layout.plane() + cell);
  }
}

template <class Copy>
void copy_elements(const Field& field, const Copy& copy) {
  with_element_type(field.type(), [&]<class T>(T) {
    int64_t dense = 0;
    pair_elements(field.layout(), 0, dense, 0,
                  [&](int64_t outside, int64_t inside) { copy(outside * sizeof(T), inside * sizeof(T), sizeof(T)); });
  });
}

}  // namespace

Field::Field(std::string name, Type type, compiler::Layout layout)
    : buffer_{.name = std::move(name), .type = type, .layout = std::move(layout)} {
  memory(Plane::Primal) = Memory(plane_bytes());
}

Field::Field(std::string name, Type type, compiler::Layout layout, std::shared_ptr<std::byte> memory)
    : buffer_{.name = std::move(name), .type = type, .layout = std::move(layout), .is_borrowed = true},
      borrowed_(std::move(memory)) {}

void Field::add_gradient() {
  if (borrowed_) fail("{} is borrowed memory, which cannot have a gradient; copy it into a field", name());
  if (!is_float(type())) fail("{} is {} but only a float field can have a gradient", name(), name_of(type()));
  if (has_gradient()) return;
  memory(Plane::Gradient) = Memory(plane_bytes());
  buffer_.has_gradient = true;
}

void Field::GradientState::add_seed(const Box& box) {
  if (box.empty()) return;
  Box joined = box;
  for (; !seeds.empty() && seeds.back().waste(joined) == 0; seeds.pop_back()) joined = joined.hull(seeds.back());
  if (seeds.size() < kMostSeedsToSearch &&
      std::ranges::any_of(seeds, [&](const Box& old) { return old.contains(joined); }))
    return;
  seeds.push_back(joined);
}

void Field::clear_gradient() {
  if (const GradientState state = std::exchange(gradient_state, {}); !state.computed && state.seeds.empty()) return;
  constexpr size_t kChunk = size_t{1} << 20;
  const Memory& gradient = memory(Plane::Gradient);
  parallel_for(static_cast<int64_t>((gradient.size() + kChunk - 1) / kChunk), thread_count(), [&](size_t chunk, int) {
    std::memset(gradient.data() + chunk * kChunk, 0, std::min(kChunk, gradient.size() - chunk * kChunk));
  });
}

void Field::require_plane(Plane plane) {
  if (plane != Plane::Primal && !has_gradient()) {
    fail("{} has no gradient; create it with needs_grad=True, or call ti.root.lazy_grad() after placing it", name());
  }
  if (plane == Plane::Dual && data(plane) == nullptr) memory(plane) = Memory(plane_bytes());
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

void Field::copy_out(Plane plane, std::byte* target) const {
  const std::byte* source = address(plane, 0, 0);
  copy_elements(
      *this, [&](size_t outside, size_t inside, size_t size) { std::memcpy(target + outside, source + inside, size); });
}

void Field::copy_in(Plane plane, const std::byte* source) {
  std::byte* target = address(plane, 0, 0);
  copy_elements(
      *this, [&](size_t outside, size_t inside, size_t size) { std::memcpy(target + inside, source + outside, size); });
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

}  // namespace pullback::tape
