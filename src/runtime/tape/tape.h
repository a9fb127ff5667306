// The tape records steps as they run, and then runs their reverses, last first.
//
// A reverse reads memory as its step left it. For each field the tape keeps a summary of the cells that some reverse
// will read, and saves them to the trail before anything overwrites them. A second summary, of all cells touched,
// shows whether any store ever followed another access to its cell. Where none did, as in a simulation that indexes
// its state by time, nothing is saved and gradients need no zeroing.
//
// A call with a custom gradient is *shielded*: its steps save what earlier reverses need, but have no reverse. Its
// partner runs in their place (`partners.h`).
//
// Under a memory limit the tape also takes checkpoints. If the two outgrow the limit, it gives up the larger.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>

#include "runtime/tape/checkpoints.h"
#include "runtime/tape/partners.h"
#include "runtime/tape/sweep.h"
#include "runtime/tape/trail.h"

namespace pullback::runtime {

struct TapeOptions {
  /// Otherwise the gradients that earlier tapes left are added to.
  bool clear_gradients = true;
  /// An element's gradient is by the value that was first read from it. Otherwise it is by its value on entry.
  bool retain_grad = true;
  /// In bytes, for saved values and checkpoints.
  std::optional<size_t> memory_limit;
  /// Whether what the host writes to a cell before any kernel touches it counts as its value on entry.
  bool host_writes_inputs = true;
  /// Fail on a write to an element with a gradient that the tape has read, as Taichi's validation does.
  bool validate = false;
  /// The modes that differentiate this tape's work, if it is inside any. They must outlive its backward pass.
  Outer* outer = nullptr;
  /// Called when the gradients are those of the fields just before a launch, given its number.
  std::function<void(int64_t)> after_reversing;
};

class Tape : public std::enable_shared_from_this<Tape> {
 public:
  /// Without a `loss`, the backward pass starts from the gradients that it finds.
  Tape(Device& device, std::shared_ptr<Field> loss, TapeOptions options);
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  /// These run something and record it. A kernel's tasks go to `launcher`.
  /// If memory for the tape runs out, they finish what they run and then throw.
  /// After any exception but a refusal to start, the tape is spoilt: it records no more and has no gradient.
  void launch(Launcher& launcher, const std::shared_ptr<Program>& program, std::span<const Scalar> parameters,
              std::byte* locals, Manner manner);
  /// For a kernel from `keep_only_cuts`, which has a reverse although its call has none.
  void launch_cuts(Launcher& launcher, const std::shared_ptr<Program>& program, std::span<const Scalar> parameters,
                   std::byte* locals, Manner manner);
  void run(Operation operation);
  void write_from_host(const std::shared_ptr<Field>& field, HostStep step, const std::function<void()>& write);
  /// Around the outermost call with a custom gradient. `partner` is empty for `Shield::NoGradient`.
  void begin_shield(Shield shield) { shield_ = shield; }
  void end_shield(std::function<void()> partner, const std::string& name);
  void note_host_read(const std::shared_ptr<Field>& field, const Box& box);
  /// What a partner is about to do to values.
  void check_partner(Field& field, const Box& box, Touch touch, const std::string& reader);
  void spoil() { spoilt_ = true; }

  // Tracked numbers: when the host reads one, after the launch that returns one, and before one that takes one.
  void note_source(const std::shared_ptr<Field>& field, int64_t cell, int component, Number& number);
  void note_result(const Program& program, int buffer, Number& number);
  void note_argument(const std::shared_ptr<Program>& program, int buffer, const NumberPointer& number);
  /// Has `backward` throw `cut` if it is to start with a gradient in these cells.
  void refuse_gradient(const std::shared_ptr<Field>& field, const Box& box, int component, Cut cut) {
    refusals_.push_back({field, box, component, std::move(cut)});
  }

  /// Whether any step so far may have touched a cell of `box`.
  bool touches(Field& field, const Box& box);

  /// Hears all that the device has to tell of the steps, which it must have before `backward`.
  void finish_recording();
  /// Seeds the loss's gradient and carries it back, by handing reverse tasks to `launcher`. Fields hold their forward
  /// values afterwards, even if it throws.
  /// `numbers` pass from one deferred tape to the one before it.
  void backward(Launcher& launcher, NumberAdjoints* numbers = nullptr);
  /// After later work has changed the gradients.
  void forget_gradients() { has_gradients_ = false; }
  /// Frees what only `backward` needs.
  void release();
  /// If it is released, puts outlines in place of its fields, so that it keeps none alive. `explain` needs no more.
  void let_go_of_fields();

  /// After `release`: whether a field that it has met still holds the values that it left.
  bool left_as_it_is(Field& field) const { return std::ranges::count(versions_, field.version()) != 0; }

