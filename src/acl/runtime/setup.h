#pragma once

#include "pullback/export.h"

namespace pullback::acl {

/// aclnnInit and aclnnFinalize. That pair sets the runtime up just as aclInit and aclFinalize do, and either is enough.
PULLBACK_API void start_aclnn(const char* configuration_path);
PULLBACK_API void finish_aclnn();

/// Why the runtime cannot be used now, or null if it can.
const char* why_not_set_up();

}  // namespace pullback::acl
