#pragma once

#include "bindings.h"
#include "runtime/tape/deferred.h"

namespace pullback::python {

/// What passes from one deferred tape to the one before it.
struct HeldAdjoints {
  HeldAdjoints() = default;
  HeldAdjoints(const HeldAdjoints&) = delete;
  HeldAdjoints& operator=(const HeldAdjoints&) = delete;

  runtime::Adjoints planes;
  runtime::NumberAdjoints numbers;
};

/// Whether PyTorch's grad mode is as the running `differentiable` function assumes, or none is running.
bool grad_mode_is_expected();

void bind_deferred(nb::module_& module);
void bind_replay(nb::module_& module);

}  // namespace pullback::python
