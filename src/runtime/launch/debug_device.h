#pragma once

#include <memory>

#include "runtime/launch/device.h"

namespace pullback::runtime {

/// Runs launches on `device`, and throws `GradientError` when a reverse task gives a gradient a NaN or an infinity.
std::unique_ptr<Device> make_debug_device(std::unique_ptr<Device> device);

}  // namespace pullback::runtime
