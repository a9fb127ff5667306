// The two ways to run the threads of a block. Both leave variables, and report the same divergence.
#pragma once

#include <functional>

#include "compiler/ir/emitter.h"
#include "compiler/passes/worker_memory.h"

namespace pullback::compiler {

/// The code of one thread, which may hold `Meet`s.
struct ThreadCode {
  Block body;
  Value thread;  ///< Stands for its index in the block.
  int block_size;
  Value threads;  ///< How many this block has, which may be fewer.
};

/// Emits serial code that does what all the threads of one block do.
void emit_in_lockstep(Signature& signature, Emitter& emitter, WorkerMemory& memory, ThreadCode code);

/// Emits the code of a thread of a native task. There may be more of those than `code.threads`.
void emit_convergent(Signature& signature, Emitter& emitter, ThreadCode code);

/// Whether it is a `Meet` or holds one, and the same for those that the whole block comes to.
bool has_meeting(const Instruction& instruction);
bool has_barrier(const Instruction& instruction);

/// Fails the launch if a thread that others have waited for in vain `has_come` to the meeting at `position`. As on a
/// GPU, it is no fault for such a thread to end.
void report_divergence(Signature& signature, Emitter& emitter, Value has_come, int32_t position);

/// A loop from zero, whose trip `fill` emits for an index.
void emit_counted_loop(Emitter& emitter, Value trips, const std::function<void(Value)>& fill);
/// A loop that ends only when `trip`, whose argument is an `I64`, says so.
void emit_endless_loop(Emitter& emitter, Block trip);

}  // namespace pullback::compiler
