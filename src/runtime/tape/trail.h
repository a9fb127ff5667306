#pragma once

#include <functional>

#include "runtime/launch/device.h"
#include "runtime/programs/outer.h"
#include "runtime/tape/steps.h"
#include "runtime/tape/undo_log.h"

namespace pullback::runtime {

/// What a stretch of steps leaves behind for its reverse: the undo log and the kept values.
class Trail {
 public:
  enum class Mode : uint8_t {
    Keep,
    Measure,  ///< Only finds out what each step would leave.
  };

  /// What the first run of a step needs beyond the step itself.
  struct FirstRun {
    bool& started;                                 ///< Set when the step begins to change the fields.
    const std::function<void()>* write = nullptr;  ///< For a host step.
    std::byte* locals = nullptr;                   ///< The launch's own, which the step takes a copy of.
    bool muted = false;
    size_t keep_limit = SIZE_MAX;
  };
  using OnStray = std::function<void(const Step&, const Stray&)>;

  /// `replayable` makes each run give the same bits. Steps must stay where they are while the trail lives.
  /// `outer` is null unless the tape is inside another mode.
  Trail(Device& device, Outer* outer, Mode mode, bool replayable, OnStray on_stray = {});
  Trail(const Trail&) = delete;
  Trail& operator=(const Trail&) = delete;

  /// Has `launcher` run `step`, after saving what it overwrites here and in `checkpoint`, if there is one. Without
  /// `first` this is a replay, which leaves gradients and borrowed memory as they were.
  void play(Launcher& launcher, Step& step, Snapshot* checkpoint, const FirstRun* first = nullptr);

  /// Puts the fields as `step` left them, as far as its reverse looks.
  void rewind_to(const Step& step) noexcept { log_.seek(after(step)); }
  void rewind_to_start() noexcept { log_.seek(0); }
  void return_to_end() noexcept { log_.seek(std::numeric_limits<int64_t>::max()); }
  size_t bytes() const { return log_.bytes() + kept_->bytes() + measured_bytes_; }

 private:
  // Moments in the log.
  static int64_t before(const Step& step) { return 2 * static_cast<int64_t>(step.number); }
  static int64_t after(const Step& step) { return before(step) + 1; }

  void save(const Step& step, Field& field, const Box& box, Need need);
  void run_task(Launcher& launcher, Step& step, const FirstRun* first);
  void save_after_trial(Step& step, std::byte* locals);
  void save_watched(Step& step);
  void hear(Step& step, std::span<const Stray> strays);

  Device& device_;
  Outer* outer_;
  Mode mode_;
  bool replayable_;
  OnStray on_stray_;
  std::shared_ptr<const StrayListener> listener_;
  UndoLog log_;
  size_t measured_bytes_ = 0;
  std::unique_ptr<KeptStore> kept_;

  // Of the step that was played last.
  const Step* latest_ = nullptr;
  Snapshot* checkpoint_ = nullptr;
  std::vector<Watch> watches_;
};

}  // namespace pullback::runtime
