// PULLBACK_TRACE and PULLBACK_DUMP, which record each operator call for the pullback command.
#pragma once

#include <functional>

#include "acl/objects/objects.h"

namespace pullback::acl {

/// `work`, followed by the recording that the environment asks for. It takes the addresses that the call's tensors have
/// now, so their handles must be live.
std::function<void()> traced(const Executor& call, std::function<void()> work);

}  // namespace pullback::acl
