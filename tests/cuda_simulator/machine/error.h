#pragma once

#include <stdexcept>
#include <string>

#include "cuda_api.h"

namespace pullback::simulator {

// Ends a driver call, a compilation or a kernel with one of the driver's codes.
struct Error : std::runtime_error {
  explicit Error(CUresult result, const std::string& message = "") : std::runtime_error(message), code(result) {}
  CUresult code;
};

inline void require(bool condition, CUresult code = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Error(code);
}

}  // namespace pullback::simulator
