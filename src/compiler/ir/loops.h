#pragma once

#include <cstdint>

namespace pullback::compiler {

/// The `immediate` of a loop whose trips are stretches of another loop's, and which therefore usually makes only one.
constexpr uint64_t kOverStretches = 1;

}  // namespace pullback::compiler
