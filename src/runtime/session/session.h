#pragma once

#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "compiler/sparse/demands.h"
#include "runtime/launch/options.h"
#include "runtime/launch/warnings.h"
#include "runtime/session/cuts.h"
#include "runtime/session/held_numbers.h"
#include "runtime/session/interceptor.h"
#include "runtime/session/observer.h"
#include "runtime/tape/deferred.h"

namespace pullback::runtime {

/// What a front end talks to: it makes fields and programs on one device, and sends what is done with them down its
/// stack of modes. One thread at a time may use it.
class Session {
 public:
  /// Throws `Unsupported`, with the cause, if the device cannot be used.
  explicit Session(const Options& options = {});
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  Device& device() const { return *device_; }
  Warnings& warnings() { return warnings_; }
  Observers& observers() { return observers_; }
  /// Those that are still alive, in the order they were made.
  std::vector<std::shared_ptr<Field>> live_fields();

  std::shared_ptr<Field> make_field(std::string name, Type type, compiler::Layout layout);
  std::shared_ptr<KernelCode> compile(compiler::Kernel kernel, compiler::DemandMarks marks = {});
  std::shared_ptr<Program> make_program(compiler::Kernel kernel, std::vector<std::shared_ptr<Field>> fields);

  /// `arguments` are the parameters that the front end declared. Gives what the kernel returns.
  /// `numbers` has those of the arguments that are tracked, and gets the results' if any is; the others are null.
  std::vector<Scalar> launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments,
                             CallNumbers* numbers = nullptr);
  /// The kernel's reverse alone, as `HandReverse` describes it. Open modes differentiate it.
  void launch_reverse(const Program& program, std::span<const Scalar> arguments, CallNumbers* numbers = nullptr);
  void run(Operation operation);

  int64_t locate(const Field& field, std::span<const int64_t> indices) const;
  /// Sets `number` if the value has a derivative.
  Scalar read(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component,
              NumberPointer* number = nullptr);
  /// The field whose memory has what that plane shows now.
  Field& shown(Field& field, Plane plane);
  /// A gradient or a dual, as a field that has derivatives itself.
  Field& state_of(Field& field, Plane plane);
  /// Before the host copies a whole field, or one component. Gives whether that loses a derivative.
  bool note_copy(const std::shared_ptr<Field>& field, Plane plane, int component = -1);
  void write(const HostWrite& write);
  void write(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component, Scalar value) {
    write({field, plane, cell, component, {&value, 1}});
  }
  /// `element` has a value for each component, or for the one that is given.
  void fill(const std::shared_ptr<Field>& field, Plane plane, std::span<const Scalar> element, int component = -1) {
    fill({field, plane, kAllCells, component, element});
  }
  void fill(const HostWrite& write);
  /// As `Field::copy_in`.
  void copy_in(const std::shared_ptr<Field>& field, Plane plane, const std::byte* source, int component = -1) {
    write({field, plane, kAllCells, component, {}, source});
  }
  void clear_gradients();

  /// Whether no mode could still need a page of a sparse field that holds only zeros.
  bool may_free_pages() const { return modes_.is_bare() && region_ == 0; }
  /// Whether to deactivate its cells must zero their gradients, as it does unless those are an open tape's.
  bool deactivation_clears(const Field& field) const;

  /// Names the outermost tape or forward mode, or the chain of deferred tapes that is open. Zero if there is none.
  uint64_t region() const { return region_; }
  /// Whether what is asked now is differentiated.
  bool tracks() const { return depth() != 0; }
  /// Whether a custom call hides it from the innermost mode.
  bool hides() const { return !modes_.top().tracks(Shield::None); }
  /// Whether a mode is inside another, or the backward pass of such a one is running.
  bool is_nested() const { return levels_.size() > 1 || inner_passes_ != 0; }
  /// These three are as those of `Mode`.
  int depth() const { return modes_.top().depth(Shield::None); }
  Recording recording() const { return modes_.top().recording(); }
  bool takes_steps() const { return modes_.top().takes_steps(); }
  /// A number whose derivative is lost, for this `reason`.
  NumberPointer cut_number(std::string reason) const;
  /// The outermost mode's, among which are those of the others.
  Cuts& cuts() { return cuts_; }
  bool has_cuts() const { return !cuts_.empty(); }
  /// All the field's values have lost their derivative.
  void cut(const std::shared_ptr<Field>& field, const Cut& cause);

  /// Calls may nest, and only the outermost counts. Forward mode differentiates those that have a partner.
  void begin_custom_call(CustomCall call);
  void end_custom_call(bool succeeded = true);
  /// Within the innermost mode.
  bool in_custom_call() const { return calls_.size() > calls_outside(); }

  /// Zeroes the loss and starts recording. A tape that will be deferred has no loss, and is inside no mode.
  /// Other tapes and forward modes nest in any order, and the innermost ends first.
  std::shared_ptr<const Tape> begin_tape(const std::shared_ptr<Field>& loss, TapeOptions options = {});
  /// Stops recording and, if `differentiate`, runs the backward pass and waits for it.
  void end_tape(bool differentiate = true);
  /// Stops recording, and leaves the backward pass for later. The next tape carries its region on,
  /// unless `close_region` comes first.
  std::shared_ptr<DeferredTape> defer_tape();
  void close_region();
  void reverse(DeferredTape& deferred, Adjoints& adjoints, NumberAdjoints* numbers = nullptr);

