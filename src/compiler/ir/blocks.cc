#include "compiler/ir/blocks.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/fail.h"

namespace pullback::compiler {
namespace {

Builder::ParallelLoop& require_blocks(Builder& builder, std::string_view what) {
  Builder::ParallelLoop* loop = builder.parallel_loop();
  if (loop == nullptr) fail("{} needs a block of threads; move it into a parallel `for` loop", what);
  if (builder.in_subroutine()) {
    fail("{} cannot be in a func that is differentiated by itself; use a tape or forward mode on the kernel", what);
  }
  if (loop->block_size == 0) fail("{} cannot be in a loop over a sparse field; loop over a range instead", what);
  if (loop->block_size < 1 || loop->block_size > kMaxBlockSize) {
    fail("block_dim is {} but must be from 1 to {} for {}", loop->block_size, kMaxBlockSize, what);
  }
  return *loop;
}

Value as_integer(Builder& builder, std::string_view what, Value value, Type type) {
  if (is_float(value.type)) fail("{} is {} but must be an integer", what, name_of(value.type));
  return builder.cast(value, type);
}

}  // namespace

Instruction make_meeting(Meeting kind, std::vector<Value> operands) {
  return {.op = Op::Meet, .operands = std::move(operands), .immediate = static_cast<uint64_t>(kind)};
}

Value global_thread_index(Builder& builder) {
  Emitter& e = builder.emitter();
  Value index = e.number(Type::I32, 0);
  if (builder.parallel_loop() == nullptr) return index;
  const Builder::ParallelLoop& loop = require_blocks(builder, "a thread's index");
  for (size_t axis = 0; axis < loop.indices.size(); ++axis) {
    const Value begin = loop.bounds[2 * axis];
    const Value rows = e.apply(Op::Mul, index, e.apply(Op::Sub, loop.bounds[2 * axis + 1], begin));
    index = e.apply(Op::Add, rows, e.apply(Op::Sub, loop.indices[axis], begin));
  }
  return index;
}

Value thread_index(Builder& builder) {
  const Value index = global_thread_index(builder);
  if (builder.parallel_loop() == nullptr) return index;
  Emitter& e = builder.emitter();
  return e.apply(Op::Mod, index, e.number(Type::I32, builder.parallel_loop()->block_size));
}

void sync_block(Builder& builder) {
  // Serial code has nobody to wait for.
  if (builder.parallel_loop() == nullptr) return;
  require_blocks(builder, "a barrier");
  builder.emitter().emit(make_meeting(Meeting::Barrier, {}));
}

Value count_in_block(Builder& builder, Value vote) {
  require_blocks(builder, "a barrier that votes");
  return builder.emitter().emit(Type::I32, make_meeting(Meeting::Count, {builder.truth(vote)}));
}

Value ballot(Builder& builder, Value mask, Value vote) {
  require_blocks(builder, "a warp operation");
  mask = as_integer(builder, "the mask", mask, Type::U32);
  return builder.emitter().emit(Type::U32, make_meeting(Meeting::Ballot, {mask, builder.truth(vote)}));
}

Value shuffle(Builder& builder, Value mask, Value value, Value lane) {
  require_blocks(builder, "a warp operation");
  mask = as_integer(builder, "the mask", mask, Type::U32);
  lane = as_integer(builder, "the lane", lane, Type::I32);
  return builder.emitter().emit(value.type, make_meeting(Meeting::Shuffle, {mask, value, lane}));
}

SharedArray::SharedArray(Builder& builder, Type type, std::span<const int64_t> shape, int components)
    : builder_(&builder), type_(type), shape_(shape.begin(), shape.end()) {
  Builder::ParallelLoop& loop = require_blocks(builder, "a shared array");
  if (std::ranges::any_of(shape, [](int64_t extent) { return extent < 1; })) {
    fail("the shape of a shared array is ({}) but each length must be at least 1", fmt::join(shape, ", "));
  }
  auto bytes = static_cast<double>(size_of(type)) * components;
  for (const int64_t extent : shape) bytes *= static_cast<double>(extent);
  bytes += static_cast<double>(loop.shared_bytes);
  if (bytes > kMaxSharedBytes) {
    fail("the shared arrays of this loop take {:.0f} bytes, but the limit is {}; make them smaller, or use a field",
         bytes, kMaxSharedBytes);
  }
  loop.shared_bytes = static_cast<int64_t>(bytes);
  for (const int64_t extent : shape) length_ *= static_cast<int>(extent);
  buffer_ = builder.add_buffer({.name = "a shared array",
                                .type = type,
                                .layout = Layout({{.first = 0, .extent = length_, .stride = 1}}, components),
                                .has_gradient = is_float(type),
                                .is_scratch = true});
}

Value SharedArray::locate(std::span<const Value> indices) const {
  require_blocks(*builder_, "a shared array");
  if (indices.size() != shape_.size()) {
    fail("the shared array has {} axes but got {} indices", shape_.size(), indices.size());
  }
  Value position = builder_->emitter().number(Type::I32, 0);
  int stride = length_;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    const auto extent = static_cast<int>(shape_[axis]);
    stride /= extent;
    position = builder_->entry_position(
        position, as_integer(*builder_, "an index of a shared array", indices[axis], indices[axis].type), extent,
        stride, fmt::format("axis {} of a shared array of shape ({})", axis, fmt::join(shape_, ", ")));
  }
  return position;
}

Value SharedArray::is_inside(Value position) const {
  Emitter& e = builder_->emitter();
  return e.apply(Op::Le, e.number(Type::I32, 0), position);
}

// The upper limit changes nothing, but shows that the access needs no check.
std::vector<Value> SharedArray::nearest(Value position) const {
  Emitter& e = builder_->emitter();
  return {e.apply(Op::Min, e.apply(Op::Max, position, e.number(Type::I32, 0)), e.number(Type::I32, length_ - 1))};
}

Value SharedArray::load(Value position, int component) const {
  const Value value = builder_->load({buffer_, component}, nearest(position));
  return builder_->select(is_inside(position), value, builder_->emitter().number(type_, 0));
}

void SharedArray::store(Value position, int component, Value value) const {
  builder_->use_position(position);
  builder_->begin_if(is_inside(position));
  builder_->store({buffer_, component}, nearest(position), value);
  builder_->end_if();
}

Value SharedArray::atomic(Op combine, Value position, int component, Value value) const {
  const std::array none = {builder_->emitter().number(type_, 0)};
  builder_->use_position(position);
  builder_->begin_if(is_inside(position));
  const std::array old = {builder_->atomic(combine, {buffer_, component}, nearest(position), value)};
  return builder_->end_if(old, none).front();
}

}  // namespace pullback::compiler
