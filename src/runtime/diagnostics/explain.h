#pragma once

#include <string>

#include "runtime/tape/tape.h"

namespace pullback::runtime {

struct Explanation {
  bool reaches_loss = false;
  std::string text;
};

/// Follows `field` forward through the recorded steps, and says whether it reaches the loss or where its chains end.
/// It follows what each kernel may do; which branches ran is not recorded.
Explanation explain(const Tape& tape, const Field& field);

}  // namespace pullback::runtime
