#pragma once

#include "runtime/launch/device.h"
#include "runtime/launch/options.h"
#include "runtime/launch/warnings.h"

namespace pullback::runtime {

/// The first NVIDIA GPU. Throws `Unsupported`, with the cause, if there is none that can be used. `options` and
/// `warnings` must outlive it.
std::unique_ptr<Device> make_gpu_device(const Options& options, Warnings& warnings);

}  // namespace pullback::runtime
