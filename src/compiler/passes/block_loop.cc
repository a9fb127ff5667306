#include "compiler/passes/block_loop.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace pullback::compiler {
namespace {

// That leaves a margin, so that the index of a block or a thread that is never run does not overflow either.
constexpr int64_t kMaxThreads = 2'000'000'000;

void rename_definitions(Task& task, Block& block, Substitution& names) {
  const auto rename = [&](std::vector<Value>& values) {
    for (Value& value : values) names.replace(value, task.new_value(value.type));
    names.apply(values);
  };
  rename(block.arguments);
  for (Instruction& instruction : block.instructions) {
    names.apply(instruction.operands);
    for (Block& region : instruction.regions) rename_definitions(task, region, names);
    rename(instruction.results);
  }
  names.apply(block.yields);
}

}  // namespace

bool is_shared_access(const Signature& signature, const Instruction& instruction) {
  return is_access(instruction.op) && signature.buffers[instruction.place.buffer].is_scratch;
}

Value divide_up(Emitter& emitter, Value a, int64_t b) {
  const Value sum = emitter.apply(Op::Add, a, emitter.number(a.type, static_cast<double>(b - 1)));
  return emitter.apply(Op::FloorDiv, sum, emitter.number(a.type, static_cast<double>(b)));
}

BlockLoop::BlockLoop(Signature& signature, Emitter& emitter, Instruction loop,
                     const ValueMap<std::optional<int64_t>>& constants)
    : signature_(signature),
      e_(emitter),
      loop_(std::move(loop)),
      block_size_(static_cast<int>(loop_.immediate)),
      extents_(loop_.operands.size() / 2) {
  for (size_t axis = 0; axis < rank(); ++axis) {
    const std::optional<int64_t> first = constants.at(begin(axis));
    const std::optional<int64_t> last = constants.at(end(axis));
    if (first && last) extents_[axis] = std::max<int64_t>(*last - *first, 0);
  }
  walk(loop_.regions[0], [&](const Instruction& each) {
    if (is_shared_access(signature, each)) shared_arrays_.insert(each.place.buffer);
  });
  count_threads();
}

void BlockLoop::count_threads() {
  const Value too_many = e_.number(Type::I64, kMaxThreads + 1);
  Value count = e_.number(Type::I64, 1);
  for (size_t axis = 0; axis < rank(); ++axis) {
    const Value first = e_.cast(begin(axis), Type::I64);
    const Value extent = e_.apply(Op::Sub, e_.cast(end(axis), Type::I64), first);
    count = e_.apply(Op::Mul, count, e_.apply(Op::Max, extent, e_.number(Type::I64, 0)));
    count = e_.apply(Op::Min, count, too_many);
  }
  is_too_long_ = e_.apply(Op::Eq, count, too_many);
  threads_ = e_.cast(count, Type::I32);
  blocks_ = divide_up(e_, threads_, block_size_);
}

int64_t BlockLoop::most_blocks() const {
  int64_t threads = 1;
  for (const std::optional<int64_t>& extent : extents_)
    threads = std::min(threads * extent.value_or(kMaxThreads), kMaxThreads);
  return (threads + block_size_ - 1) / block_size_;
}

void BlockLoop::if_in_limits(const std::function<void()>& body) const {
  Block refusal = e_.region([&] { e_.emit({.op = Op::Report, .immediate = signature_.messages.size()}); });
  signature_.messages.push_back(
      {.format = fmt::format("a loop in blocks has more than {} iterations, the limit; split it", kMaxThreads),
       .fatal = true,
       .position = loop_.position});
  e_.branch(is_too_long_, std::move(refusal), e_.region(body));
}

// Whether the last axis holds a whole number of blocks.
bool BlockLoop::fills_rows() const {
  const int64_t row = extents_.back().value_or(0);
  return row > 0 && row % block_size_ == 0;
}

ThreadCode BlockLoop::threads_of(Value number, Value thread, const WorkerMemory& memory) const {
  Block body = loop_.regions[0];
  Substitution names;
  rename_definitions(e_.task(), body, names);
  walk(body, [&](Instruction& access) {
    if (!is_shared_access(signature_, access)) return;
    std::vector<Value> operands = memory.indices(access.operands.front());
    if (is_write(access.op)) operands.push_back(access.operands.back());
    access.operands = std::move(operands);
  });
  const std::vector<Value> indices = std::exchange(body.arguments, {});
  body.insert(0, e_.region([&] { define_indices(indices, number, thread); }));

  const Value size = whole(block_size_);
  const Value left = e_.apply(Op::Sub, threads_, e_.apply(Op::Mul, number, size));
  return {std::move(body), thread, block_size_, fills_rows() ? size : e_.apply(Op::Min, left, size)};
}

// Where it can, it divides only the block's number, so that the analyses see how the indices follow the thread.
void BlockLoop::define_indices(std::span<const Value> indices, Value number, Value thread) const {
  const bool divides_blocks = rank() > 1 && fills_rows();
  const auto thread_of = [&](Value block) {
    return e_.apply(Op::Add, e_.apply(Op::Mul, block, whole(block_size_)), thread);
  };
  Value rest = divides_blocks ? number : thread_of(number);
  for (size_t axis = rank(); axis-- > 0;) {
    Value step = rest;
    if (divides_blocks && axis + 1 == rank()) {
      const int64_t blocks = extents_.back().value_or(0) / block_size_;
      step = blocks == 1 ? thread : thread_of(e_.apply(Op::Mod, rest, whole(blocks)));
      rest = e_.apply(Op::FloorDiv, rest, whole(blocks));
    } else if (axis != 0) {
      const Value extent = e_.apply(Op::Sub, end(axis), begin(axis));
      step = e_.apply(Op::Mod, rest, extent);
      rest = e_.apply(Op::FloorDiv, rest, extent);
    }
    e_.emit({.op = Op::Add, .results = {indices[axis]}, .operands = {step, begin(axis)}});
  }
}

void BlockLoop::clear_shared_arrays(const WorkerMemory& memory, Value first, int step) const {
  for (const int array : shared_arrays_) {
    const Buffer& buffer = signature_.buffers[array];
    const int64_t length = buffer.layout.cells();
    emit_counted_loop(e_, whole((length + step - 1) / step), [&](Value round) {
      const Value position = e_.apply(Op::Add, e_.apply(Op::Mul, round, whole(step)), first);
      const Value nearest = length % step == 0 ? position : e_.apply(Op::Min, position, whole(length - 1));
      for (int component = 0; component < buffer.layout.components(); ++component)
        e_.store({array, component}, memory.indices(nearest), e_.number(working_type(buffer.type), 0));
    });
  }
}

}  // namespace pullback::compiler
