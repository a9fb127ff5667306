// A gradient that the user wrote is a *seed*, which a backward pass carries back. One that a pass computed is not.
#pragma once

#include <memory>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "runtime/programs/program.h"

namespace pullback::runtime {

/// Whether any seed is not zero.
bool has_seed(const std::shared_ptr<Field>& field);

/// Marks the gradients in which a launch of `runnable` leaves it unknown which elements are seeds.
void note_doubtful_seeds(const Program& program, const Runnable& runnable, std::span<const Box> boxes);

/// What earlier tapes left in the gradients, kept out of a backward pass so that it is not carried back a second time,
/// and added to the new gradients afterwards. Seeds stay.
class EarlierGradients {
 public:
  EarlierGradients(const std::set<std::shared_ptr<Field>>& fields, const Field& loss);
  EarlierGradients(const EarlierGradients&) = delete;
  EarlierGradients& operator=(const EarlierGradients&) = delete;
  ~EarlierGradients();

 private:
  std::vector<std::pair<std::shared_ptr<Field>, Memory>> planes_;
};

}  // namespace pullback::runtime
