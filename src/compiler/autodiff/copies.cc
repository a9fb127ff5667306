#include "compiler/autodiff/copies.h"

#include <algorithm>

#include "compiler/analysis/flat.h"
#include "compiler/ir/emitter.h"
#include "compiler/ir/parameters.h"
#include "compiler/passes/pipeline.h"

namespace pullback::compiler {
namespace {

// A loop over a box of the first buffer, in the order of its memory.
class BoxLoop {
 public:
  BoxLoop(std::string name, const Part& target) : target_(target), indices_(target.layout.rank()) {
    kernel_.signature.name = std::move(name);
    add_buffer(target);
    value_ = add_parameter(Type::F64);
    for (int axis = 0; axis < target.layout.rank(); ++axis) {
      begins_.push_back(add_parameter(Type::I32));
      add_parameter(Type::I32);
    }
    for (const int axis : target.layout.nesting()) {
      const int begin = kFirstSide + 2 * axis;
      task_.axes.push_back({{Bound::Kind::Parameter, begin}, {Bound::Kind::Parameter, begin + 1}});
      indices_[axis] = task_.body.arguments.emplace_back(task_.new_value(Type::I32));
    }
  }

  Emitter& emitter() { return emitter_; }
  Signature& signature() { return kernel_.signature; }
  Value value() const { return value_; }
  const std::vector<Value>& indices() const { return indices_; }
  Value offset(int axis) { return emitter_.apply(Op::Sub, indices_[axis], begins_[axis]); }

  void add_buffer(const Part& part) {
    signature().buffers.push_back(
        {.name = "a saved value", .type = part.type, .layout = part.layout, .has_gradient = part.has_gradient});
  }
  Value add_parameter(Type type) {
    return emitter_.emit(type, {.op = Op::Param, .immediate = static_cast<uint64_t>(signature().add_parameter(type))});
  }

  template <class Visit>
  Kernel finish(const Visit& visit) {
    for (int component = 0; component < target_.layout.components(); ++component) {
      if (target_.component < 0 || component == target_.component) visit(component);
    }
    clean_up(signature(), task_);
    task_.joins_rows = task_.axes.size() > 1 && keeps_regular_across_rows(signature(), task_);
    kernel_.tasks.push_back(std::move(task_));
    return std::move(kernel_);
  }

 private:
  const Part& target_;
  Kernel kernel_;
  Task task_;
  Emitter emitter_{task_, task_.body};
  Value value_;
  std::vector<Value> begins_;
  std::vector<Value> indices_;
};

}  // namespace

Kernel BulkKernel::build() const {
  BoxLoop loop("the tape's copy", target);
  Emitter& emitter = loop.emitter();
  const Type type = working_type(target.type);
  std::vector<Value> others = loop.indices();
  if (op != BulkOp::Fill) {
    std::vector<int64_t> shape;
    for (const Layout::Axis& axis : target.layout.axes()) shape.push_back(axis.extent);
    const std::vector<int> nesting = target.layout.nesting();
    const Layout packed(shape, std::vector<int64_t>(shape.size()), nesting, target.layout.components());
    loop.add_buffer({type, packed_axes.empty() ? target.layout : packed, counterpart_has_gradient});
    open_axes(loop.signature(), 1, packed_axes, nesting);
    for (const int axis : packed_axes) others[axis] = loop.offset(axis);
  }
  const Value value = emitter.cast(loop.value(), type);
  return loop.finish([&](int component) {
    const auto set_a = [&](Value stored) { emitter.store({0, component}, loop.indices(), stored); };
    const auto set_b = [&](Value stored) { emitter.store({1, component}, others, stored); };
    if (op == BulkOp::Fill) return set_a(value);
    const Value a = emitter.load(type, {0, component}, loop.indices());
    const Value b = emitter.load(type, {1, component}, others);
    const Value zero = emitter.number(type, 0);
    if (op == BulkOp::Save || op == BulkOp::Swap) set_b(a);
    if (op == BulkOp::Restore || op == BulkOp::Swap) set_a(b);
    if (op == BulkOp::Drain) {
      set_a(emitter.apply(Op::Add, a, b));
      set_b(zero);
    } else if (op == BulkOp::Retire) {
      const Value was_read = emitter.apply(Op::Or, emitter.apply(Op::Eq, b, value), emitter.apply(Op::Ne, a, zero));
      set_b(emitter.select(was_read, a, b));
      set_a(zero);
    } else if (op == BulkOp::Reveal) {
      set_a(emitter.select(emitter.apply(Op::Eq, b, value), a, emitter.apply(Op::Add, a, b)));
      set_b(value);
    }
  });
}

Kernel NumberKernel::build() const {
  BoxLoop loop("the host's arithmetic", target);
  Emitter& emitter = loop.emitter();
  std::vector<Value> values;
  for (const auto& [part, buffer] : operands) {
    if (!part) {
      values.push_back(loop.add_parameter(Type::F64));
      continue;
    }
    if (buffer == std::ssize(loop.signature().buffers)) loop.add_buffer(*part);
    std::vector<Value> indices(part->layout.rank());
    std::ranges::generate(indices, [&] { return loop.add_parameter(Type::I32); });
    values.push_back(
        emitter.cast(emitter.load(working_type(part->type), {buffer, part->component}, indices), Type::F64));
  }
  const Value computed = emitter.emit(Type::F64, {.op = op, .operands = values});
  const Value stored = emitter.cast(emitter.apply(Op::Graft, loop.value(), computed), working_type(target.type));
  return loop.finish([&](int component) { emitter.store({0, component}, loop.indices(), stored); });
}

}  // namespace pullback::compiler
