// Each thread takes one iteration at a time, and then the one that is a whole grid further on.
#include "compiler/backends/llvm/gpu/threads.h"

#include "compiler/backends/llvm/blocks.h"
#include "compiler/backends/llvm/gpu/cooperation.h"
#include "compiler/backends/llvm/gpu/elements.h"
#include "compiler/backends/llvm/gpu/slots.h"
#include "compiler/ir/faults.h"
#include "core/fail.h"

namespace pullback::compiler::llvm_backend {
namespace {

using gpu::Store;
using Kind = ThreadBuilder::Kind;

bool has_op(const Task& task, Op op) {
  bool found = false;
  walk(task.body, [&](const Instruction& instruction) { found = found || instruction.op == op; });
  return found;
}

class ThreadEmitter final : BlockEmitter {
 public:
  ThreadEmitter(ThreadBuilder& builder, const AnalysedTask& task, const Promises& promises)
      : BlockEmitter(builder, task.task, std::vector<Spread>(task.task.axes.size())),
        thread_(builder),
        analysed_(task),
        may_grow_(promises.variant.undoable),
        records_(builder),
        elements_(builder, records_, task, promises, values_),
        depth_(builder.variable(builder.word(0))) {
    if (has_op(task_, Op::Push))
      stack_.emplace(builder, records_, Slots::Stores{Store::Stack, Store::StackPool, 0}, sizeof(uint64_t), may_grow_);
    if (task_.slot_size != 0)
      kept_.emplace(builder, records_, Slots::Stores{Store::Kept, Store::KeptPool, 1}, task_.slot_size, may_grow_);
  }

  void emit() {
    // A thread that stops early must still take part in the reductions, so it only leaves this function.
    builder_.in_function_of_its_own([&] { emit_iterations(); });
    elements_.finish();
    builder_.CreateRet(builder_.getInt32(1));
  }

 private:
  Word extent(size_t axis) {
    const auto [begin, end] = task_.axes[axis];
    if (begin.kind != Bound::Kind::Constant || end.kind != Bound::Kind::Constant)
      return thread_.argument(Kind::Extent, static_cast<int>(axis));
    return thread_.word(std::max<int64_t>(1, int64_t{end.value} - begin.value));
  }

  Word count_iterations() {
    Word count = thread_.word(1);
    for (size_t axis = 0; axis < task_.axes.size(); ++axis) count = count * extent(axis);
    return count;
  }

  // Its own records do not stop a launch, so that the lowest iteration is found and every stray is listed.
  llvm::Value* may_start() {
    const Word status = thread_.address_of(Store::Status);
    const Word both = thread_.load(PULLBACK_STATUS(status, paused));
    const auto allows = [&](Word launch) {
      return builder_.CreateOr(launch.is(0), launch.is(thread_.argument(Kind::Launch)));
    };
    llvm::Value* not_paused = allows(both & UINT32_MAX);
    return builder_.CreateAnd(not_paused, allows(both >> 32));
  }

  void emit_iterations() {
    const Word own = thread_.block() * threads_per_block(task_) + thread_.thread_in_block();
    const Word threads = thread_.argument(Kind::Threads);
    const Word count = count_iterations();
    builder_.return_unless(own.below(threads));
    builder_.return_unless(may_start());
    thread_.when(builder_.CreateAnd(own.is(0), thread_.argument(Kind::IsLong).is_not(0)),
                 [&] { records_.look_for_interrupt(); });
    if (stack_) stack_->begin(own, threads);
    thread_.for_range(own, count, threads, [&](Word step) {
      emit_iteration(task_.is_reverse && task_.ordered ? count - 1 - step : step, count);
      builder_.return_unless(builder_.CreateNot(records_.has_failed()));
      if (!task_.axes.empty()) emit_poll();
    });
  }

  void emit_iteration(Word iteration, Word count) {
    records_.begin_iteration(iteration);
    // Division is far quicker in 32 bits.
    const auto* known = llvm::dyn_cast<llvm::ConstantInt>(count.value);
    llvm::Type* type =
        known != nullptr && known->getZExtValue() <= UINT32_MAX ? builder_.getInt32Ty() : builder_.getInt64Ty();
    llvm::Value* rest = thread_.from_word(iteration, type);
    for (size_t axis = task_.axes.size(); axis-- > 0;) {
      llvm::Value* step = rest;
      if (axis != 0) {
        llvm::Value* length = thread_.from_word(extent(axis), type);
        rest = builder_.CreateUDiv(step, length);
        step = builder_.CreateSub(step, builder_.CreateMul(rest, length));
      }
      const Bound bound = task_.axes[axis].begin;
      const Word begin = bound.kind == Bound::Kind::Constant ? thread_.word(static_cast<uint64_t>(bound.value))
                                                             : thread_.argument(Kind::Begin, static_cast<int>(axis));
      define(task_.body.arguments[axis], thread_.from_word(begin + thread_.word(step), builder_.getInt32Ty()));
    }

    const auto moves = [&] { return thread_.address_of(Store::KeptMoves) + iteration * sizeof(uint64_t); };
    const auto has_moves = [&] { return thread_.room_in(Store::KeptMoves).is_not(0); };
    depth_.set(thread_.word(0));
    if (kept_) kept_->begin(iteration, count);
    if (kept_ && task_.is_reverse) thread_.when(has_moves(), [&] { kept_->follow(thread_.load(moves())); });
    emit_block(task_.body, builder_.all_lanes());
    if (kept_ && !task_.is_reverse && may_grow_)
      thread_.when(has_moves(), [&] { thread_.store(moves(), kept_->moved()); });
  }

