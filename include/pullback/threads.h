#pragma once

#include "pullback/export.h"

namespace pullback {

/// The most threads that one operator or kernel uses: the last value given to `set_thread_count`, otherwise
/// `PULLBACK_THREADS`, otherwise the CPUs that this process may run on.
/// Throws `InvalidArgument` if `PULLBACK_THREADS` is needed and is not a number from 1 to 1024.
PULLBACK_API int thread_count();

/// `count` is from 1 to 1024, or 0 to go back to the default.
PULLBACK_API void set_thread_count(int count);

}  // namespace pullback
