#pragma once

#include <functional>

#include "runtime/storage/field.h"

namespace pullback::runtime {

/// The old contents of those cells of one field that a launch wrote. Each device keeps them in its own way.
class SavedCells {
 public:
  enum class Direction : uint8_t { Back, Forward };

  virtual ~SavedCells() = default;

  /// Exchanges them with the field's. Going back and then forward again restores every bit.
  virtual void swap(Direction direction) noexcept = 0;
  /// Gives boxes that have all these cells in them.
  virtual void for_each_box(const std::function<void(const Box&)>& visit) const = 0;
  virtual size_t bytes() const = 0;
  /// Whether they were so many that copying the launch's boxes would have been better.
  virtual bool are_many() const = 0;
};

/// All the cells of some boxes.
class SavedBoxes final : public SavedCells {
 public:
  SavedBoxes(Field& field, std::span<const Box> boxes);

  void swap(Direction direction) noexcept override;
  void for_each_box(const std::function<void(const Box&)>& visit) const override;
  size_t bytes() const override;
  bool are_many() const override { return true; }

 private:
  Field& field_;
  std::vector<std::pair<Box, Block>> parts_;
};

}  // namespace pullback::runtime
