#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/launch/options.h"
#include "runtime/launch/warnings.h"
#include "runtime/session/cuts.h"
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
  std::shared_ptr<KernelCode> compile(compiler::Kernel kernel);
  std::shared_ptr<Program> make_program(compiler::Kernel kernel, std::vector<std::shared_ptr<Field>> fields);

  /// `arguments` are the parameters that the front end declared. Gives what the kernel returns.
  /// `numbers` has those of the arguments that are tracked, and gets the results' if any is; the others are null.
  std::vector<Scalar> launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments,
                             CallNumbers* numbers = nullptr);
  /// The kernel's reverse alone, as `HandReverse` describes it. No tape records it.
  void launch_reverse(const Program& program, std::span<const Scalar> arguments);
  void run(Operation operation);

  int64_t locate(const Field& field, std::span<const int64_t> indices) const;
  /// Sets `number` if the value has a derivative.
  Scalar read(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component,
              NumberPointer* number = nullptr);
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

  /// Names the tape, the forward mode or the chain of deferred tapes that is open. Zero if there is none.
  uint64_t region() const { return region_; }
  /// Whether what is asked now is differentiated.
  bool tracks() const { return region_ != 0 && modes_.top().tracks(Shield::None); }
  /// These three are as those of `Mode`.
  int depth() const { return tracks() ? modes_.top().depth() : 0; }
  Recording recording() const { return modes_.top().recording(); }
  bool takes_steps() const { return modes_.top().takes_steps(); }
  /// A number whose derivative is lost, for this `reason`.
  NumberPointer cut_number(std::string reason) const;
  Cuts& cuts() { return cuts_; }
  bool has_cuts() const { return !cuts_.empty(); }

  /// Calls may nest, and only the outermost counts. Forward mode differentiates those that have a partner.
  void begin_custom_call(CustomCall call);
  void end_custom_call(bool succeeded = true);
  bool in_custom_call() const;

  /// Zeroes the loss and starts recording. A tape that will be deferred has no loss.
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
    return modes_.push<Kind>(std::forward<Arguments>(arguments)...);
  }
  void remove_mode(const Mode& mode) { modes_.remove(mode); }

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
  int thread_limit() const;
  const std::shared_ptr<Program>& prepare_numbers(const std::shared_ptr<Program>& program, CallNumbers& numbers);
  void open_region();
  void note_seeds(const Program& program);
  std::shared_ptr<Tape> close_tape();
  void forget_last_tape();
  template <class Pass>
  void run_backward(Tape& tape, const Pass& pass);

  Options options_;
  Warnings warnings_;
  Observers observers_;
  std::unique_ptr<Device> device_;
  ModeStack modes_;
  std::vector<std::weak_ptr<Field>> fields_;
  std::weak_ptr<Tape> last_tape_;
  Repetition repetition_;
  uint64_t region_ = 0;
  Cuts cuts_;
  NumberPointer spare_;  ///< For the next read, so that a plain one allocates nothing.
  // Of the launch that is under way.
  std::vector<Scalar> parameters_;
  Block locals_;
};

}  // namespace pullback::runtime
