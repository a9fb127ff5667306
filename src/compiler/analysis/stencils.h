#pragma once

#include <array>
#include <deque>
#include <vector>

#include "compiler/analysis/analysed_task.h"

namespace pullback::compiler {

/// Accesses of one kind, in one block and to one array, whose indices differ only by small constants: the components of
/// a vector, or the neighbours of a cell. One test of their indices serves them all.
struct Stencil {
  /// Those with the same indices.
  struct Point {
    std::vector<const Access*> accesses;
    /// From the first point: cells along the axes with constant strides, modulo 2^32, and steps along each other axis.
    int32_t offset = 0;
    std::array<int32_t, kMaxAxes> steps{};
  };
  /// How far the indices go below and above those of the first point.
  struct Reach {
    int32_t low = 0;
    int32_t high = 0;
  };

  const Access& first() const { return *points.front().accesses.front(); }

  std::vector<Point> points;
  std::vector<Reach> reach;  ///< By axis.
  size_t size = 0;           ///< In accesses.
  const Access* last = nullptr;
  /// Whether the accesses may all be made at any one place in their block: they are loads of what the iteration does
  /// not write, or additions to what it does not otherwise touch.
  bool movable = true;
};

class Stencils {
 public:
  explicit Stencils(const AnalysedTask& task);

  const Stencil& of(const Access& access) const { return *homes_[access.number].stencil; }
  const Stencil::Point& point_of(const Access& access) const { return of(access).points[homes_[access.number].point]; }

 private:
  struct Home {
    const Stencil* stencil;
    size_t point;
  };

  std::deque<Stencil> stencils_;
  std::vector<Home> homes_;
};

}  // namespace pullback::compiler
