#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace pullback::compiler {

/// The most axes that a field or a parallel loop has.
constexpr int kMaxAxes = 8;

/// Where a field's elements lie. A *cell* is one index tuple; each component of the cells has a plane of its own, so
/// that neighbouring iterations read a component with one vector load.
class Layout {
 public:
  struct Axis {
    int32_t first;  ///< The lowest index as users write it. The IR counts from zero.
    int32_t extent;
    int32_t stride;  ///< In cells.

    auto operator<=>(const Axis&) const = default;
  };

  /// One cell of one component.
  Layout() = default;
  /// `nesting` lists the axes from the outermost in memory to the innermost. Throws beyond the limits on size.
  Layout(std::span<const int64_t> shape, std::span<const int64_t> first, std::span<const int> nesting, int components);
  /// From the axes of another layout.
  Layout(std::vector<Axis> axes, int components);

  const std::vector<Axis>& axes() const { return axes_; }
  int rank() const { return static_cast<int>(axes_.size()); }
  /// As the constructor takes it.
  std::vector<int> nesting() const;
  int components() const { return components_; }
  int64_t cells() const { return cells_; }
  /// Elements from one component's plane to the next.
  int64_t plane() const { return plane_; }
  int64_t elements() const { return plane_ * components_; }

  /// The cell that zero-based `indices` address, if it is in the field. An index may leave its own axis and still
  /// address a cell, since some Taichi programs rely on that.
  std::optional<int64_t> cell(std::span<const int32_t> indices) const;
  bool within_axes(std::span<const int32_t> indices) const;

  auto operator<=>(const Layout&) const = default;

 private:
  std::vector<Axis> axes_;
  int components_ = 1;
  int64_t cells_ = 1;
  int64_t plane_ = 1;
};

}  // namespace pullback::compiler
