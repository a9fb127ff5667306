#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/diagnostics/chain_watch.h"
#include "runtime/tape/deferred.h"
#include "runtime/tape/tape.h"

namespace pullback::runtime {

class Journal;
struct GradcheckOptions;

/// What a front end talks to: it makes fields and programs, runs them, and records while a tape is open. One thread
/// at a time may use it.
class Runtime {
 public:
  explicit Runtime(const Options& options = {});
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  Warnings& warnings() { return warnings_; }
  /// Those that are still alive, in the order they were made.
  std::vector<std::shared_ptr<Field>> live_fields();

  std::shared_ptr<Field> make_field(std::string name, Type type, compiler::Layout layout);
  std::shared_ptr<Program> make_program(compiler::Kernel kernel, std::vector<std::shared_ptr<Field>> fields);

  /// `arguments` are the parameters that the front end declared. Gives what the kernel returns.
  std::vector<Scalar> launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments);
  /// The kernel's reverse alone, as `HandReverse` describes it. No tape records it.
  void launch_reverse(const Program& program, std::span<const Scalar> arguments);
  void run(Operation operation);

  /// Around a call whose launches are not differentiated. The backward pass calls `partner` in their place, if there
  /// is one. Calls may nest, and only the outermost counts. Forward mode differentiates those that have a partner.
  void begin_custom_call(const std::string& name, const compiler::SourcePosition& position,
                         std::function<void()> partner);
  void end_custom_call(bool succeeded = true);
  bool in_custom_call() const { return !shields_.empty(); }

  int64_t locate(const Field& field, std::span<const int64_t> indices) const;
  Scalar read(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component);
  void write(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component, Scalar value);
  /// `element` has a value for each component, or for the one that is given.
  void fill(const std::shared_ptr<Field>& field, Plane plane, std::span<const Scalar> element, int component = -1);
  /// As `Field::copy_in`.
  void copy_in(const std::shared_ptr<Field>& field, Plane plane, const std::byte* source, int component = -1);
  /// Those of arrays are left alone.
  void clear_gradients();

  /// Zeroes the loss and starts recording. A tape that will be deferred has no loss.
  std::shared_ptr<const Tape> begin_tape(const std::shared_ptr<Field>& loss, TapeOptions options = {});
  /// Has the end of the tape that was just begun compare its gradients with finite differences.
  void check_at_end(const GradcheckOptions& options);
  /// Stops recording and, if `differentiate`, runs the backward pass.
  void end_tape(bool differentiate = true);
  /// Stops recording, and leaves the backward pass for later.
  std::shared_ptr<DeferredTape> defer_tape();
  void reverse(DeferredTape& deferred, Adjoints& adjoints);
  /// Null outside a tape.
  const Tape* tape() const { return tape_.get(); }

  /// Forward mode: until it ends, kernels also carry derivatives forward through the dual planes. A write from the
  /// host zeroes the element's dual, unless it sets `parameter`, whose dual is the seed, before the first launch.
  void begin_forward_mode(const Field* parameter = nullptr, bool clear_duals = true);
  void end_forward_mode();

  /// What lets a stretch of launches be repeated to the bit, and watched.
  struct Repetition {
    uint64_t draws = 0;  ///< Launches so far that drew random numbers.
    bool deterministic = false;
    bool muted = false;
    /// Given the name and first line of each kernel, operation or custom call, but not of those within such a call.
    std::function<void(const std::string&, const compiler::SourcePosition&)> before_launch;
    std::function<void(const Program&)> before_program;
  };
  const Repetition& repetition() const { return repetition_; }
  void set_repetition(Repetition repetition);
  /// Throws while a tape or forward mode is open.
  void require_idle() const;

 private:
  void write(const std::shared_ptr<Field>& field, Plane plane, HostStep step, const std::function<void()>& action);
  /// The tape that must hear of writes: the open one, or the one whose partner is running.
  Tape* listener() const { return reversing_ != nullptr ? reversing_ : tape_.get(); }
  bool is_recording() const { return reversing_ == nullptr && (tape_ || forward_mode_); }
  bool carries_duals() const;
  void bind_parameters(const compiler::Signature& signature, std::span<const Scalar> arguments, uint64_t draw);
  void note_gradient_write(Field& field, const Box& box, bool is_seed) const;
  void run_backward(Tape& tape);
  void run_untaped(const Program& program);
  void note_seeds(const Program& program);
  void warn_if_nothing_to_carry(const Tape& tape);

  Options options_;
  Warnings warnings_;
  std::shared_ptr<compiler::Backend> backend_;
  Launcher launcher_{options_, warnings_};
  std::vector<std::weak_ptr<Field>> fields_;
  std::shared_ptr<Tape> tape_;
  Tape* reversing_ = nullptr;
  std::vector<Shield> shields_;    ///< Of the custom calls that are running, outermost first.
  std::function<void()> partner_;  ///< Of the outermost.
  struct Check;
  std::unique_ptr<Check> check_;
  bool forward_mode_ = false;
  const Field* forward_mode_seed_ = nullptr;
  std::weak_ptr<Tape> last_tape_;
  std::optional<ChainWatch> chains_;  ///< While a tape or forward mode is open.
  Repetition repetition_;
  std::vector<Scalar> parameters_;
  std::vector<Scalar> locals_;
};

}  // namespace pullback::runtime
