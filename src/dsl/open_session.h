#pragma once

#include <functional>
#include <string>

#include "pullback/kernels/runtime.h"
#include "runtime/session/session.h"

namespace pullback::kernels::detail {

/// On the device that the options or the environment choose. `warn` hears why, if the CPU takes a GPU's place.
runtime::Session open_session(const RuntimeOptions& options, const std::function<void(const std::string&)>& warn);

}  // namespace pullback::kernels::detail