  const Steps& steps() const { return steps_; }
  /// In order.
  std::span<const NumberStep> number_steps() const;
  /// Whether the host may hand back a number that it gave, or has handed it one.
  bool has_numbers() const { return gave_results_ || !number_steps_.empty(); }
  /// All that it has met.
  const std::set<std::shared_ptr<Field>>& fields() const { return fields_; }
  const Histories& histories() const { return histories_; }
  /// Whether a partner is running. What it launches comes here too, but is not recorded.
  bool in_partner() const { return partner_ != nullptr; }
  bool has_checkpoints() const { return checkpoints_.has_value(); }
  bool validates() const { return options_.validate; }
  const std::shared_ptr<Field>& loss() const { return loss_; }
  bool retains_grad() const { return options_.retain_grad; }
  bool has_gradients() const { return has_gradients_; }
  /// The most that saved values, checkpoints and stacks took at once.
  size_t peak_bytes() const { return peak_bytes_ * copies_; }

 private:
  /// A program on this tape.
  struct Member {
    std::shared_ptr<Program> program;
    std::vector<History*> histories;  ///< By buffer; null for a local.
    bool is_differentiable = false;   ///< Known to be.
    std::set<size_t> dense_tasks;     ///< Those that turned out to write many of the cells in their boxes.
  };

  struct Refusal {
    std::shared_ptr<Field> field;
    Box box;
    int component;
    Cut cut;
  };

  Member& enrol(const std::shared_ptr<Program>& program);
  History& history_of(const std::shared_ptr<Field>& field);
  bool is_plain() const { return shield_ == Shield::None && !in_partner(); }
  bool has_reverse() const { return is_plain() || cuts_; }
  Need need_for(History& history, const Box& box, bool replaces) const;
  void note_touch(History& history, const Box& box) const;
  void note_need(History& history, const Box& box) const;
  template <class Record, class Run>
  void record_or_run(const Record& record, const Run& run);
  Step& record(Launcher& launcher, Step step, const Trail::FirstRun& first);
  std::optional<size_t> own_limit() const;
  size_t held_bytes() const;
  void respect_limit();
  void throw_if_exhausted();

  void record_task(Launcher& launcher, Member& member, const TaskStep& task, const Trail::FirstRun& first);
  void plan_saving(const Member& member, const TaskStep& task, std::span<const Box> boxes);
  void save_outside(Step& step, Field& field, const Box& box, Mover* mover);
  void note_stray(const TaskStep& task, size_t number, const Stray& stray);
  void begin_trail(Trail::Mode mode, bool replayable);
  void drop_checkpoints();
  void call_partner(const PartnerStep& step, size_t number, LostCells& lost);
  void record_number(const NumberPointer& root);
  void record_source(const NumberPointer& number);
  void throw_if_refused() const;
  std::vector<Field*> fields_with_late_inputs(const Sweep& sweep) const;

  Device& device_;
  int64_t failures_ = device_.failures();  ///< Before it began.
  std::shared_ptr<Field> loss_;
  TapeOptions options_;
  size_t copies_ = options_.outer != nullptr ? options_.outer->copies() : 1;
  std::unordered_map<Program*, Member> members_;
  std::vector<Program> outlined_programs_;
  std::set<std::shared_ptr<Field>> fields_;
  std::vector<std::shared_ptr<const void>> pins_;
  std::vector<uint64_t> versions_;
  Histories histories_;
  std::pmr::monotonic_buffer_resource room_for_steps_;
  Steps steps_{&room_for_steps_};
  mutable std::vector<NumberStep> number_steps_;  ///< Sorted when they are asked for.
  std::vector<Refusal> refusals_;
  Arena arena_;
  Arena locals_{*device_.space()};
  std::optional<Trail> trail_;
  bool trail_is_whole_ = true;
  std::optional<Checkpoints> checkpoints_;
  size_t peak_bytes_ = 0;
  int64_t launches_ = 0;
  bool spoilt_ = false;
  std::exception_ptr exhausted_;
  bool has_gradients_ = false;
  bool heard_stray_ = false;
  Shield shield_ = Shield::None;
  bool cuts_ = false;  ///< In `launch_cuts`.
  CallState call_state_;
  bool has_partners_ = false;
  bool gave_results_ = false;
  struct Partner {
    size_t number;
    const std::string& call;
    LostCells& lost;
    Trail trail;  ///< What it overwrote that the tape needs back.
    std::deque<Step> steps;
  }* partner_ = nullptr;
  std::vector<Overwrite> overwrites_;  ///< Of the step being recorded.
  std::map<std::pair<Field*, Box>, std::shared_ptr<const Snapshot>> last_outside_;
};

}  // namespace pullback::runtime
