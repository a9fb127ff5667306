// The host's reads and writes.
#include <algorithm>

#include "core/fail.h"
#include "core/parallel.h"
#include "runtime/session/forward_mode.h"
#include "runtime/session/session.h"
#include "runtime/session/tape_mode.h"
#include "runtime/tape/seeds.h"

namespace pullback::runtime {

int64_t Session::locate(const Field& field, std::span<const int64_t> indices) const {
  return field.locate(indices, options_.checks_indices());
}

Field* Session::find_state(Field& field, Plane plane) {
  if (plane == Plane::Primal) return nullptr;
  field.require(plane);
  return levels_.empty() ? nullptr : nesting_.derivatives.find_state(field, plane);
}

Field& Session::shown(Field& field, Plane plane) {
  Field* const state = find_state(field, plane);
  return state != nullptr ? *state : *field.find(plane);
}

Field& Session::state_of(Field& field, Plane plane) {
  return nesting_.derivatives.state(field, plane, nesting_.derivatives.shown_duals());
}

// Null if the element has no derivative.
NumberPointer Session::hold(const std::shared_ptr<Field>& field, int64_t cell, int component, double value) {
  if (!tracks() || (!field->has_gradient() && !nesting_.find_cut(*field, box_of(*field, cell), component)))
    return nullptr;
  NumberPointer number = held_.read(field, cell, component, value);
  number->region = region_;
  return number;
}

// The same number, for when only one mode is left.
NumberPointer Session::unhold(const NumberPointer& number) {
  if (!number || !number->is_held) return number;
  NumberPointer plain = cut_number({});
  plain->cut = describe_hidden_number("a kernel or a field");
  if (tracks()) read(held_.home_of(modes_.top(), number)->shared_from_this(), Plane::Primal, 0, 0, &plain);
  if (number->cut) plain->cut = number->cut;
  return plain;
}

Scalar Session::read(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component,
                     NumberPointer* number) {
  if (interceptor_ != nullptr) interceptor_->note_read(*field);
  Field* const state = find_state(*field, plane);
  const HostRead read{field, plane, cell, component};
  if (plane == Plane::Gradient) field->gradient_state.read.add(read.box());
  if (plane == Plane::Gradient) nesting_.derivatives.note_read(*field, read.box());
  if (state != nullptr) return this->read(state->shared_from_this(), Plane::Primal, cell, component, number);
  const Scalar value = modes_.top().read(read);
  if (modes_.is_bare()) return value;
  observers_.tell(&Observer::on_read, read);
  if (is_nested()) {
    Number unused;
    modes_.top().track(read, unused);
    if (number != nullptr && plane == Plane::Primal)
      *number = hold(field, cell, component, value.as_double(field->type()));
    return value;
  }
  if (!spare_) spare_ = std::make_shared<Number>();
  modes_.top().track(read, *spare_);
  if (!spare_->carries && !spare_->cut) return value;
  NumberPointer tracked = std::move(spare_);
  tracked->region = region_;
  tracked->serial = Number::next_serial();
  observers_.tell(&Observer::on_track, read, tracked);
  if (number != nullptr) *number = std::move(tracked);
  return value;
}

bool Session::note_copy(const std::shared_ptr<Field>& field, Plane plane, int component) {
  if (interceptor_ != nullptr) interceptor_->note_read(*field);
  Field* const state = find_state(*field, plane);
  if (plane == Plane::Gradient) field->gradient_state.read.add(Box::whole(field->layout()));
  if (state != nullptr) return note_copy(state->shared_from_this(), Plane::Primal, component);
  Number all;
  const HostRead read{field, plane, kAllCells, component};
  modes_.top().track(read, all);
  observers_.tell(&Observer::on_read, read);
  if (is_nested()) return plane == Plane::Primal && hold(field, kAllCells, component, 0) != nullptr;
  return all.carries || all.cut;
}

NumberPointer Session::cut_number(std::string reason) const {
  auto number = std::make_shared<Number>();
  number->region = region_;
  number->cut = std::make_shared<const std::string>(std::move(reason));
  return number;
}

void Session::cut(const std::shared_ptr<Field>& field, const Cut& cause) {
  settle();
  cuts_.set(field, Plane::Primal, Box::whole(field->layout()), -1, cause);
  nesting_.cut(field, Box::whole(field->layout()), -1, cause);
}

void Session::store_nested(HostWrite write) {
  const std::span calls = std::span(calls_).subspan(calls_outside());
  if (std::ranges::count(calls, Shield::NoGradient, &OpenCall::shield) != 0) write.number = nullptr;
  write.field->prepare_to_change();
  if (!write.number) return modes_.top().write(write);
  held_.write(modes_.top(), write, hides() && !calls.empty() ? calls.front().serial : 0);
}

void Session::store(HostWrite write) {
  if (is_nested()) return store_nested(std::move(write));
  write.number = unhold(write.number);
  write.field->prepare_to_change();
  modes_.top().write(write);
}

void Session::write(const HostWrite& write) {
  if (interceptor_ != nullptr) return interceptor_->write(write);
  std::optional<ThreadCountScope> threads;
  if (options_.threads != 0) threads.emplace(options_.threads);
  Field* state = find_state(*write.field, write.plane);
  observers_.tell(&Observer::on_write, write);
  settle();
  if (write.plane == Plane::Primal) return store(write);
  const Derivatives& derivatives = nesting_.derivatives;
  if (write.plane == Plane::Dual && derivatives.shown_duals() == derivatives.forward_modes() - 1)
    modes_.find<ForwardMode>()->add_parameter(*write.field);
  if (state == nullptr && write.number && tracks() && !write.field->is_external())
    state = &state_of(*write.field, write.plane);
  if (write.plane == Plane::Gradient && modes_.find<BackwardMode>() == nullptr) {
    const bool replaces = write.is_literal || !write.field->gradient_state.read.meets(write.box());
    note_mixed_seeds(*write.field, write.box(), replaces, [&] {
      return "the host, which had read it" + (write.position != nullptr ? ":\n" + write.position->to_string() : ".");
    });
  }
  if (state == nullptr) {
    modes_.top().write(write);
  } else {
    const std::shared_ptr<Field> field = state->shared_from_this();
    store({field, Plane::Primal, write.cell, write.component, write.values, write.array, write.shield, write.dense,
           write.number, write.position, write.is_literal, write.is_update});
  }
  if (write.plane == Plane::Gradient) modes_.top().note_gradient(*write.field, write.box(), GradientOrigin::Seed);
}

void Session::fill(const HostWrite& write) {
  const int wanted = write.component < 0 ? write.field->layout().components() : 1;
  if (std::cmp_not_equal(write.values.size(), wanted))
    fail("an element of {} has {} components but the value has {}", write.field->name(), wanted, write.values.size());
  const ThreadCountScope threads(thread_limit());
  this->write(write);
}

}  // namespace pullback::runtime
