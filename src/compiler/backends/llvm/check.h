#pragma once

#include <llvm/Support/Error.h>

#include "core/fail.h"

namespace pullback::compiler::llvm_backend {

/// Turns a failure of LLVM into an `InternalError`.
inline void check(llvm::Error error) {
  if (error) fail<InternalError>("LLVM: {}", llvm::toString(std::move(error)));
}

template <class T>
T check(llvm::Expected<T> outcome) {
  check(outcome.takeError());
  return std::move(*outcome);
}

}  // namespace pullback::compiler::llvm_backend
