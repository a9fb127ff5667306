#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "compiler/ir/layout.h"

namespace pullback::runtime {

/// The cells of a field whose zero-based indices lie in [begin, end) on each axis.
struct Box {
  struct Side {
    int32_t begin = 0;
    int32_t end = 1;

    auto operator<=>(const Side&) const = default;
  };
  std::array<Side, compiler::kMaxAxes> sides;
  int rank = 0;

  static Box whole(const compiler::Layout& layout);
  static Box of_cell(const compiler::Layout& layout, int64_t cell);

  int64_t cells() const;
  bool empty() const { return cells() == 0; }
  bool meets(const Box& other) const;
  bool contains(const Box& other) const;
  Box hull(const Box& other) const;
  Box intersection(const Box& other) const;
  /// The cells of the hull that are in neither box.
  int64_t waste(const Box& other) const;
  auto operator<=>(const Box&) const = default;

  /// Its first cell in memory, and the one after its last.
  std::pair<int64_t, int64_t> span_in(const compiler::Layout& layout) const;
};

/// A superset of the boxes added to it, in bounded space. It is exact for slabs added in order, such as time steps.
class BoxSet {
 public:
  void add(const Box& box);
  /// Drops the cells of `box`, wherever that leaves a box.
  void remove_within(const Box& box);
  bool meets(const Box& box) const;
  /// Whether one of its boxes has all of `box`.
  bool contains(const Box& box) const;
  bool empty() const { return boxes_.empty(); }
  std::span<const Box> boxes() const { return boxes_; }

 private:
  bool extend_only_box(const Box& box);

  std::vector<Box> boxes_;
};

}  // namespace pullback::runtime
