#include "compiler/ir/flow_builder.h"

#include <algorithm>

#include "core/fail.h"
#include "core/stack.h"

namespace pullback::compiler {
namespace {

// Passes recurse once per level.
constexpr size_t kMaxNesting = 1000;
constexpr size_t kStackPerLevel = 1024;
// A reverse task has a copy of a loop for each loop around it.
constexpr int kMaxLoopNesting = 64;

}  // namespace

FlowBuilder::FlowBuilder(Task& task) : emitter_(task, task.body) {}

void FlowBuilder::check_size() const {
  if (emitter_.count() > kMaxOperations) {
    fail<Unsupported>("the kernel unrolls to more than {} operations, the limit; use a run-time loop", kMaxOperations);
  }
}

Emitter& FlowBuilder::emitter() {
  check_size();
  return emitter_;
}

bool FlowBuilder::at_top_level() const {
  return std::ranges::all_of(frames_, [](const Frame& frame) { return frame.kind == Kind::Scope; });
}

FlowBuilder::Frame& FlowBuilder::open(Kind kind, std::vector<Value> operands) {
  check_size();
  if (frames_.size() >= kMaxNesting) {
    fail<Unsupported>("branches, loops and early exits nest more than {} deep, the limit", kMaxNesting);
  }
  if (stack_room() < (frames_.size() + 1) * kStackPerLevel) {
    fail<Unsupported>(
        "branches, loops and early exits nest more than {} deep, which this thread's stack has no room for; give the "
        "thread 2 MiB",
        frames_.size());
  }
  frames_.push_back({.kind = kind, .parent = &emitter_.block(), .operands = std::move(operands)});
  if (kind != Kind::Scope) emitter_.move_to(frames_.back().block);
  return frames_.back();
}

FlowBuilder::Frame FlowBuilder::close() {
  Frame frame = std::move(frames_.back());
  frames_.pop_back();
  emitter_.move_to(*frame.parent);
  frame.exits.erase(frames_.size());
  if (!frames_.empty()) frames_.back().exits.insert(frame.exits.begin(), frame.exits.end());
  return frame;
}

void FlowBuilder::close_guards() {
  while (frames_.back().kind == Kind::Guard) {
    Frame guard = close();
    emitter_.branch(guard.operands[0], std::move(guard.block), {});
  }
}

Value FlowBuilder::still_inside(const std::set<size_t>& scopes) {
  Value left = emitter_.number(Type::Bool, 0);
  for (const size_t scope : scopes) left = emitter_.apply(Op::Or, left, emitter_.get(frames_[scope].left));
  return emitter_.apply(Op::Not, left);
}

void FlowBuilder::guard_rest(const std::set<size_t>& scopes) {
  if (!scopes.empty()) open(Kind::Guard, {still_inside(scopes)});
}

FlowBuilder::Scope FlowBuilder::begin_scope() {
  const Variable left = emitter_.declare(emitter_.number(Type::Bool, 0));
  Frame& frame = open(Kind::Scope, {});
  frame.left = left;
  frame.start = frame.parent->instructions.size();
  return {frames_.size() - 1};
}

void FlowBuilder::leave(Scope scope) {
  for (size_t frame = scope.frame; frame < frames_.size(); ++frame) {
    if (frames_[frame].kind == Kind::Parallel) {
      fail("one iteration cannot end a parallel loop, since the others run at the same time; make the loop serial");
    }
    if (frames_[frame].kind == Kind::Apart) fail("a function that is differentiated cannot leave a loop around it");
  }
  emitter_.set(frames_[scope.frame].left, emitter_.number(Type::Bool, 1));
  frames_.back().exits.insert(scope.frame);
  guard_rest({scope.frame});
}

Variable FlowBuilder::declare_before(Scope scope, Type type) {
  Emitter prologue(emitter_.task(), frames_[scope.frame].then_block);
  return prologue.declare(prologue.number(type, 0));
}

void FlowBuilder::end_scope() {
  close_guards();
  Frame scope = close();
  scope.parent->insert(scope.start, std::move(scope.then_block));
  guard_rest(scope.exits);
}

void FlowBuilder::begin_apart() { open(Kind::Apart, {}); }

Block FlowBuilder::end_apart() {
  close_guards();
  return close().block;
}

void FlowBuilder::begin_if(Value condition) { open(Kind::Then, {condition}); }

void FlowBuilder::begin_else() {
  close_guards();
  Frame& frame = frames_.back();
  frame.kind = Kind::Else;
  frame.then_block = std::exchange(frame.block, {});
}

std::vector<Value> FlowBuilder::end_if(std::span<const Value> from_then, std::span<const Value> from_else) {
  close_guards();
  if (frames_.back().kind == Kind::Then) begin_else();
  Frame frame = close();
  for (size_t i = 0; i < from_then.size(); ++i) {
    const Type type = promote(from_then[i].type, from_else[i].type);
    frame.then_block.yields.push_back(Emitter(emitter_.task(), frame.then_block).cast(from_then[i], type));
    frame.block.yields.push_back(Emitter(emitter_.task(), frame.block).cast(from_else[i], type));
  }
  std::vector<Value> results = emitter_.branch(frame.operands[0], std::move(frame.then_block), std::move(frame.block));
  guard_rest(frame.exits);
  return results;
}

Value FlowBuilder::begin_loop(Value begin, Value end) {
  if (std::ranges::count(frames_, Kind::Loop, &Frame::kind) >= kMaxLoopNesting) {
    fail<Unsupported>("serial loops nest more than {} deep, the limit; each axis of a loop counts", kMaxLoopNesting);
  }
  return open(Kind::Loop, {begin, end}).block.arguments.emplace_back(emitter_.task().new_value(begin.type));
}

std::vector<Value> FlowBuilder::begin_parallel(std::vector<Value> bounds) {
  Frame& frame = open(Kind::Parallel, std::move(bounds));
  frame.block.arguments.resize(frame.operands.size() / 2);
  for (Value& index : frame.block.arguments) index = emitter_.task().new_value(Type::I32);
  return frame.block.arguments;
}

void FlowBuilder::end_loop() {
  close_guards();
  if (frames_.back().kind == Kind::Loop) frames_.back().block.yields = {still_inside(frames_.back().exits)};
  Frame frame = close();
  // A trip starts only if no scope was left. Saying so spares the loop from carrying the flags.
  Block trip_start;
  Emitter prologue(emitter_.task(), trip_start);
  for (const size_t scope : frame.exits) prologue.set(frames_[scope].left, prologue.number(Type::Bool, 0));
  frame.block.insert(0, std::move(trip_start));
  Instruction loop{.op = frame.kind == Kind::Loop ? Op::Loop : Op::Parallel, .operands = std::move(frame.operands)};
  loop.regions.push_back(std::move(frame.block));
  emitter_.emit(std::move(loop));
  guard_rest(frame.exits);
}

}  // namespace pullback::compiler
