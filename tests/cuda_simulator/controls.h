// What the simulated driver offers to tests beyond CUDA's own calls. README.md lists the names. An unknown name aborts,
// so that a misspelt one cannot make a test pass.
#pragma once

#include <cstdint>

extern "C" {

__attribute__((visibility("default"))) void pullbackSimulatorSet(const char* name, int64_t value);
__attribute__((visibility("default"))) int64_t pullbackSimulatorGet(const char* name);
}
