#pragma once

#include "pullback/dtype.h"

namespace pullback {

/// The dtype of a complex number's parts, or `dtype` itself.
constexpr DType real_dtype(DType dtype) {
  switch (dtype) {
    case DType::Complex32: return DType::Float16;
    case DType::Complex64: return DType::Float32;
    case DType::Complex128: return DType::Float64;
    default: return dtype;
  }
}

}  // namespace pullback
