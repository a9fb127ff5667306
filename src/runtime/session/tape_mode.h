#pragma once

#include "runtime/session/observer.h"

namespace pullback::runtime {

/// Has a tape record the launches and writes that reach it. A launch goes on as the tasks that the tape makes of it.
class TapeMode final : public Mode {
 public:
  TapeMode(std::shared_ptr<Tape> tape, const Observers& observers) : tape_(std::move(tape)), observers_(observers) {}

  const std::shared_ptr<Tape>& tape() const { return tape_; }

  void launch(const KernelCall& call) override;
  void operate(Operation operation) override { tape_->run(std::move(operation)); }
  void track(const HostRead& read, Number& number) override;
  void write(const HostWrite& write) override;
  void note_gradient(Field& field, const Box& box, GradientOrigin origin) override;
  void begin_call(const CustomCall& call) override { tape_->begin_shield(call.shield()); }
  void end_call(const CustomCall& call, bool succeeded) override;
  bool tracks(Shield shield) const override { return shield == Shield::None; }
  int depth() const override { return below().depth() + 1; }
  Recording recording() const override {
    return std::max(below().recording(), tape_->has_checkpoints() ? Recording::Replayed : Recording::Once);
  }

 private:
  std::shared_ptr<Tape> tape_;
  const Observers& observers_;
};

/// While a tape's backward pass runs. Its reverse tasks go to the modes below. What comes from above is the doing of a
/// partner, which the tape lets run without recording it.
class BackwardMode final : public Mode {
 public:
  explicit BackwardMode(Tape& tape) : tape_(tape) {}

  void launch(const KernelCall& call) override { tape_.launch(below(), call.program, call.parameters, call.locals); }
  void run(Runnable& runnable, const Launch& launch) override;
  void operate(Operation operation) override { tape_.run(std::move(operation)); }
  Scalar read(const HostRead& read) override { return read.field->find(read.plane)->read(read.cell, read.component); }
  void track(const HostRead& read, Number& number) override;
  void write(const HostWrite& write) override;
  /// What is written during a backward pass is part of its result.
  void note_gradient(Field& field, const Box& box, GradientOrigin /*origin*/) override {
    below().note_gradient(field, box, GradientOrigin::Computed);
  }
  void begin_call(const CustomCall& /*call*/) override {}
  void end_call(const CustomCall& /*call*/, bool /*succeeded*/) override {}
  bool takes_steps() const override { return false; }
  bool tracks(Shield /*shield*/) const override { return false; }
  Recording recording() const override { return std::max(below().recording(), Recording::Once); }

 private:
  Tape& tape_;
};

}  // namespace pullback::runtime
