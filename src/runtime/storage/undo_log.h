#pragma once

#include <deque>

#include "runtime/storage/arena.h"
#include "runtime/storage/box.h"
#include "runtime/storage/field.h"

namespace pullback::runtime {

/// The contents that cells had before they were overwritten. Moving through the log swaps its contents with the
/// fields', so going back and then forward again restores every bit without running any kernel.
class UndoLog {
 public:
  /// Notes the present contents of `box`. Only while at the end of the log.
  void save(Field& field, const Box& box);

  /// What `save` would add to `bytes`.
  static size_t cost(const Field& field, const Box& box);

  size_t size() const { return runs_.size(); }
  size_t bytes() const { return contents_.used() + runs_.size() * sizeof(Run); }
  /// Puts the saved cells as they were when the log had `position` entries.
  void seek(size_t position) noexcept;

 private:
  struct Run {
    Field* field;
    int32_t cell;
    int32_t count;
    std::byte* contents;
  };

  static void swap(const Run& run) noexcept;

  Arena contents_;
  std::deque<Run> runs_;
  size_t position_ = 0;
};

}  // namespace pullback::runtime
