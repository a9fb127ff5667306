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

/// Gives a backward pass gradients of its own, which hold only the seeds. What earlier tapes left is kept out, so that
/// it is not carried back a second time, and added afterwards. A gradient with nothing else in it serves as it is.
class EarlierGradients {
 public:
  EarlierGradients(const std::set<std::shared_ptr<Field>>& fields, const Field& loss);
  EarlierGradients(const EarlierGradients&) = delete;
  EarlierGradients& operator=(const EarlierGradients&) = delete;
  ~EarlierGradients();

 private:
  std::vector<std::pair<std::shared_ptr<Field>, Block>> planes_;
};

}  // namespace pullback::runtime
