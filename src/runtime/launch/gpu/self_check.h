#pragma once

#include "compiler/backends/gpu.h"
#include "runtime/launch/device.h"

namespace pullback::runtime::gpu {

/// Runs a small kernel on the device and in the interpreter, and throws `Unsupported` unless they agree. A pass is
/// remembered under `identity`, for the process and in the compiler's cache.
void require_self_test(Device& device, const std::string& identity, compiler::gpu::Compiler& compiler);

}  // namespace pullback::runtime::gpu
