// The tape records tasks as they run, and then runs their reverses, last first.
//
// A reverse reads memory as its task left it. For each field the tape keeps a summary of the cells that some reverse
// will read, and saves them to the undo log before anything overwrites them. A second summary, of all cells touched,
// shows whether any store ever followed another access to its cell. Where none did, as in a simulation that indexes
// its state by time, nothing is logged and gradients need no zeroing.
#pragma once

#include <deque>
#include <memory>
#include <set>
#include <unordered_map>
#include <variant>

#include "tape/program.h"
#include "tape/undo_log.h"

namespace pullback::tape {

class Tape {
 public:
  /// With `retain_grad`, an element's gradient is by the value that was first read from it; without, by its value on
  /// entry.
  Tape(Launcher& launcher, Warnings& warnings, std::shared_ptr<Field> loss, bool retain_grad);

  /// Runs and records all the tasks of `program`. If it throws once a task has started, the tape is spoilt.
  void launch(const std::shared_ptr<Program>& program, std::span<const Scalar> parameters, std::span<Scalar> locals);

  void note_host_read(const Field& field, int64_t cell);
  /// `component` is negative for all of them.
  void before_host_write(const std::shared_ptr<Field>& field, const Box& box, int component);

  /// Seeds the loss's gradient and carries it back. Fields hold their forward values afterwards, even if it throws.
  void backward();

  /// What the undo log and the kept values take.
  size_t saved_bytes() const;

 private:
  struct History {
    BoxSet touched;
    BoxSet needed;
    bool overwritten = false;
    bool receives_varied = false;
    std::string cut_at;  ///< Where a field without a gradient was given a varied value.
  };

  struct TaskStep {
    Program* program;
    size_t task;
    const Scalar* parameters;
    Scalar* locals;  ///< As the task left them.
    Scalar* local_gradients;
    Range range;
    std::byte** kept_groups;
  };
  struct HostStep {
    Field* field;
    Box box;
    int component;
  };
  struct Step {
    std::variant<TaskStep, HostStep> action;
    size_t log_end;  ///< The size of the log once the step had run.
  };

  /// A program on this tape.
  struct Member {
    std::shared_ptr<Program> program;
    std::vector<History*> histories;  ///< By buffer; null for a local.
    std::vector<compiler::StoreRule> rules;
  };

  Member& enrol(const std::shared_ptr<Program>& program);
  void record(Member& member, size_t task, Launch& launch);
  void protect(const Member& member, const TapedForm& form, std::span<const Box> boxes, const Launch& launch);
  void observe(const Member& member, const Runnable& forward, std::span<const Box> boxes,
               const compiler::Access& access, int64_t cell, bool stray);
  void follow_varied_values(const Member& member, const TapedForm& form);

  compiler::StoreRule rule_for(const Field& field, const History& history) const;
  void sweep();
  void reverse(const TaskStep& step);
  void reverse(const HostStep& step);

  Launcher& launcher_;
  Warnings& warnings_;
  std::shared_ptr<Field> loss_;
  bool retain_grad_;
  bool spoilt_ = false;
  std::unordered_map<Program*, Member> members_;
  std::unordered_map<Field*, History> histories_;
  std::deque<Step> steps_;
  UndoLog log_;
  Arena arena_;
  std::vector<Arena> kept_;
  std::vector<uint8_t> watched_;
  std::vector<std::pair<History*, Box>> strays_;
  std::set<std::pair<const Field*, int64_t>> host_reads_;  ///< Since the last launch.
};

}  // namespace pullback::tape
