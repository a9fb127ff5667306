#include "runtime/replay/port_kernels.h"

#include <algorithm>

#include "compiler/ir/builder.h"

namespace pullback::runtime {

using compiler::Builder;
using compiler::Op;
using compiler::Value;

void PortKernels::unpack(const Pointer& contents, const Pointer& field, const Box& box) {
  launch({Job::Unpack}, {contents, field}, box);
}

void PortKernels::pack(const Pointer& field, const Box& box, const Pointer& contents) {
  launch({Job::Pack}, {contents, field}, box);
}

void PortKernels::copy(const Pointer& source, Plane from, const Pointer& target, Plane to) {
  source->require(from);
  target->require(to);
  launch({Job::Copy, from, to}, {source, target}, Box::whole(target->layout()));
}

void PortKernels::add_dot(const Pointer& a, const Pointer& b, const Pointer& total) {
  launch({Job::Dot}, {a, b, total}, Box::whole(b->layout()));
}

// The contents of ports are row-major, even where an axis of length one makes that moot.
std::vector<int> PortKernels::nesting(Kind kind, std::span<const Pointer> fields, size_t which) {
  std::vector<int> axes = fields[which]->layout().nesting();
  if (which != 1 || kind.job > Job::Pack) std::ranges::sort(axes);
  return axes;
}

// Its arguments are the first index and the length of each axis of the box, outermost first.
compiler::Kernel PortKernels::build(Kind kind, std::span<const Pointer> fields) {
  Builder builder("a copy for a replay");
  const compiler::Layout& layout = fields[1]->layout();
  std::vector<Value> firsts;
  std::vector<Value> lengths;
  for (int axis = 0; axis < layout.rank(); ++axis) {
    firsts.push_back(builder.add_parameter(Type::I32));
    lengths.push_back(builder.add_parameter(Type::I32));
  }
  for (const Pointer& field : fields) builder.add_buffer(field->buffer());
  const auto integer = [&](int value) { return builder.constant(Type::I32, Scalar::of_int(Type::I32, value)); };
  std::vector<Builder::Range> ranges;
  ranges.reserve(lengths.size());
  for (const Value length : lengths) ranges.emplace_back(integer(0), length);
  const std::vector<Value> at = ranges.empty() ? std::vector<Value>() : builder.begin_for(ranges);

  if (kind.job == Job::Copy) {
    builder.store({1, 0, kind.to}, at, builder.load({0, 0, kind.from}, at));
  } else if (kind.job == Job::Dot) {
    const Value a = builder.load({0}, at);
    builder.atomic(Op::Add, compiler::Place{2}, {}, builder.binary(Op::Mul, a, builder.load({1}, at)));
  } else {
    const std::vector<int> axes = nesting(kind, fields, 1);
    std::vector<Value> cell(at.size());
    for (size_t i = 0; i < at.size(); ++i) cell[axes[i]] = builder.binary(Op::Add, at[i], firsts[i]);
    for (int component = 0; component < layout.components(); ++component) {
      std::vector<Value> packed = {integer(component)};
      packed.insert(packed.end(), at.begin(), at.end());
      if (kind.job == Job::Unpack) builder.store({1, component}, cell, builder.load({0}, packed));
      if (kind.job == Job::Pack) builder.store({0}, packed, builder.load({1, component}, cell));
    }
  }
  if (!ranges.empty()) builder.end_loop();
  for (int buffer = 0; buffer < std::ssize(fields); ++buffer) {
    const std::vector<int> axes = nesting(kind, fields, buffer);
    builder.open_axes(buffer, axes, axes);
  }
  return builder.finish();
}

void PortKernels::launch(Kind kind, std::vector<Pointer> fields, const Box& box) {
  std::vector<int> key = {static_cast<int>(kind.job), static_cast<int>(kind.from), static_cast<int>(kind.to)};
  for (const Pointer& field : fields) {
    const compiler::Layout& layout = field->layout();
    key.insert(key.end(),
               {static_cast<int>(field->type()), field->has_gradient() ? 1 : 0, layout.components(), layout.rank()});
    for (const compiler::Layout::Axis& axis : layout.axes()) key.push_back(axis.first);
  }
  std::vector<Scalar> arguments;
  for (const int axis : nesting(kind, fields, 1)) {
    const auto [begin, end] = box.sides[axis];
    key.push_back(axis);
    arguments.push_back(Scalar::of_int(Type::I32, begin + fields[1]->layout().axes()[axis].first));
    arguments.push_back(Scalar::of_int(Type::I32, end - begin));
  }
  std::shared_ptr<KernelCode>& code = codes_[key];
  if (!code) code = session_.compile(build(kind, fields));
  session_.launch(std::make_shared<Program>(code, std::move(fields)), arguments);
}

}  // namespace pullback::runtime
