#pragma once

#include <map>
#include <set>
#include <vector>

#include "runtime/storage/box.h"
#include "runtime/storage/mover.h"

namespace pullback::runtime {

/// The contents that parts of fields had when each was first saved. Unlike the undo log, it can be restored any
/// number of times.
class Snapshot {
 public:
  Snapshot() = default;
  /// With a `mover`, derivatives are saved and restored along with the values.
  explicit Snapshot(Mover* mover) : mover_(mover) {}

  /// Does nothing if it can tell that it has these cells already. It may also take in the rest of the field. It always
  /// does of one that is resizable, and restores the cells that are added later to zero.
  void save(Field& field, const Box& box);
  /// Saves the present contents of all the cells that `other` has.
  void save_cells_of(const Snapshot& other);
  /// Takes over from a later snapshot the cells that this one lacks.
  void absorb(Snapshot later);
  void restore() const;

  size_t bytes() const { return bytes_; }
  bool operator==(const Snapshot& other) const;

 private:
  struct Part {
    Field* field;
    Box box;
    std::shared_ptr<void> contents;  ///< The bytes, or with a mover a field.

    std::byte* bytes() const { return static_cast<std::byte*>(contents.get()); }
  };
  struct Coverage {
    std::set<Box> boxes;
    Box largest;
    size_t bytes = 0;
    std::shared_ptr<const void> pin;
  };

  Part copy_of(Field& field, const Box& box) const;
  void put_back(const Part& part) const;
  bool covers(Field* field, const Box& box) const;
  void add(Part part);

  Mover* mover_ = nullptr;
  std::vector<Part> parts_;
  std::map<Field*, Coverage> coverage_;
  size_t bytes_ = 0;
};

}  // namespace pullback::runtime
