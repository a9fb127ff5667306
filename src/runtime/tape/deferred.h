#pragma once

#include <map>
#include <memory>

#include "runtime/storage/cell_copy.h"
#include "runtime/tape/tape.h"

namespace pullback::runtime {

/// Gradients of fields that pass from one deferred tape to the one before it, apart from those that the user sees.
using Adjoints = std::map<std::shared_ptr<Field>, Block>;

/// A tape whose backward pass comes later, and any number of times, whatever happens to its fields meanwhile.
///
/// The cells that it needs are copied only when something is about to change their field, so a backward pass that
/// comes first costs no copy.
class DeferredTape final : public Field::Dependant {
 public:
  static std::shared_ptr<DeferredTape> make(std::shared_ptr<Tape> tape);

  const std::shared_ptr<Tape>& tape() const { return tape_; }
  bool has_partners() const { return has_partners_; }
  /// Keeps the cells that it needs of each external field, and takes that field's memory and gradient away.
  void let_go_of_arrays(ArrayCopies& copies);
  /// Carries `adjoints` back, along with the gradients that external fields have been lent for this one pass. No
  /// field's values change.
  void reverse(Launcher& launcher, Adjoints& adjoints, NumberAdjoints* numbers = nullptr);

 private:
  std::vector<Box> wanted_cells(Field& field) const;
  void save(Field& field) override;
  void restore_array(Field& array, const std::vector<CellCopy>& cells) const;

  std::shared_ptr<Tape> tape_;
  Snapshot saved_;
  std::map<Field*, std::vector<CellCopy>> arrays_;
  bool has_partners_ = false;
};

}  // namespace pullback::runtime
