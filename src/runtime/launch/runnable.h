#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "compiler/analysis/piles.h"
#include "compiler/analysis/repeats.h"
#include "compiler/backends/backend.h"
#include "runtime/storage/box.h"
#include "runtime/storage/field.h"

namespace pullback::runtime {

/// The iterations of one run of a task.
struct Range {
  struct Axis {
    int32_t begin;
    int32_t end;
  };
  std::array<Axis, compiler::kMaxAxes> axes{};
  int rank = 0;

  /// Zero if any axis is empty. Not exact beyond 2^53.
  double iterations() const;
};

/// Accesses that together touch one box of cells in the same way: the components of a vector, or a row of neighbours.
struct Footprint {
  int buffer;
  Plane plane;
  bool writes;
  bool scatters = false;  ///< Some are `Sharing::Scatter`.
  const compiler::Instruction* example;
};

/// A task in its final form, compiled when it first runs.
class Runnable {
 public:
  /// Whether accesses with different boxes may share a footprint.
  enum class Boxes : uint8_t { Joined, Apart };

  /// `backend` and `signature` must outlive it.
  Runnable(compiler::Backend& backend, const compiler::Signature& signature, compiler::Task task,
           Boxes boxes = Boxes::Joined);

  const compiler::AnalysedTask& analysed() const { return analysed_; }
  /// Without its checks, so that they do not change how a run is cut into chunks, and with that how sums round.
  const compiler::Cost& cost() const { return cost_; }
  compiler::Tiling tiling() const { return tiling_; }
  /// Code that can do this run, without the checks that its indices are known to pass.
  const compiler::Executable& executable(std::span<const Scalar> parameters, const Range& range, bool watched,
                                         compiler::Variant variant);
  bool has(compiler::Sharing sharing) const { return has_[static_cast<int>(sharing)]; }
  int64_t count_groups(const Range& range) const;

  const std::vector<Footprint>& footprints() const { return footprints_; }
  int footprint_of(int access) const { return footprint_numbers_[access]; }
  /// For each footprint, a box around the cells that it can touch in this run, strays aside. Valid until the next call.
  std::span<const Box> find_boxes(std::span<const Scalar> parameters, const Range& range);
  const std::map<int, compiler::Pile>& piles() const { return piles_; }
  const compiler::Repeats& pushes() const { return pushes_; }
  /// Whether something in a run with those boxes may look at what a pile adds to.
  bool is_observed(const compiler::Pile& pile, std::span<const Box> boxes) const;
  /// An access that the analyses took to be apart from `stray` and that may not be, now that it has landed on `cell`.
  /// There is none for a load that is thrown away.
  const compiler::Access* find_stray_conflict(const compiler::Access& stray, const Box& cell,
                                              std::span<const Scalar> parameters, const Range& range,
                                              bool on_tape = true);

  /// For each slot of the task's `IndexRanges`, the values that it can have in this run. Valid until the next call.
  std::span<const compiler::Interval> find_bounds(std::span<const Scalar> parameters, const Range& range) {
    evaluate_bounds(parameters, range);
    return bounds_;
  }

  /// That its back end has taken so far.
  double compile_seconds = 0;
  /// Once set, it runs on one thread of a CPU.
  bool has_strayed = false;
  /// The fault sites whose tentative loads have strayed and been used.
  std::set<int> used_strays;
  /// What keeps it alive, for a device that needs it after `run` has returned.
  std::weak_ptr<void> owner;
  /// Whatever that device remembers of it.
  std::shared_ptr<void> notes;

 private:
  struct Version {
    std::vector<uint8_t> passes;  ///< By check.
    bool unwatched;
    std::unique_ptr<compiler::Executable> executable;
  };

  /// Whether an index stays within an extent, where that depends on the launch.
  using Check = std::pair<int, compiler::Length>;
  /// A side of a footprint's box that depends on the launch.
  struct MovingSide {
    int footprint;
    int axis;
    Check check;
  };

  void add_footprint(const compiler::Access& access, bool may_grow);
  Check check_of(const compiler::Access& access, size_t axis) const;
  /// Whether both the index and the extent are the same in all launches.
  bool is_fixed(const compiler::Access& access, size_t axis) const;
  void evaluate_bounds(std::span<const Scalar> parameters, const Range& range);
  std::vector<uint8_t> find_axes_in_range(std::span<const uint8_t> passes) const;

  compiler::Backend& backend_;
  compiler::AnalysedTask analysed_;
  compiler::Cost cost_;
  compiler::Tiling tiling_;
  std::map<int, compiler::Pile> piles_ = find_piles(analysed_);
  compiler::Repeats pushes_{analysed_.task, analysed_.ranges,
                            [](const compiler::Instruction& each) { return each.op == compiler::Op::Push; }};
  /// Each of a variant promises less than the one before.
  std::map<compiler::Variant, std::vector<Version>> versions_;
  std::vector<Check> checks_;  ///< Sorted.
  std::vector<uint8_t> passes_;
  std::vector<MovingSide> moving_sides_;
  bool has_[4] = {};
  std::vector<Footprint> footprints_;
  std::vector<int> footprint_numbers_;
  std::vector<compiler::Interval> bounds_;
  std::vector<Box> boxes_;
};

}  // namespace pullback::runtime
