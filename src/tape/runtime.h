#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tape/chain_watch.h"
#include "tape/tape.h"

namespace pullback::tape {

/// What a front end talks to: it makes fields and programs, runs them, and records while a tape is open. One thread
/// at a time may use it.
class Runtime {
 public:
  explicit Runtime(const Options& options = {});
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;

  Warnings& warnings() { return warnings_; }
  /// Those that are still alive, in the order they were made.
  std::vector<std::shared_ptr<Field>> live_fields();

  std::shared_ptr<Field> make_field(std::string name, Type type, compiler::Layout layout);
  std::shared_ptr<Program> make_program(compiler::Kernel kernel, std::vector<std::shared_ptr<Field>> fields);

  /// `arguments` are the parameters that the front end declared. Gives what the kernel returns.
  std::vector<Scalar> launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments);
  void run(Operation operation);

  int64_t locate(const Field& field, std::span<const int64_t> indices) const;
  Scalar read(Field& field, Plane plane, int64_t cell, int component);
  void write(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component, Scalar value);
  /// `element` has a value for each component.
  void fill(const std::shared_ptr<Field>& field, Plane plane, std::span<const Scalar> element);
  /// As `Field::copy_in`.
  void copy_in(const std::shared_ptr<Field>& field, Plane plane, const std::byte* source);
  void clear_gradients();

  /// Zeroes the loss and starts recording.
  std::shared_ptr<const Tape> begin_tape(const std::shared_ptr<Field>& loss, const TapeOptions& options = {});
  /// Stops recording and, if `differentiate`, runs the backward pass.
  void end_tape(bool differentiate = true);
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
    /// Given the name and first line of each kernel or operation, and a kernel's program.
    std::function<void(const std::string&, const compiler::SourcePosition&, const Program*)> before_launch;
  };
  const Repetition& repetition() const { return repetition_; }
  void set_repetition(Repetition repetition);
  /// Throws while a tape or forward mode is open.
  void require_idle() const;

 private:
  void write(const std::shared_ptr<Field>& field, Plane plane, HostStep step, const std::function<void()>& action);
  void run_untaped(const Program& program);
  void note_seeds(const Program& program);
  void warn_if_nothing_to_carry(const std::shared_ptr<Field>& loss);

  Options options_;
  Warnings warnings_;
  std::shared_ptr<compiler::Backend> backend_;
  Launcher launcher_{options_, warnings_};
  std::vector<std::weak_ptr<Field>> fields_;
  std::shared_ptr<Tape> tape_;
  bool forward_mode_ = false;
  const Field* forward_mode_seed_ = nullptr;
  std::weak_ptr<Tape> last_tape_;
  std::optional<ChainWatch> chains_;  ///< While a tape or forward mode is open.
  Repetition repetition_;
  std::vector<Scalar> parameters_;
  std::vector<Scalar> locals_;
};

}  // namespace pullback::tape
