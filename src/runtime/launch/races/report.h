#pragma once

#include "runtime/launch/races/prober.h"

namespace pullback::runtime {

/// Throws `DataRace`, with the element, both iterations and both lines. The race's accesses are among `accesses`.
[[noreturn]] void report_race(const compiler::Signature& signature, const compiler::Accesses& accesses,
                              const Launch& launch, const Race& race);

}  // namespace pullback::runtime
