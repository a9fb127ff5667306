#pragma once

#include <functional>

#include "runtime/launch/launcher.h"
#include "runtime/storage/undo_log.h"
#include "runtime/tape/steps.h"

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
    std::function<void()> begin;  ///< Called once everything is saved. For a host step, it does the write.
    std::function<void(const compiler::Access&, int64_t cell)> stray;
    bool muted = false;
  };

  /// `replayable` makes each run give the same bits.
  Trail(Launcher& launcher, Mode mode, bool replayable) : launcher_(launcher), mode_(mode), replayable_(replayable) {}

  /// Runs `step`, after saving what it overwrites here and in `checkpoint`, if there is one. Without `first` this is a
  /// replay, which leaves gradients and borrowed memory as they were.
  void play(Step& step, Snapshot* checkpoint, const FirstRun* first = nullptr);

  /// Puts the fields as `step` left them, as far as its reverse looks.
  void rewind_to(const Step& step) noexcept { log_.seek(step.log_end); }
  void rewind_to_start() noexcept { log_.seek(0); }
  void return_to_end() noexcept { log_.seek(log_.size()); }
  size_t bytes() const;

 private:
  void save(Field& field, const Box& box, Need need, Snapshot* checkpoint);
  void run_task(TaskStep& step, std::span<const Overwrite> overwrites, Snapshot* checkpoint, const FirstRun* first);

  Launcher& launcher_;
  Mode mode_;
  bool replayable_;
  UndoLog log_;
  size_t measured_bytes_ = 0;
  std::vector<Arena> kept_;
  Arena tables_;
};

}  // namespace pullback::runtime
