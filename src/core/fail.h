#pragma once

#include <fmt/core.h>

#include <utility>

#include "pullback/error.h"

namespace pullback {

/// Throws `Exception` with a formatted message.
template <class Exception = InvalidArgument, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Exception(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace pullback
