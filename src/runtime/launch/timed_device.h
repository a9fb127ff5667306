#pragma once

#include <memory>

#include "runtime/launch/device.h"
#include "runtime/launch/options.h"

namespace pullback::runtime {

/// `device`, with each run waited for and told to `Options::profile`. The options must outlive it.
std::unique_ptr<Device> make_timed_device(std::unique_ptr<Device> device, const Options& options);

}  // namespace pullback::runtime
