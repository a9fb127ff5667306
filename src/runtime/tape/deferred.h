#pragma once

#include <map>
#include <memory>

#include "runtime/tape/tape.h"

namespace pullback::runtime {

/// Gradients of fields that pass from one deferred tape to the one before it, apart from those that the user sees.
using Adjoints = std::map<std::shared_ptr<Field>, Block>;

/// A tape whose backward pass comes later, and any number of times, whatever happens to its fields meanwhile.
///
/// The cells that it needs are copied only when something is about to change their field, so a backward pass that
/// comes first costs no copy. Of external memory it takes a copy at once.
class DeferredTape final : public Field::Dependant {
 public:
  static std::shared_ptr<DeferredTape> make(std::shared_ptr<Tape> tape);

  const std::shared_ptr<Tape>& tape() const { return tape_; }
  /// Carries `adjoints` back, along with the gradients of the external fields. No field's values change.
  void reverse(Launcher& launcher, Adjoints& adjoints, NumberAdjoints* numbers = nullptr);

 private:
  void save(Field& field) override;

  std::shared_ptr<Tape> tape_;
  Snapshot saved_;
  bool has_partners_ = false;
};

}  // namespace pullback::runtime
