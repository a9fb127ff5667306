// What every operator header needs, and the lighter form of set-up.
#pragma once

#include "aclnn/acl_meta.h"

extern "C" {
#pragma GCC visibility push(default)

/// May stand in for `aclInit` or accompany it. `configPath` is null or names a JSON file.
aclnnStatus aclnnInit(const char* configPath);
aclnnStatus aclnnFinalize();

#pragma GCC visibility pop
}
