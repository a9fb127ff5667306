#include "compiler/ir/parameters.h"

#include <algorithm>
#include <ranges>

#include "compiler/ir/evaluate.h"
#include "compiler/ir/faults.h"
#include "compiler/ir/norms.h"

namespace pullback::compiler {

void open_axes(Signature& signature, int buffer, std::span<const int> axes, std::span<const int> nesting) {
  if (axes.empty()) return;
  Buffer::LengthParameters& varying = signature.buffers.at(buffer).varying;
  varying.extents.assign(nesting.size(), -1);
  varying.strides.assign(nesting.size(), -1);
  bool inner_axis_is_open = false;
  for (const int axis : std::views::reverse(nesting)) {
    if (inner_axis_is_open) varying.strides.at(axis) = signature.add_parameter(Type::I32);
    if (std::ranges::count(axes, axis) == 0) continue;
    varying.extents.at(axis) = signature.add_parameter(Type::I32);
    inner_axis_is_open = true;
  }
  varying.cells = signature.add_parameter(Type::I32);
  varying.plane = signature.add_parameter(Type::I64);
}

bool accepts(const Buffer& buffer, const Layout& layout) {
  if (buffer.is_fixed()) return layout == buffer.layout;
  if (layout.rank() != buffer.layout.rank() || layout.components() != buffer.layout.components()) return false;
  const auto fits = [](Length length, int64_t value) { return !length.is_constant() || length.value == value; };
  for (int axis = 0; axis < layout.rank(); ++axis) {
    const auto [first, extent, stride] = layout.axes()[axis];
    if (first != buffer.layout.axes()[axis].first || !fits(buffer.extent(axis), extent) ||
        !fits(buffer.stride(axis), stride)) {
      return false;
    }
  }
  return true;
}

void set_lengths(const Buffer& buffer, const Layout& layout, std::span<Scalar> parameters) {
  const auto set = [&](Length length, int64_t value) {
    if (!length.is_constant()) parameters[length.parameter] = Scalar::of_int(Type::I64, value);
  };
  for (int axis = 0; axis < layout.rank(); ++axis) {
    set(buffer.extent(axis), layout.axes()[axis].extent);
    set(buffer.stride(axis), layout.axes()[axis].stride);
  }
  set(buffer.cells(), layout.cells());
  set(buffer.plane(), layout.plane());
}

Layout layout_in(const Buffer& buffer, std::span<const Scalar> parameters) {
  std::vector<Layout::Axis> axes = buffer.layout.axes();
  for (int axis = 0; axis < buffer.layout.rank(); ++axis) {
    axes[axis].extent = static_cast<int32_t>(buffer.extent(axis).in(parameters));
    axes[axis].stride = static_cast<int32_t>(buffer.stride(axis).in(parameters));
  }
  return {std::move(axes), buffer.layout.components()};
}

void derive_parameters(const Signature& signature, std::span<Scalar> parameters) {
  for (const DerivedParameter& derived : signature.derived) {
    Scalar& result = parameters[derived.parameter];
    if (derived.op == Op::Const) {
      result = derived.constant;
      continue;
    }
    const Type from = signature.parameters[derived.operands.front()];
    const Type to = signature.parameters[derived.parameter];
    const Scalar first = parameters[derived.operands.front()];
    const Scalar last = parameters[derived.operands.back()];
    switch (derived.op) {
      case Op::Cast: result = convert(first, from, to); break;
      case Op::Bitcast: result = reinterpret(first, to); break;
      case Op::Select: result = first.bits != 0 ? parameters[derived.operands[1]] : last; break;
      case Op::NormRoot:
        result = evaluate_norm(to, derived.operands, [&](int operand) { return parameters[operand]; });
        break;
      default: result = evaluate(derived.op, from, first, last);
    }
  }
  for (const int parameter : signature.fault_parameters) {
    const Token token{static_cast<int32_t>(parameters[parameter].bits)};
    if (token.is_fatal()) raise_fault(signature, token, parameters);
  }
}

}  // namespace pullback::compiler
