#pragma once

#include "pullback/export.h"

namespace pullback::acl {

/// Reads and applies the JSON file given to aclInit or aclnnInit. A null or empty path changes nothing.
PULLBACK_API void load_configuration(const char* path);

}  // namespace pullback::acl
