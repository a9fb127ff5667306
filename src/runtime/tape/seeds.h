// A gradient that the user wrote is a *seed*, which a backward pass carries back. One that a pass computed is not.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "runtime/tape/tape.h"

namespace pullback::runtime {

/// Whether any seed is not zero.
bool has_seed(const std::shared_ptr<Field>& field);

/// Before a write to a gradient. Unless it is sure to replace all of `box`, what a pass has computed there can no
/// longer be told from the seed. `describe` says who writes.
void note_mixed_seeds(Field& field, const Box& box, bool replaces, const std::function<std::string()>& describe);
/// The same before a task.
void note_mixed_seeds(const Program& program, size_t task, std::span<const Scalar> parameters);

/// Throws `GradientError` if the tape's backward pass would carry such a mixture back.
void refuse_mixed_seeds(const Tape& tape);

/// Gives a backward pass gradients of its own, which hold only the seeds. What earlier tapes left is kept out, so that
/// it is not carried back a second time, and added afterwards. A gradient with nothing else in it serves as it is.
class EarlierGradients {
 public:
  EarlierGradients(const std::set<std::shared_ptr<Field>>& fields, const Field& loss, Mover* mover);
  EarlierGradients(const EarlierGradients&) = delete;
  EarlierGradients& operator=(const EarlierGradients&) = delete;
  ~EarlierGradients();

 private:
  Mover* mover_;
  std::vector<std::pair<std::shared_ptr<Field>, std::shared_ptr<Field>>> earlier_;
};

}  // namespace pullback::runtime
