// What the threads of a native task do together.
#pragma once

#include "compiler/backends/llvm/gpu/thread_builder.h"

namespace pullback::compiler::llvm_backend {

/// Gives the result of a `Meet`, if it has one.
llvm::Value* emit_meeting(ThreadBuilder& builder, const Instruction& meeting, const ValueMap<Lanes>& values);

/// The same for an access to a scratch buffer, of which the block's shared memory holds one worker's part.
llvm::Value* emit_shared_access(ThreadBuilder& builder, const Buffer& buffer, const Instruction& access,
                                const ValueMap<Lanes>& values);

}  // namespace pullback::compiler::llvm_backend
