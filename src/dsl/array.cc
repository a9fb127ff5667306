#include "pullback/kernels/array.h"

#include "core/fail.h"
#include "dsl/trace.h"

namespace pullback::kernels {

using detail::Plane;
using detail::Trace;

Int AnyArray::length(int axis, detail::Where where) const {
  Trace& trace = Trace::at(where);
  const detail::ArrayParameter& array = trace.array(handle_);
  if (axis < 0 || axis >= rank_) fail<OutOfRange>("{} has {} axes, so there is no axis {}", array.name, rank_, axis);
  return Int(trace.hold(DType::Int32, {trace.builder().setting(array.first_setting + axis)}));
}

AnyArray AnyArray::view(int plane, detail::Where where) const {
  detail::ArrayParameter& array = Trace::at(where).array(handle_);
  if (plane_ != 0) fail("a derivative of {} has no derivative of its own", array.name);
  if (!is_float(detail::type_of(handle_.kind.dtype))) fail("{} holds integers, which have no derivative", array.name);
  array.derivatives.insert(static_cast<Plane>(plane));
  AnyArray derivative = *this;
  derivative.plane_ = plane;
  return derivative;
}

AnyArray AnyArray::gradient_view(detail::Where where) const { return view(static_cast<int>(Plane::Gradient), where); }

AnyArray AnyArray::dual_view(detail::Where where) const { return view(static_cast<int>(Plane::Dual), where); }

detail::Target AnyArray::locate(std::initializer_list<detail::Operand> indices, detail::Where where) const {
  Trace& trace = Trace::at(where);
  trace.require_visible(handle_);
  return {.base = trace.hold_indices(indices), .buffer = handle_.first, .plane = plane_, .whole = handle_.kind};
}

}  // namespace pullback::kernels
