#include "pullback/kernels/field.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/fail.h"
#include "dsl/trace.h"

namespace pullback::kernels {
namespace {

using detail::FieldState;
using detail::Plane;

AnyField view(FieldState state, Plane plane, std::string_view accessor) {
  const std::string name = state.field->name();
  if (state.plane == Plane::Gradient && plane == Plane::Dual) {
    state.field = state.owner->host("grad().dual()").state_of(*state.field, state.plane).shared_from_this();
    state.plane = Plane::Primal;
  }
  if (state.plane != Plane::Primal) fail("a derivative of {} has no {}() of its own", name, accessor);
  if (!state.field->has_gradient()) fail("{} has no {}(); create it with {{.needs_grad = true}}", name, accessor);
  state.field->require(plane);
  state.plane = plane;
  return detail::Access::make(std::move(state));
}

// A cut, if any of the numbers that the host is about to write has one.
runtime::NumberPointer judge(const FieldState& target, const runtime::Session& session, const void* numbers,
                             int64_t count) {
  const detail::Type type = target.field->type();
  for (int64_t i = 0; session.tracks() && i < count; ++i) {
    const detail::Scalar value = detail::Scalar::read(type, static_cast<const std::byte*>(numbers) + i * size_of(type));
    if (runtime::NumberPointer cut = target.owner->stripping.judge(session, target.field->name(), type, value))
      return cut;
  }
  return nullptr;
}

}  // namespace

const std::string& AnyField::name() const { return state_->field->name(); }

const Shape& AnyField::shape() const { return state_->shape; }

size_t AnyField::size() const { return state_->field->layout().cells(); }

bool AnyField::needs_grad() const { return state_->field->has_gradient(); }

AnyField AnyField::gradient_view() const { return view(*state_, Plane::Gradient, "grad"); }

AnyField AnyField::dual_view() const { return view(*state_, Plane::Dual, "dual"); }

detail::Target AnyField::locate(std::initializer_list<detail::Operand> indices, detail::Where where) const {
  detail::Trace& trace = detail::Trace::at(where);
  return {.base = trace.hold_indices(indices),
          .buffer = trace.buffer_of(*state_),
          .plane = static_cast<int>(state_->plane),
          .whole = {state_->dtype, state_->field->layout().components()}};
}

void AnyField::read(const Shape& indices, void* element) const {
  state_->owner->on_host("get()", [&](runtime::Session& session) {
    const runtime::Field& field = *state_->field;
    const int64_t cell = field.locate(indices, /*strict=*/true);
    auto* next = static_cast<std::byte*>(element);
    for (int component = 0; component < field.layout().components(); ++component, next += size_of(field.type())) {
      runtime::NumberPointer number;
      const detail::Scalar value = session.read(state_->field, state_->plane, cell, component, &number);
      if (number) state_->owner->stripping.note(session, field.name(), field.type(), value);
      value.write(field.type(), next);
    }
  });
}

void AnyField::write(const Shape& indices, const void* element) const {
  state_->owner->on_host("set()", [&](runtime::Session& session) {
    const runtime::Field& field = *state_->field;
    const int64_t cell = field.locate(indices, /*strict=*/true);
    for (int component = 0; component < field.layout().components(); ++component) {
      const detail::Scalar value = detail::read_number(field.type(), element, component);
      session.write({.field = state_->field,
                     .plane = state_->plane,
                     .cell = cell,
                     .component = component,
                     .values = {&value, 1},
                     .number = judge(*state_, session, &value, 1),
                     .is_literal = value.bits == 0});
    }
  });
}

void AnyField::fill_with(const void* element) const {
  std::vector<detail::Scalar> numbers(state_->field->layout().components());
  for (int i = 0; i < std::ssize(numbers); ++i) numbers[i] = detail::read_number(state_->field->type(), element, i);
  state_->owner->on_host("fill()", [&](runtime::Session& session) {
    const int count = state_->field->layout().components();
    session.fill({.field = state_->field,
                  .plane = state_->plane,
                  .cell = runtime::kAllCells,
                  .component = -1,
                  .values = numbers,
                  .number = judge(*state_, session, element, count),
                  .is_literal = std::ranges::count(numbers, detail::Scalar{}) == count});
  });
}

void AnyField::copy_out(void* elements) const {
  state_->owner->on_host("to_vector()", [&](runtime::Session& session) {
    const bool strips = session.note_copy(state_->field, state_->plane);
    auto* const bytes = static_cast<std::byte*>(elements);
    session.shown(*state_->field, state_->plane).copy_out(bytes);
    const detail::Type type = state_->field->type();
    for (size_t i = 0; strips && i < size() * state_->field->layout().components(); ++i)
      state_->owner->stripping.note(session, name(), type, detail::Scalar::read(type, bytes + i * size_of(type)));
  });
}

void AnyField::copy_in(const void* elements, size_t count) const {
  if (count != size()) fail("copy_from got {} elements but {}, of shape {}, has {}", count, name(), shape(), size());
  state_->owner->on_host("copy_from()", [&](runtime::Session& session) {
    const int64_t numbers = static_cast<int64_t>(count) * state_->field->layout().components();
    session.write({.field = state_->field,
                   .plane = state_->plane,
                   .cell = runtime::kAllCells,
                   .component = -1,
                   .array = static_cast<const std::byte*>(elements),
                   .number = judge(*state_, session, elements, numbers)});
  });
}

}  // namespace pullback::kernels
