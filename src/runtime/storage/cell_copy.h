#pragma once

#include <map>
#include <memory>

#include "runtime/storage/field.h"

namespace pullback::runtime {

/// The contents of a box of cells, packed in the order of memory. Copies of it share them.
struct CellCopy {
  static CellCopy of(const Field& field, const Box& box) { return of(field, field.region(box), box); }
  /// From other memory that is laid out like the field.
  static CellCopy of(const Field& field, const Block& memory, const Box& box) {
    return of(field, field.region_in(memory, box), box);
  }
  void put_in(const Field& field, const Block& memory) const;

  Box box;
  Block contents;

 private:
  static CellCopy of(const Field& field, const Region& region, const Box& box);
};

/// The copies that have been taken of an array that has not changed since, so that none is taken twice.
class CellCopies {
 public:
  /// It may have more cells than were asked for.
  const CellCopy& take(const Field& array, const Box& box);

 private:
  std::map<Box, CellCopy> copies_;
};

using ArrayCopies = std::map<const Field*, std::shared_ptr<CellCopies>>;

/// From the array's entry in `copies`, which is made if there is none.
const CellCopy& take_copy(ArrayCopies& copies, const Field& array, const Box& box);

}  // namespace pullback::runtime
