#include "default_driver.h"

#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>

#include "controls.h"

namespace pullback::simulated_gpu {
namespace {

[[maybe_unused]] const int chosen = [] {
  const char* given = std::getenv("PULLBACK_CUDA_DRIVER");
  return given != nullptr && *given != '\0' ? 0 : setenv("PULLBACK_CUDA_DRIVER", path(), /*replace=*/1);
}();

}  // namespace

const char* path() { return PULLBACK_SIMULATOR_PATH; }

void set(const char* name, int64_t value) {
  static void* const kLibrary = dlopen(path(), RTLD_NOW | RTLD_LOCAL);
  if (kLibrary == nullptr) throw std::runtime_error("the simulator cannot be loaded");
  reinterpret_cast<decltype(&pullbackSimulatorSet)>(dlsym(kLibrary, "pullbackSimulatorSet"))(name, value);
}

}  // namespace pullback::simulated_gpu
