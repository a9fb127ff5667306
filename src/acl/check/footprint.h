#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace pullback::acl {

/// A non-empty set of bytes in a block: runs of equal length, on a grid.
class Footprint {
 public:
  struct Axis {
    int64_t count;
    int64_t step;  ///< In bytes, of any sign.
    bool operator==(const Axis&) const = default;
  };

  /// Elements of `bytes` bytes, of which the one whose indices are all zero is at `first`.
  Footprint(size_t first, size_t bytes, std::vector<Axis> axes = {});

  size_t begin() const { return begin_; }
  size_t end() const { return end_; }
  bool is_contiguous() const { return axes_.empty(); }
  bool operator==(const Footprint&) const = default;

  /// Exact, so column slices of one matrix are apart. Strides too contrived to decide count as apart too.
  bool overlaps(const Footprint& other) const;

  /// Whether `holds(begin, end)` for every run. Stops at the first for which it does not.
  template <class Predicate>
  bool all_runs(const Predicate& holds) const {
    return all_runs(axes_.size(), begin_, holds);
  }

 private:
  template <class Predicate>
  bool all_runs(size_t rank, size_t at, const Predicate& holds) const {
    if (rank == 0) return holds(at, at + run_);
    const Axis axis = axes_[rank - 1];
    for (int64_t index = 0; index < axis.count; ++index, at += axis.step) {
      if (!(rank == 1 ? holds(at, at + run_) : all_runs(rank - 1, at, holds))) return false;
    }
    return true;
  }

  size_t begin_;
  size_t run_;
  size_t end_;
  std::vector<Axis> axes_;  ///< By rising step. Every step is longer than a run.
};

}  // namespace pullback::acl
