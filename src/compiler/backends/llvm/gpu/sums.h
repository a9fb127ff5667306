// Sums that several threads make into one element, other than with the hardware's atomics.
#pragma once

#include "compiler/backends/llvm/gpu/records.h"

namespace pullback::compiler::llvm_backend {

/// A reduction is a fixed tree in each block, and then one over the blocks, which the last of them to finish makes.
/// All the threads of a launch must call these: the first for each reduction in order, and then the second.
/// `sum` has the bits of a double or an integer, and `key` is zero if the thread added nothing.
void leave_partial_sum(ThreadBuilder& builder, size_t reduction, Word sum, Word key, bool is_float);
void finish_reductions(ThreadBuilder& builder, size_t count);

/// For `Concurrency::Widened` and `Exact`. They give false if the table is full, as strays can make it, and the
/// addition is still to be made.
llvm::Value* add_widened(ThreadBuilder& builder, Word key, llvm::Value* term);
llvm::Value* list_term(ThreadBuilder& builder, RecordEmitter& records, Word key, llvm::Value* term);

/// Moves an `F32` into the table of `add_widened`, if that has room, and leaves zero.
void spill(ThreadBuilder& builder, Word address);

/// The bodies of the fixed kernels that finish those two: for one term, and for one entry of the table.
void round_term(ThreadBuilder& builder, Word term, Word terms);
void add_pending_sum(ThreadBuilder& builder, Word entry, bool is_exact);

}  // namespace pullback::compiler::llvm_backend
