#pragma once

#include <functional>
#include <string>

#include "pullback/error.h"

namespace pullback {

/// The message of the `InvalidArgument` that `action` throws, for tests.
inline std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const InvalidArgument& error) {
    return error.what();
  }
  return "(accepted)";
}

}  // namespace pullback

#define EXPECT_REFUSAL(expression, message) EXPECT_EQ(::pullback::refusal([&] { (void)(expression); }), message)
