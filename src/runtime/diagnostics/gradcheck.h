#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/session/session.h"

namespace pullback::runtime {

struct GradcheckOptions {
  /// Empty for every field with a gradient but the loss.
  std::vector<std::shared_ptr<Field>> inputs;
  /// Relative to the size of an input's values, and to that of the derivative. The defaults suit the types.
  std::optional<double> step;
  std::optional<double> tolerance;
  /// Otherwise a loss that changes with no input is an error, since nothing was checked.
  bool accept_constant_loss = false;
};

/// Compares the tape's gradient of `loss`, which `compute` works out, with central differences. On a mismatch it throws
/// `GradientError`, naming the input and the first launch that disagrees.
///
/// `compute` runs many times, each from the present contents of all fields and with the same random numbers. Fields
/// and gradients end as they began.
void gradcheck(Session& session, const std::function<void()>& compute, const std::shared_ptr<Field>& loss,
               const GradcheckOptions& options = {});

}  // namespace pullback::runtime
