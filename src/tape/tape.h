// The tape records steps as they run, and then runs their reverses, last first.
//
// A reverse reads memory as its step left it. For each field the tape keeps a summary of the cells that some reverse
// will read, and saves them to the trail before anything overwrites them. A second summary, of all cells touched,
// shows whether any store ever followed another access to its cell. Where none did, as in a simulation that indexes
// its state by time, nothing is saved and gradients need no zeroing.
//
// Under a memory limit the tape also takes checkpoints. If the two outgrow the limit, it gives up the larger.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <tuple>
#include <unordered_map>

#include "tape/checkpoints.h"
#include "tape/sweep.h"
#include "tape/trail.h"

namespace pullback::tape {

struct TapeOptions {
  /// Otherwise the gradients that earlier tapes left are added to.
  bool clear_gradients = true;
  /// An element's gradient is by the value that was first read from it. Otherwise it is by its value on entry.
  bool retain_grad = true;
  /// In bytes, for saved values and checkpoints.
  std::optional<size_t> memory_limit;
  /// Whether what the host writes to a cell before any kernel touches it counts as its value on entry.
  bool host_writes_inputs = true;
  /// Called when the gradients are those of the fields just before a launch, given its number.
  std::function<void(int64_t)> after_reversing;
};

class Tape {
 public:
  Tape(Launcher& launcher, std::shared_ptr<Field> loss, TapeOptions options);
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  /// These run something and record it. If memory for the tape runs out, they finish what they run and then throw.
  /// After any exception but a refusal to start, the tape is spoilt: it records no more and has no gradient.
  void launch(const std::shared_ptr<Program>& program, std::span<const Scalar> parameters, std::span<Scalar> locals);
  void run(Operation operation);
  void write_from_host(const std::shared_ptr<Field>& field, HostStep step, const std::function<void()>& write);

  /// Whether any step so far may have touched a cell of `box`.
  bool touches(Field& field, const Box& box) const;

  /// Seeds the loss's gradient and carries it back. Fields hold their forward values afterwards, even if it throws.
  void backward();
  /// After later work has changed the gradients.
  void forget_gradients() { has_gradients_ = false; }
  /// Frees what only `backward` needs.
  void release();

  const Steps& steps() const { return steps_; }
  const std::shared_ptr<Field>& loss() const { return loss_; }
  bool retains_grad() const { return options_.retain_grad; }
  bool has_gradients() const { return has_gradients_; }
  /// The most that saved values and checkpoints took at once.
  size_t peak_bytes() const { return peak_bytes_; }

 private:
  /// A program on this tape.
  struct Member {
    std::shared_ptr<Program> program;
    std::vector<History*> histories;  ///< By buffer; null for a local.
    std::set<size_t> dense_tasks;     ///< Those that turned out to write many of the cells in their boxes.
  };

  Member& enrol(const std::shared_ptr<Program>& program);
  History& history_of(const std::shared_ptr<Field>& field);
  Need need_for(const History& history, const Box& box, bool replaces) const;
  template <class Record, class Run>
  void record_or_run(const Record& record, const Run& run);
  void record(Step step, const Trail::FirstRun& first);
  void respect_limit();
  void throw_if_exhausted();

  void record_task(Member& member, const TaskStep& task, bool& started);
  void plan_saving(const Member& member, const TaskStep& task, std::span<const Box> boxes);
  void save_outside(Step& step, Field& field, Plane plane, const Box& box);
  void note_stray(const Member& member, const TaskStep& task, const compiler::Access& access, int64_t cell);
  void drop_checkpoints();

  Launcher& launcher_;
  std::shared_ptr<Field> loss_;
  TapeOptions options_;
  std::unordered_map<Program*, Member> members_;
  std::set<std::shared_ptr<Field>> other_fields_;  ///< Kept alive, like those of the members.
  Histories histories_;
  Steps steps_;
  Arena arena_;
  std::optional<Trail> trail_;
  bool trail_is_whole_ = true;
  std::optional<Checkpoints> checkpoints_;
  size_t peak_bytes_ = 0;
  int64_t launches_ = 0;
  bool spoilt_ = false;
  std::exception_ptr exhausted_;
  bool has_gradients_ = false;
  std::vector<Overwrite> overwrites_;  ///< Of the step being recorded.
  std::map<std::tuple<Field*, Plane, Box>, std::shared_ptr<const Snapshot>> last_outside_;
};

}  // namespace pullback::tape