  size_t emit_effect(std::span<const Instruction> code, llvm::Value* /*active*/) override {
    const Instruction& instruction = code.front();
    const auto operand = [&](size_t i) { return values_.at(instruction.operands[i]).value; };
    llvm::Value* result = nullptr;
    if (is_access(instruction.op)) {
      const Access& access = analysed_.accesses.of(instruction);
      const Buffer& buffer = analysed_.buffer_of(access);
      const bool is_shared = task_.block_size != 0 && buffer.is_scratch;
      result = is_shared ? emit_shared_access(thread_, buffer, instruction, values_) : elements_.emit(access);
    } else if (instruction.op == Op::Meet) {
      result = emit_meeting(thread_, instruction, values_);
    } else if (instruction.op == Op::Report) {
      emit_report(instruction);
    } else if (instruction.op == Op::Push) {
      stack_->store(stack_->make_room(depth_.get()), operand(0));
      depth_.set(depth_.get() + 1);
    } else if (instruction.op == Op::Pop) {
      depth_.set(depth_.get() - 1);
      result = stack_->load(depth_.get(), type_of(instruction.result()));
    } else if (instruction.op == Op::Keep) {
      // The area always has room for the slots that are constants.
      const Word slot = thread_.word(operand(1));
      result = operand(0);
      kept_->store(spreads_.is_constant(instruction.operands[1]) ? slot : kept_->make_room(slot), result);
    } else {
      result = kept_->load(thread_.word(operand(0)), type_of(instruction.result()));
    }
    if (!instruction.results.empty()) define(instruction.result(), result);
    return 1;
  }

  void emit_report(const Instruction& report) {
    const bool is_fatal = analysed_.signature.messages[report.immediate].fatal;
    if (is_fatal && 2 * report.operands.size() >= gpu::Status::kFaultWords) {
      fail<Unsupported>("an assert in kernel {} shows {} numbers, but on a GPU the limit is {}",
                        analysed_.signature.name, report.operands.size(), gpu::Status::kFaultWords / 2 - 1);
    }
    std::vector<Word> words;
    for (const Value operand : report.operands) {
      llvm::Value* value = values_.at(operand).value;
      const Word bits =
          thread_.word(is_signed(operand.type) ? builder_.CreateSExt(value, builder_.getInt64Ty()) : value);
      words.push_back(bits);
      if (is_fatal) words.push_back(bits >> 32);
    }
    const auto message = static_cast<int>(report.immediate);
    if (message != analysed_.signature.fault_message)
      return is_fatal ? records_.fail(message, words) : records_.print(message, words);
    const Word token = words.front();
    builder_.branch((token & Token::kFatal).is_not(0), [&] { records_.fail(message, words); },
                    [&] { records_.note_warning(token >> Token::kSiteShift | gpu::WarningRecord::kToken, token); });
  }

  llvm::Value* parameter(size_t number, Type type) override {
    return thread_.from_word(thread_.argument(Kind::Parameter, static_cast<int>(number)), builder_.memory_type(type));
  }

  // A loop that searches beyond a field would never end, nor would one that waits for a thread which has run out of
  // room.
  llvm::Value* may_go_on() override {
    llvm::Value* is_quiet = records_.look_for_interrupt();
    is_quiet = builder_.CreateAnd(is_quiet, builder_.CreateNot(records_.has_failed()));
    return may_grow_ ? builder_.CreateAnd(is_quiet, builder_.CreateNot(is_held_up(thread_))) : is_quiet;
  }

  ThreadBuilder& thread_;
  const AnalysedTask& analysed_;
  bool may_grow_;
  RecordEmitter records_;
  ElementEmitter elements_;
  ThreadBuilder::Variable depth_;
  std::optional<Slots> stack_;
  std::optional<Slots> kept_;
};

}  // namespace

int threads_per_block(const Task& task) { return task.block_size != 0 ? task.block_size : gpu::kBlockThreads; }

void emit_thread(ThreadBuilder& builder, const AnalysedTask& task, const Promises& promises) {
  ThreadEmitter(builder, task, promises).emit();
}

}  // namespace pullback::compiler::llvm_backend
