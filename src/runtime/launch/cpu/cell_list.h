#pragma once

#include <optional>

#include "runtime/storage/saved_cells.h"

namespace pullback::runtime {

/// Cells on the host, saved one at a time until they turn out to be many. It then copies their boxes instead.
class CellList final : public SavedCells {
 public:
  /// `boxes` must last for as long as `save` is called.
  CellList(Field& field, std::span<const Box> boxes);

  /// Before each write.
  void save(int64_t cell);

  void swap(Direction direction) noexcept override;
  void for_each_box(const std::function<void(const Box&)>& visit) const override;
  size_t bytes() const override;
  bool are_many() const override { return rest_.has_value(); }

 private:
  std::byte* address(int64_t cell, int component) const;

  Field& field_;
  std::span<const Box> boxes_;
  size_t allowance_ = 0;
  std::vector<int32_t> cells_;
  std::vector<std::byte> contents_;
  std::optional<SavedBoxes> rest_;
};

}  // namespace pullback::runtime
