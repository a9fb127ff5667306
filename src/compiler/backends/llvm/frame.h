#pragma once

#include <cstddef>

namespace llvm {
class Module;
}

namespace pullback::compiler::llvm_backend {

/// The arguments that a task's function and its pieces begin with.
enum Argument : unsigned char { kContextArgument, kFrameArgument, kFirstGroupArgument, kEndGroupArgument };

constexpr size_t kFrameAlignment = 64;

/// The pieces of a task are emitted as if they were one function, so they use each other's values and stack slots.
/// This moves all such into the *frame*, which the caller provides, and gives its size in bytes.
size_t share_through_frame(llvm::Module& module);

}  // namespace pullback::compiler::llvm_backend
