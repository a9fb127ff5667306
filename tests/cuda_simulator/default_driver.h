// A program that links `pullback_simulated_gpu` runs on the simulator, unless PULLBACK_CUDA_DRIVER names another
// driver.
#pragma once

#include <cstdint>

namespace pullback::simulated_gpu {

/// The simulator's file.
const char* path();
/// As `pullbackSimulatorSet`, which cannot be linked without hiding the calls of a real driver.
void set(const char* name, int64_t value);

}  // namespace pullback::simulated_gpu
