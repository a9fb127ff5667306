#include "runtime/storage/field.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "core/fail.h"
#include "runtime/storage/host_space.h"

namespace pullback::runtime {
namespace {

using Contents = MemorySpace::Contents;

constexpr size_t kMaxSeedsToSearch = 64;

// Calls `visit(first cell)` for each row along the last axis, in the order of the indices.
template <class Visit>
void for_each_row(const compiler::Layout& layout, int axis, int64_t cell, const Visit& visit) {
  if (axis + 1 >= layout.rank()) return visit(cell);
  for (int32_t index = 0; index < layout.axes()[axis].extent; ++index)
    for_each_row(layout, axis + 1, cell + int64_t{index} * layout.axes()[axis].stride, visit);
}

// Between a dense array and that many `components` of a field, both on the host.
template <bool kInward, class Byte>
void copy_elements(const Field& field, std::byte* planes, int64_t components, Byte* dense) {
  const compiler::Layout& layout = field.layout();
  const int32_t length = layout.rank() == 0 ? 1 : layout.axes().back().extent;
  const int32_t stride = layout.rank() == 0 ? 1 : layout.axes().back().stride;
  with_element_type(field.type(), [&]<class T>(T) {
    const auto copy = [](Byte* outside, std::byte* inside, size_t bytes) {
      if constexpr (kInward) std::memcpy(inside, outside, bytes);
      if constexpr (!kInward) std::memcpy(outside, inside, bytes);
    };
    for_each_row(layout, 0, 0, [&](int64_t cell) {
      std::byte* row = planes + cell * sizeof(T);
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

}  // namespace

Field::Field(std::string name, Type type, compiler::Layout layout, std::shared_ptr<MemorySpace> space)
    : buffer_(std::make_shared<compiler::Buffer>(
          compiler::Buffer{.name = std::move(name), .type = type, .layout = std::move(layout)})),
      space_(std::move(space)) {
  try {
    memory_ = allocate_alike(Contents::Zeros);
  } catch (const OutOfMemory& error) {
    fail<OutOfMemory>("{} for {}, with {} elements of {} x {}", error.what(), buffer_->name, buffer_->layout.cells(),
                      buffer_->layout.components(), name_of(type));
  }
}

Field::Field(std::string name, Type type, compiler::Layout layout, std::shared_ptr<MemorySpace> space,
             std::shared_ptr<std::byte> memory, bool exclusive)
    : buffer_(std::make_shared<compiler::Buffer>(compiler::Buffer{
          .name = std::move(name), .type = type, .layout = std::move(layout), .is_borrowed = !exclusive})),
      space_(std::move(space)),
      memory_{std::move(memory), bytes(), /*is_borrowed=*/true},
      is_external_(true) {}

std::shared_ptr<Field> Field::make_alike(std::string name) const {
  auto alike = std::make_shared<Field>(std::move(name), working_type(type()), layout(), space_);
  if (!family_) return alike;
  std::erase_if(family_->members, [](const std::weak_ptr<Field>& member) { return member.expired(); });
  family_->members.push_back(alike);
  alike->family_ = family_;
  return alike;
}

void Field::make_resizable() { family_ = std::make_shared<Family>(Family{.members = {weak_from_this()}}); }

void Field::resize(std::span<Field* const> fields, int32_t extent) {
  struct Change {
    std::shared_ptr<Field> field;
    compiler::Layout layout;
    Block memory;
  };
  std::vector<Change> changes;
  for (const Field* field : fields) {
    std::vector<compiler::Layout::Axis> axes = field->layout().axes();
    axes.front().extent = extent;
    const compiler::Layout layout(std::move(axes), 1);
    for (const std::weak_ptr<Field>& weak : field->family_->members) {
      const std::shared_ptr<Field> member = weak.lock();
      if (!member) continue;
      try {
        changes.push_back(
            {member, layout, member->space_->allocate(layout.cells() * size_of(member->type()), Contents::Zeros)});
      } catch (const OutOfMemory& error) {
        fail<OutOfMemory>("{} for {} blocks of {}", error.what(), extent, member->name());
      }
    }
  }
  for (auto& [field, layout, memory] : changes) {
    const int64_t kept = std::min(layout.cells(), field->layout().cells());
    field->space_->apply(BulkOp::Save, field->run_at(0, kept), Counterpart::packed(memory.data()));
    field->memory_ = std::move(memory);
    field->buffer_->layout = std::move(layout);
    field->version_ = 0;
  }
}

void Field::fit(Block& block) const {
  if (!family_ || block.size >= bytes()) return;
  Block larger = allocate_alike(Contents::Zeros);
  const Region old(block.data(), type(), static_cast<int64_t>(block.size / size_of(type())));
  if (block.size != 0) space_->apply(BulkOp::Save, old, Counterpart::packed(larger.data()));
  block = std::move(larger);
}

void Field::add_derivative(Plane plane) { exchange(plane, make_alike("the derivatives of " + name())); }

void Field::make_internal(bool has_gradient) {
  is_internal_ = true;
  buffer_->has_gradient = has_gradient;
}

void Field::add_gradient() {
  if (!is_float(type())) fail("{} is {} but only a float field can have a gradient", name(), name_of(type()));
  if (has_gradient()) return;
  add_derivative(Plane::Gradient);
  stops_gradient = false;
  buffer_->has_gradient = true;
}

// The gradient stays the same field, since a tape may know it.
void Field::borrow_gradient(std::shared_ptr<std::byte> memory) {
  if (!has_gradient())
    derivatives_[0] = std::make_shared<Field>(name() + ".grad", working_type(type()), layout(), space_, nullptr);
  gradient().memory_ = {std::move(memory), gradient().bytes(), /*is_borrowed=*/true};
  buffer_->has_gradient = true;
}

Field& Field::require(Plane plane) {
  if (plane != Plane::Primal && !has_gradient()) {
    fail("{} has no gradient; create it with needs_grad=True, or call ti.root.lazy_grad() after placing it", name());
  }
  if (find(plane) == nullptr) add_derivative(plane);
  return *find(plane);
}

std::optional<Box> Field::GradientState::clear() {
  const GradientState state = std::exchange(*this, {.is_inner = is_inner});
  if (state.computed.empty() && state.seeds.empty()) return std::nullopt;
  Box dirty = state.seeds.empty() ? state.computed.boxes().front() : state.seeds.front();
  for (const Box& box : state.computed.boxes()) dirty = dirty.hull(box);
  for (const Box& box : state.seeds) dirty = dirty.hull(box);
  return dirty;
}

void Field::clear_gradient() {
  const std::optional<Box> dirty = gradient_state.clear();
  if (!dirty) return;
  // All the cells from its first to its last, since long stretches are cleared fastest.
  const Box box = dirty->intersection(Box::whole(layout()));
  if (box.empty()) return;
  const auto [first, end] = box.span_in(layout());
  for (int component = 0; component < layout().components(); ++component)
    space_->fill(gradient().run_at(component * layout().plane() + first, end - first));
}

Region Field::region_in(const Block& memory, const Box& box, int component) const {
  // A box may be from before the field shrank.
  Region found(memory.data(), type(), layout(), family_ ? box.intersection(Box::whole(layout())) : box, component);
  found.is_borrowed = memory.is_borrowed;
  return found;
}

Region Field::run_at(int64_t element, int64_t count) const {
  Region found(data() + element * size_of(type()), type(), count);
  found.is_borrowed = memory_.is_borrowed;
  return found;
}

Scalar Field::read(int64_t cell, int component) const {
  const int64_t element = component * layout().plane() + cell;
  if (space_->is_host) return Scalar::read(type(), data() + element * size_of(type()));
  std::array<std::byte, sizeof(Scalar)> image{};
  space_->download(run_at(element, 1), image.data());
  return Scalar::read(type(), image.data());
}

void Field::write(int64_t cell, int component, Scalar value) {
  const int64_t element = component * layout().plane() + cell;
  if (space_->is_host) return value.write(type(), data() + element * size_of(type()));
  space_->fill(run_at(element, 1), value);
}

void Field::copy_out(std::byte* target, int component) const {
  const Region planes = component < 0 ? whole() : run_at(component * layout().plane(), layout().cells());
  const Block copy = space_->is_host ? Block{} : host_space()->allocate(planes.bytes(), Contents::Unset);
  if (!space_->is_host) space_->download(planes, copy.data());
  copy_elements<false>(*this, space_->is_host ? planes.start : copy.data(), component < 0 ? layout().components() : 1,
                       target);
}

void Field::copy_in(const std::byte* source, int component) {
  const Region planes = component < 0 ? whole() : run_at(component * layout().plane(), layout().cells());
  const Block copy = space_->is_host ? Block{} : host_space()->allocate(planes.bytes(), Contents::Zeros);
  copy_elements<true>(*this, space_->is_host ? planes.start : copy.data(), component < 0 ? layout().components() : 1,
                      source);
  if (!space_->is_host) space_->upload(planes, copy.data());
}

std::vector<double> Field::numbers() const {
  std::vector<std::byte> image(bytes());
  space_->download(whole(), image.data());
  std::vector<double> all(layout().elements());
  for (size_t i = 0; i < all.size(); ++i) all[i] = Scalar::read(type(), &image[i * size_of(type())]).as_double(type());
  return all;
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

uint64_t Field::version() {
  static std::atomic<uint64_t> latest = 0;
  if (version_ == 0) version_ = ++latest;
  return version_;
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

void Field::GradientState::use_seeds(const Box& box) {
  for (Box rest : std::exchange(seeds, {})) {
    if (!rest.meets(box)) {
      seeds.push_back(rest);
      continue;
    }
    // On each axis, the slabs before and after the box stay.
    for (int axis = 0; axis < box.rank; ++axis) {
      const auto [begin, end] = rest.sides[axis];
      const Box::Side common = rest.intersection(box).sides[axis];
      for (const Box::Side side : {Box::Side{begin, common.begin}, Box::Side{common.end, end}}) {
        rest.sides[axis] = side;
        if (side.begin < side.end) seeds.push_back(rest);
      }
      rest.sides[axis] = common;
    }
  }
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
  if (!cell || (strict && !layout().within_axes(narrow))) throw OutOfRange(describe_bad_index(buffer(), wide));
  return *cell;
}

std::string describe_bad_index(const compiler::Buffer& buffer, std::span<const int64_t> indices) {
  std::vector<int64_t> written;
  std::string fault;
  for (const compiler::Layout::Axis& axis : buffer.layout.axes()) {
    const int64_t index = indices[written.size()];
    if (fault.empty() && (index < 0 || index >= axis.extent)) {
      fault = fmt::format("axis {} runs from {} to {}", written.size(), axis.first, axis.first + (axis.extent - 1));
    }
    written.push_back(index + axis.first);
  }
  return fmt::format("{}{} is out of range: {}", buffer.name, written, fault);
}

}  // namespace pullback::runtime
