#pragma once

#include "runtime/session/lifter.h"
#include "runtime/session/observer.h"

namespace pullback::runtime {

/// Has a tape record the launches and writes that reach it. A launch goes on as the tasks that the tape makes of it.
class TapeMode final : public Mode {
 public:
  /// `outer` is null unless it is inside another mode.
  TapeMode(std::shared_ptr<Tape> tape, const Observers& observers, Lifter* outer)
      : tape_(std::move(tape)), observers_(observers), outer_(outer) {}

  const std::shared_ptr<Tape>& tape() const { return tape_; }

  void launch(const KernelCall& call) override;
  void operate(Operation operation) override { tape_->run(std::move(operation)); }
  void track(const HostRead& read, Number& number) override;
  void write(const HostWrite& write) override;
  void begin_call(const CustomCall& call) override;
  void end_call(const CustomCall& call, bool succeeded) override;
  bool tracks(Shield shield) const override { return shield == Shield::None; }
  int depth(Shield shield) const override { return below().depth(opened(shield)) + (tracks(shield) ? 1 : 0); }
  Recording recording() const override {
    return std::max(below().recording(), tape_->has_checkpoints() ? Recording::Replayed : Recording::Once);
  }

 private:
  void record(Launcher& launcher, const KernelCall& call);

  std::shared_ptr<Tape> tape_;
  const Observers& observers_;
  Lifter* outer_;
};

/// While a tape's backward pass runs. What comes from above is the doing of a partner, which the tape lets run without
/// recording it. The modes that the tape is inside see that as they see its reverse tasks, and no others do.
class BackwardMode final : public Mode {
 public:
  BackwardMode(Tape& tape, Lifter* outer) : tape_(tape), outer_(outer) {}

  void launch(const KernelCall& call) override;
  void run(Runnable& runnable, const Launch& launch) override;
  void operate(Operation operation) override { tape_.run(std::move(operation)); }
  Scalar read(const HostRead& read) override { return read.field->find(read.plane)->read(read.cell, read.component); }
  void track(const HostRead& read, Number& number) override;
  void write(const HostWrite& write) override;
  /// What is written during a backward pass is part of its result.
  void note_gradient(Field& field, const Box& box, GradientOrigin /*origin*/) override {
    below().note_gradient(field, box, GradientOrigin::Computed);
  }
  void begin_call(const CustomCall& call) override;
  void end_call(const CustomCall& call, bool succeeded) override;
  bool takes_steps() const override { return false; }
  bool tracks(Shield shield) const override { return outer_ != nullptr && below().tracks(opened(shield)); }
  int depth(Shield shield) const override { return outer_ != nullptr ? below().depth(opened(shield)) : 0; }
  Recording recording() const override { return std::max(below().recording(), Recording::Once); }

 private:
  Tape& tape_;
  Lifter* outer_;
};

}  // namespace pullback::runtime
