#pragma once

#include <memory>
#include <span>
#include <vector>

#include "tape/tape.h"

namespace pullback::tape {

struct TapeOptions {
  /// Otherwise the gradients that earlier tapes left are added to.
  bool clear_gradients = true;
  bool retain_grad = true;
};

/// What a front end talks to: it makes fields and programs, runs them, and records while a tape is open. One thread
/// at a time may use it.
class Runtime {
 public:
  explicit Runtime(const Options& options = {});
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;

  Warnings& warnings() { return warnings_; }

  std::shared_ptr<Field> make_field(std::string name, Type type, compiler::Layout layout);
  std::shared_ptr<Program> make_program(compiler::Kernel kernel, std::vector<std::shared_ptr<Field>> fields);

  /// `arguments` are the parameters that the front end declared. Gives what the kernel returns.
  std::vector<Scalar> launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments);

  int64_t locate(const Field& field, std::span<const int64_t> indices) const;
  Scalar read(const Field& field, Plane plane, int64_t cell, int component);
  void write(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component, Scalar value);
  /// `element` has a value for each component.
  void fill(const std::shared_ptr<Field>& field, Plane plane, std::span<const Scalar> element);
  /// As `Field::copy_in`.
  void copy_in(const std::shared_ptr<Field>& field, Plane plane, const std::byte* source);
  void clear_gradients();

  /// Zeroes the loss and starts recording.
  void begin_tape(const std::shared_ptr<Field>& loss, const TapeOptions& options = {});
  /// Stops recording and, if `differentiate`, runs the backward pass.
  void end_tape(bool differentiate = true);
  /// Null outside a tape.
  const Tape* tape() const { return tape_.get(); }

 private:
  /// The gradient that an earlier tape left, kept out of the way so that it is not carried back a second time.
  struct EarlierGradient {
    std::shared_ptr<Field> field;
    Memory contents;
  };

  std::vector<std::shared_ptr<Field>> live_fields();
  void before_write(const std::shared_ptr<Field>& field, Plane plane, const Box& box, int component);
  void return_earlier_gradients();

  Options options_;
  Warnings warnings_;
  std::shared_ptr<compiler::Backend> backend_;
  Launcher launcher_{options_, warnings_};
  std::vector<std::weak_ptr<Field>> fields_;
  std::unique_ptr<Tape> tape_;
  std::vector<EarlierGradient> earlier_gradients_;
  uint64_t draws_ = 0;
  std::vector<Scalar> parameters_;
  std::vector<Scalar> locals_;
};

}  // namespace pullback::tape
