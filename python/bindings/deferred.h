#pragma once

#include "bindings.h"

namespace pullback::python {

/// False while PyTorch's grad mode is not the one that the open tape was told of. Launches are then Python's to make.
bool grad_mode_is_expected();

void bind_deferred(nb::module_& module);

}  // namespace pullback::python
