#pragma once

namespace pullback::python {

/// Creates the module `pullback._native`. It lives in the library of `_core`, so operators and kernels share their
/// threads and their exceptions.
void bind_operators();

}  // namespace pullback::python
