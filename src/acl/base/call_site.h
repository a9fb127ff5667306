// Where in the user's program a call was made.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>

namespace pullback::acl {

/// Addresses of instructions, the innermost first. Unused places are zero.
using Frames = std::array<uintptr_t, 24>;
using CallSite = std::shared_ptr<const Frames>;

/// The calling thread's stack, or null unless PULLBACK_CHECK is on.
CallSite call_site();

/// One indented line for each of the user's frames. Slow, since it reads the program's debug information.
std::string describe(const Frames& frames);

}  // namespace pullback::acl
