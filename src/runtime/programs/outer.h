#pragma once

#include "runtime/launch/launch.h"
#include "runtime/programs/operation.h"
#include "runtime/storage/mover.h"

namespace pullback::runtime {

/// The modes around a derivative that is being worked out. They differentiate that work, so all of it goes through
/// here: each task becomes an ordinary launch, and so does each copy. The locals of such a task must be fields.
class Outer : public Launcher, public Mover {
 public:
  /// For `Launch::keep_in`.
  virtual std::unique_ptr<KeptStore> make_kept_store() = 0;
  virtual void operate(Operation operation) = 0;
  /// Calls `replay`, which runs a step of a `no_grad` call again.
  virtual void without_gradient(const std::function<void()>& replay) = 0;
  /// Throws what `apply` could not.
  virtual void check() = 0;

  /// How many times over a saved value takes memory, with its duals.
  virtual size_t copies() const = 0;

 protected:
  ~Outer() = default;
};

}  // namespace pullback::runtime
