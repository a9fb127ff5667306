#pragma once

#include "runtime/launch/device.h"
#include "runtime/launch/options.h"
#include "runtime/launch/warnings.h"

namespace pullback::runtime {

/// Runs each task to its end, in machine code or the interpreter: cuts it into chunks, and chooses threads and how they
/// share additions. `options` and `warnings` must outlive it.
std::unique_ptr<Device> make_cpu_device(const Options& options, Warnings& warnings);

}  // namespace pullback::runtime
