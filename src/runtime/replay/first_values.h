#pragma once

#include <optional>
#include <vector>

#include "runtime/storage/cell_copy.h"

namespace pullback::runtime {

/// What a field held when a recording began, as far as running the recording again depends on it.
///
/// A cell is *live* if it may be read before it is surely stored to. Only live cells are copied, and only when they are
/// about to change. So constants cost nothing, and neither does state that is worked out before it is used.
class FirstValues final : public Field::Dependant, public std::enable_shared_from_this<FirstValues> {
 public:
  explicit FirstValues(std::shared_ptr<Field> field);

  void note_read(const Box& box);
  /// Before the write. It `fills` the box if it is sure to store to every component of every cell.
  void note_write(const Box& box, bool fills);
  /// Whether it has no more use for such notes.
  bool is_complete() const { return is_complete_; }
  bool may_be_live(const Box& box) const { return live_.meets(box); }
  /// Whether some live cells are not saved.
  bool needs_present_values() const;

  // One of these follows the last note.
  void save_live_cells();
  void await_changes();
  /// For an array that is about to lose its memory.
  void keep(CellCopy present) { present_ = std::move(present); }

  /// The cells that are not live may hold anything.
  CellCopy recall(const Box& box) const;

 private:
  void save(Field& /*field*/) override { save_live_cells(); }
  void save(const Box& box);
  bool is_settled(const Box& box) const;
  void settle(Box box);

  std::shared_ptr<Field> field_;
  Box whole_;
  BoxSet live_;
  /// Some of the cells that have been saved or filled. Unlike a `BoxSet`, it has no others.
  std::vector<Box> settled_;
  bool is_complete_ = false;
  std::vector<CellCopy> saved_;  ///< Where they overlap, the earliest counts.
  size_t saved_bytes_ = 0;
  std::optional<CellCopy> present_;
};

}  // namespace pullback::runtime
