#pragma once

#include <string>

#include "runtime/session/session.h"

namespace pullback::runtime {

struct Explanation {
  bool reaches_loss = false;
  std::string text;
};

/// Follows `field` forward through the recorded steps, and says whether it reaches the loss or where its chains end.
/// It follows what each kernel may do; which branches ran is not recorded. It also names the kinks that were hit
/// exactly, in launches whose fields still hold what they read.
Explanation explain(Session& session, const Tape& tape, const Field& field);

}  // namespace pullback::runtime
