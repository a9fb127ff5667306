#pragma once

#include <deque>
#include <map>

#include "runtime/storage/arena.h"
#include "runtime/storage/mover.h"
#include "runtime/storage/saved_cells.h"

namespace pullback::runtime {

/// The contents that cells had before they were overwritten. Moving through the log swaps its contents with the
/// fields', so going back and then forward again restores every bit without running any kernel.
///
/// Each entry has a *moment*, which orders it. One may be added after those of later moments, since a GPU tells of a
/// stray only when the host has moved on.
class UndoLog {
 public:
  /// As for a `Snapshot`.
  explicit UndoLog(Mover* mover) : mover_(mover) {}

  /// Notes the present contents of `box`. These two only while at the end of the log.
  void save(int64_t moment, Field& field, const Box& box);
  void add(int64_t moment, std::shared_ptr<SavedCells> cells);

  /// What `save` would add to `bytes`.
  static size_t cost(const Field& field, const Box& box);

  size_t bytes() const { return bytes_; }
  /// Undoes the entries from `moment` on, and redoes those before it.
  void seek(int64_t moment) noexcept;

 private:
  struct Entry {
    int64_t moment;
    Field* field;  ///< Null if `cells` stands for all that follows.
    std::shared_ptr<SavedCells> cells;
    Box box;
    std::byte* contents;
    std::shared_ptr<Field> copy;  ///< In place of the contents, with a mover.
  };

  void insert(Entry entry);
  void swap(const Entry& entry, SavedCells::Direction direction) const noexcept;

  Mover* mover_;
  std::map<MemorySpace*, Arena> contents_;
  std::deque<Entry> entries_;
  size_t position_ = 0;
  size_t bytes_ = 0;
};

}  // namespace pullback::runtime
