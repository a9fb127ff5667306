#pragma once

#include <functional>
#include <vector>

#include "runtime/tape/trail.h"

namespace pullback::runtime {

/// Lets a tape do without its trail. Steps form *segments*, each with a snapshot of what it overwrites. The backward
/// pass takes the segments last first: it restores one's snapshot, plays it again to get its trail, and reverses that.
/// A segment whose trail would not fit is first cut into smaller ones by another replay.
///
/// The number of steps is not known in advance, so whenever the snapshots outgrow their share of the limit,
/// neighbouring segments are merged.
class Checkpoints {
 public:
  Checkpoints(Device& device, Outer* outer, Steps& steps, size_t limit);

  /// Where the step about to be recorded saves what it overwrites.
  Snapshot& open();
  /// Accounts for the step that was just recorded.
  void close(const Step& step);

  size_t bytes() const { return held_; }
  /// The most that was held at once, with the trails of replays.
  size_t peak_bytes() const { return peak_; }
  /// By any backward pass, which also holds the final values and the trail of one step.
  size_t least_needed() const { return held_ + largest_snapshot_ + largest_step_; }
  /// Throws `OutOfMemory` if no backward pass could stay within the limit.
  void require_fit() const;

  /// Calls `reverse` on each step, last first, with the fields as that step left them. They end as they began.
  /// Replays go to `launcher`. For a sweep that `may_recur`, one snapshot of the start stays.
  void sweep(Launcher& launcher, const std::function<void(const Step&)>& reverse, bool may_recur);

 private:
  struct Segment {
    size_t first = 0;
    size_t end = 0;
    size_t trail_bytes = 0;
    Snapshot start;
  };

  void merge_neighbours();
  void hold(size_t bytes);
  [[noreturn]] void refuse(size_t needed) const;
  size_t count_parts(const Segment& segment) const;
  std::vector<Segment> cut(Launcher& launcher, Segment& segment);
  void sweep(Launcher& launcher, std::vector<Segment> segments, const std::function<void(const Step&)>& reverse);

  Device& device_;
  Outer* outer_;
  Steps& steps_;
  size_t limit_;
  double segment_target_;  ///< In bytes of trail.
  std::vector<Segment> segments_;
  size_t opened_bytes_ = 0;
  size_t largest_step_ = 0;
  size_t largest_snapshot_ = 0;
  size_t held_ = 0;
  size_t peak_ = 0;
};

}  // namespace pullback::runtime
