#include "runtime/tape/checkpoints.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/fail.h"
#include "core/scope_exit.h"

namespace pullback::runtime {
namespace {

// Of the limit, for the snapshots and again for one segment's trail. The rest is slack for the allocator, and holds
// the fields' final values.
constexpr double kShare = 0.4;

}  // namespace

Checkpoints::Checkpoints(Device& device, Outer* outer, Steps& steps, size_t limit)
    : device_(device),
      outer_(outer),
      steps_(steps),
      limit_(limit),
      segment_target_(kShare * static_cast<double>(limit)) {}

Snapshot& Checkpoints::open() {
  if (segments_.empty() || static_cast<double>(segments_.back().trail_bytes + largest_step_) > segment_target_) {
    const size_t next = segments_.empty() ? 0 : segments_.back().end;
    const size_t one_more = segments_.empty() ? 0 : segments_.back().start.bytes();
    const bool crowded = static_cast<double>(held_ + one_more) > kShare * static_cast<double>(limit_);
    if (crowded) merge_neighbours();
    if (!crowded || segments_.empty()) segments_.push_back({.first = next, .end = next, .start = Snapshot(outer_)});
  }
  opened_bytes_ = segments_.back().start.bytes();
  return segments_.back().start;
}

void Checkpoints::close(const Step& step) {
  Segment& segment = segments_.back();
  ++segment.end;
  segment.trail_bytes += step.trail_bytes;
  largest_step_ = std::max(largest_step_, step.trail_bytes);
  held_ += segment.start.bytes() - opened_bytes_ + step.outside_bytes;
  largest_snapshot_ = std::max(largest_snapshot_, segment.start.bytes());
  peak_ = std::max(peak_, held_);
}

void Checkpoints::merge_neighbours() {
  std::vector<Segment> merged;
  for (size_t i = 0; i < segments_.size(); ++i) {
    Segment& segment = segments_[i];
    if (i % 2 == 0) {
      merged.push_back(std::move(segment));
      continue;
    }
    Segment& earlier = merged.back();
    held_ -= earlier.start.bytes() + segment.start.bytes();
    earlier.start.absorb(std::move(segment.start));
    held_ += earlier.start.bytes();
    earlier.end = segment.end;
    earlier.trail_bytes += segment.trail_bytes;
  }
  segments_ = std::move(merged);
  segment_target_ *= 2;
}

void Checkpoints::refuse(size_t needed) const {
  const size_t copies = outer_ != nullptr ? outer_->copies() : 1;
  fail<OutOfMemory>(
      "the tape needs at least {} bytes, even with checkpoints, but memory_limit is {}. It must hold a few copies of "
      "the state that the steps overwrite or add to, and what they found in borrowed arrays; raise the limit",
      needed * copies, limit_ * copies);
}

void Checkpoints::require_fit() const {
  if (least_needed() > limit_) refuse(least_needed());
}

void Checkpoints::hold(size_t bytes) {
  if (held_ + bytes > limit_) refuse(held_ + bytes);
  held_ += bytes;
  peak_ = std::max(peak_, held_);
}

void Checkpoints::sweep(Launcher& launcher, const std::function<void(const Step&)>& reverse, bool may_recur) {
  if (segments_.empty()) fail<GradientError>("an earlier backward pass failed, and the checkpoints went with it");
  Snapshot final_values(outer_);
  Segment all{.end = segments_.back().end, .start = Snapshot(outer_)};
  for (const Segment& segment : segments_) {
    final_values.save_cells_of(segment.start);
    all.trail_bytes += segment.trail_bytes;
  }
  hold(final_values.bytes());
  const ScopeExit put_back([&] { final_values.restore(); });
  sweep(launcher, std::exchange(segments_, {}), reverse);
  if (!may_recur) return;
  all.start.save_cells_of(final_values);
  held_ = held_ - final_values.bytes() + all.start.bytes();
  segments_.push_back(std::move(all));
}

void Checkpoints::sweep(Launcher& launcher, std::vector<Segment> segments,
                        const std::function<void(const Step&)>& reverse) {
  for (; !segments.empty(); segments.pop_back()) {
    Segment& segment = segments.back();
    segment.start.restore();
    if (held_ + segment.trail_bytes > limit_ && segment.end - segment.first > 1) {
      sweep(launcher, cut(launcher, segment), reverse);
      continue;
    }
    hold(segment.trail_bytes);
    Trail trail(device_, outer_, Trail::Mode::Keep, /*replayable=*/true);
    for (size_t step = segment.first; step < segment.end; ++step) trail.play(launcher, steps_[step], nullptr);
    for (size_t step = segment.end; step-- > segment.first;) {
      trail.rewind_to(steps_[step]);
      reverse(steps_[step]);
    }
    segment.start.restore();
    held_ -= segment.trail_bytes + segment.start.bytes();
  }
}

// Cutting into m parts at each of n levels holds n (m - 1) more snapshots and plays each step n more times. This
// takes the fewest levels that fit.
size_t Checkpoints::count_parts(const Segment& segment) const {
  const auto room = static_cast<double>(limit_ - held_);
  const double leaf = std::max({room / 2, static_cast<double>(largest_step_), 1.0});
  for (double levels = 1;; ++levels) {
    const double parts =
        std::max(2.0, std::ceil(std::pow(static_cast<double>(segment.trail_bytes) / leaf, 1 / levels)));
    if (parts == 2 || levels * (parts - 1) * static_cast<double>(segment.start.bytes()) + leaf <= room) {
      return static_cast<size_t>(parts);
    }
  }
}

// The first part takes over the segment's own snapshot, which has all that it needs.
std::vector<Checkpoints::Segment> Checkpoints::cut(Launcher& launcher, Segment& segment) {
  const size_t share = segment.trail_bytes / count_parts(segment);
  std::vector<Segment> parts;
  parts.push_back({.first = segment.first, .end = segment.first, .start = std::move(segment.start)});
  Trail trail(device_, outer_, Trail::Mode::Measure, /*replayable=*/true);
  size_t played_bytes = 0;
  for (size_t number = segment.first; number < segment.end; ++number) {
    Step& step = steps_[number];
    const bool due = played_bytes + step.trail_bytes / 2 > share * parts.size();
    const bool last_chance = parts.size() == 1 && number + 1 == segment.end;
    if ((due || last_chance) && parts.back().end != parts.back().first)
      parts.push_back({.first = number, .end = number, .start = Snapshot(outer_)});
    Segment& part = parts.back();
    const size_t before = part.start.bytes();
    trail.play(launcher, step, parts.size() == 1 ? nullptr : &part.start);
    hold(part.start.bytes() - before);
    ++part.end;
    part.trail_bytes += step.trail_bytes;
    played_bytes += step.trail_bytes;
  }
  return parts;
}

}  // namespace pullback::runtime
