#include <algorithm>
#include <utility>

#include "compiler/ir/blocks.h"
#include "compiler/passes/block_loop.h"
#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

constexpr int kColumns = WorkerMemory::kColumns;
constexpr int64_t kMaxRows = 256;
constexpr int64_t kScratchBudget = int64_t{64} << 20;
// What any GPU gives a block unasked. Each array may need padding.
constexpr int64_t kNativeSharedBytes = int64_t{48} << 10;

bool has_blocks(const Signature& signature, const Instruction& loop) {
  bool found = false;
  walk(loop.regions[0],
       [&](const Instruction& each) { found = found || each.op == Op::Meet || is_shared_access(signature, each); });
  return found;
}

// Shared memory has no atomics on small types.
bool suits_gpu(const Signature& signature, const Instruction& loop) {
  std::set<int> arrays;
  bool suits = true;
  walk(loop.regions[0], [&](const Instruction& access) {
    if (!is_shared_access(signature, access)) return;
    arrays.insert(access.place.buffer);
    const Type type = signature.buffers[access.place.buffer].type;
    suits = suits && type != Type::F16 && (access.op != Op::Atomic || size_of(type) >= 4);
  });
  int64_t bytes = 0;
  for (const int array : arrays) {
    const Buffer& buffer = signature.buffers[array];
    bytes += (buffer.layout.cells() * size_of(buffer.type) + 7) / 8 * 8 * buffer.layout.components();
  }
  return suits && bytes <= kNativeSharedBytes;
}

void emit_parallel(Emitter& e, Value rows, int columns, Block body, int block_size) {
  const Value zero = e.number(Type::I32, 0);
  Instruction loop{.op = Op::Parallel,
                   .operands = {zero, rows, zero, e.number(Type::I32, columns)},
                   .immediate = static_cast<uint64_t>(block_size)};
  loop.regions.push_back(std::move(body));
  e.emit(std::move(loop));
}

// A block is padded to whole warps. One of the GPU's may run several of ours in turn.
void emit_native(Signature& signature, Emitter& e, const BlockLoop& loop) {
  const int threads = (loop.block_size() + kWarpSize - 1) / kWarpSize * kWarpSize;
  const Value zero = e.number(Type::I32, 0);
  const WorkerMemory memory(signature, zero, zero);
  const Value number = e.task().new_value(Type::I32);
  const Value thread = e.task().new_value(Type::I32);
  Block body = e.region([&] {
    loop.if_in_limits([&] {
      if (!loop.shared_arrays().empty()) {
        e.emit(make_meeting(Meeting::Barrier, {}));
        loop.clear_shared_arrays(memory, thread, threads);
        e.emit(make_meeting(Meeting::Barrier, {}));
      }
      emit_convergent(signature, e, loop.threads_of(number, thread, memory));
    });
  });
  body.arguments = {number, thread};
  emit_parallel(e, loop.blocks(), threads, std::move(body), threads);
}

// Each iteration is a *worker*, which runs a stretch of consecutive blocks in its own part of the scratch buffers. So
// memory does not grow with the number of blocks.
void emit_portable(Signature& signature, Emitter& e, const BlockLoop& loop) {
  const auto whole = [&](int64_t number) { return e.number(Type::I32, static_cast<double>(number)); };
  const Value row = e.task().new_value(Type::I32);
  const Value column = e.task().new_value(Type::I32);
  const Value number = e.task().new_value(Type::I32);
  WorkerMemory memory(signature, row, column);
  for (const int array : loop.shared_arrays()) memory.adopt(array);
  Block block = e.region([&] {
    loop.clear_shared_arrays(memory, whole(0), 1);
    emit_in_lockstep(signature, e, memory, loop.threads_of(number, e.task().new_value(Type::I32), memory));
  });

  const int64_t room = kScratchBudget / (kColumns * memory.bytes_per_worker());
  const int64_t needed = (loop.most_blocks() + kColumns - 1) / kColumns;
  const int64_t most_rows = std::clamp<int64_t>(std::min(room, needed), 1, kMaxRows);
  memory.lay_out(most_rows);
  const Value share = divide_up(e, loop.blocks(), most_rows * kColumns);
  Block body = e.region([&] {
    const Value worker = e.apply(Op::Add, e.apply(Op::Mul, row, whole(kColumns)), column);
    loop.if_in_limits([&] {
      emit_counted_loop(e, share, [&](Value step) {
        e.emit({.op = Op::Add, .results = {number}, .operands = {e.apply(Op::Mul, worker, share), step}});
        e.branch(e.apply(Op::Lt, number, loop.blocks()), std::move(block), {});
      });
    });
  });
  body.arguments = {row, column};
  const Value rows = divide_up(e, loop.blocks(), kColumns);
  emit_parallel(e, e.apply(Op::Min, rows, whole(most_rows)), kColumns, std::move(body), /*block_size=*/0);
}

}  // namespace

bool lower_blocks(Signature& signature, Task& task, bool wants_native) {
  bool changed = false;
  ValueMap<std::optional<int64_t>> constants;
  rewrite_block(task, task.body, [&](Emitter& emitter, Instruction& instruction) {
    if (instruction.op == Op::Const) constants[instruction.result()] = Scalar{instruction.immediate}.as_int();
    if (instruction.op != Op::Parallel) return emitter.append(std::move(instruction));
    if (!has_blocks(signature, instruction)) {
      instruction.immediate = 0;
      return emitter.append(std::move(instruction));
    }
    const bool has_native = wants_native && suits_gpu(signature, instruction);
    const BlockLoop loop(signature, emitter, std::move(instruction), constants);
    if (has_native) emit_native(signature, emitter, loop);
    emit_portable(signature, emitter, loop);
    changed = true;
  });
  return changed;
}

void set_native_tasks_aside(Kernel& kernel) {
  std::optional<Task> native;
  for (Task& task : std::exchange(kernel.tasks, {})) {
    if (task.block_size != 0) {
      native = std::move(task);
      continue;
    }
    if (native && !task.axes.empty()) kernel.native_tasks.emplace_back(kernel.tasks.size(), *std::exchange(native, {}));
    kernel.tasks.push_back(std::move(task));
  }
}

}  // namespace pullback::compiler