  /// As `ForwardMode`.
  void begin_forward_mode(const Field* parameter = nullptr, bool clear_duals = true);
  /// Throws `GradientError` if the dual of one of `results` is incomplete.
  void end_forward_mode(std::span<const std::shared_ptr<Field>> results = {});

  /// For a mode that the session does not know. All that is asked from now until `remove_mode` passes through it.
  template <class Kind, class... Arguments>
  Kind& push_mode(Arguments&&... arguments) {
    settle();
    return modes_.push<Kind>(std::forward<Arguments>(arguments)...);
  }
  void remove_mode(const Mode& mode) { modes_.remove(mode); }
  /// Null for none.
  Interceptor* interceptor() const { return interceptor_; }
  void set_interceptor(Interceptor* interceptor) { interceptor_ = interceptor; }

  /// What lets a stretch of launches be repeated to the bit.
  struct Repetition {
    uint64_t draws = 0;  ///< Launches so far that drew random numbers.
    bool deterministic = false;
    bool muted = false;
  };
  const Repetition& repetition() const { return repetition_; }
  void set_repetition(Repetition repetition);
  /// Throws if a tape, forward mode or a custom call is open.
  void require_idle() const;

 private:
  friend class Aside;

  /// An open tape or forward mode.
  struct Level {
    std::unique_ptr<Lifter> outer;  ///< These two are null for the outermost.
    std::unique_ptr<Cuts> cuts;
    size_t calls_outside = 0;
    std::shared_ptr<Tape> tape;  ///< Null for forward mode.
    Mode* mode = nullptr;
    Mode* cut_mode = nullptr;
    std::exception_ptr error;  ///< Of its closing, to be thrown once that is done.
  };
  struct OpenCall {
    Shield shield;
    uint64_t serial;  ///< Numbers with smaller ones are from before it.
  };
  /// A launch whose locals are fields.
  struct Exposed {
    std::shared_ptr<KernelCode> code;
    std::vector<Field*> fields;
    const Workshop::LocalFields* locals;
    std::vector<NumberArgument> arguments;
  };

  int thread_limit() const;
  size_t calls_outside() const { return levels_.empty() ? 0 : levels_.back().calls_outside; }
  void settle() { held_.settle(modes_.top()); }

  // Launches.
  std::vector<Scalar> launch_form(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments,
                                  CallNumbers* numbers);
  Preparation preparation_for(const Program& program, compiler::Demands::Purpose purpose);
  Manner manner() const { return {.muted = repetition_.muted, .prepare = preparation_}; }
  std::shared_ptr<Program> with_derivatives_as_state(const Program& program);
  const std::shared_ptr<Program>& prepare_numbers(const std::shared_ptr<Program>& program, CallNumbers& numbers);
  std::byte* launch_alone(const std::shared_ptr<Program>& program, const Program& given, CallNumbers* numbers);
  std::byte* launch_nested(const Program& program, const Program& given, CallNumbers* numbers);
  void pass_down(const KernelCall& call, const Program& given);
  Exposed expose(const Program& program, const CallNumbers* numbers);
  void begin_locals(const Exposed& launch);
  void note_seeds(const Program& program, std::byte* locals);
  void note_gradient_reads(const Program& program, std::byte* locals);

  // The host's reads and writes.
  Field* find_state(Field& field, Plane plane);
  NumberPointer hold(const std::shared_ptr<Field>& field, int64_t cell, int component, double value);
  NumberPointer unhold(const NumberPointer& number);
  void store(HostWrite write);
  void store_nested(HostWrite write);

  // Modes.
  std::exception_ptr try_settling() noexcept;
  Level begin_level();
  void open_level(Level level);
  Level close_level(bool is_tape);
  void clear_gradients(bool keeps_seeds);
  void clear_duals(int duals, bool of_all);
  void forget_last_tape();
  void free_idle_pages();
  void refuse_cut_gradients(const Level& level);
  void reverse_inside(Tape& tape, Lifter& outer, const std::set<std::shared_ptr<Field>>& fields);
  void reverse_alone(Tape& tape, const std::function<void(Launcher&)>& pass);
  void run_backward(Tape& tape, Lifter* outer, const std::function<void(Launcher&)>& pass);

  Options options_;
  Warnings warnings_;
  Observers observers_;
  std::unique_ptr<Device> device_;
  ModeStack modes_;
  Cuts cuts_;
  Nesting nesting_{*device_, static_cast<DirectMode&>(modes_.bottom()), cuts_};
  HeldNumbers held_{nesting_};
  Interceptor* interceptor_ = nullptr;
  std::vector<Level> levels_;
  std::vector<OpenCall> calls_;
  int inner_passes_ = 0;
  std::thread::id owner_;  ///< Of the outermost mode.
  std::vector<std::weak_ptr<Field>> fields_;
  std::weak_ptr<Tape> last_tape_;
  Repetition repetition_;
  uint64_t region_ = 0;
  NumberPointer spare_;  ///< For the next read, so that a plain one allocates nothing.
  // Of the launch that is under way.
  std::vector<Scalar> parameters_;
  Block locals_;
  const Preparation* preparation_ = nullptr;
};

}  // namespace pullback::runtime
