#pragma once

/// Marks an operator's two calls as exported.
#define ACLNN_API __attribute__((visibility("default")))
