#pragma once

#include <map>

#include "runtime/session/lifter.h"
#include "runtime/session/observer.h"

namespace pullback::runtime {

/// Turns each launch into one that also carries derivatives forward, through the fields' duals.
///
/// A write from the host gives the element's dual the number's tangent, or zero. A constant that is written to a
/// *parameter* before anything has read it is the value that the seed belongs to, so its dual stays.
///
/// It differentiates a call that has a partner like any other, and so then do the modes around it.
class ForwardMode final : public Mode {
 public:
  /// `outer` is null unless it is inside another mode. `duals` is a set of `Derivatives`.
  ForwardMode(const Observers& observers, MemorySpace& space, Lifter* outer, int duals)
      : observers_(observers), space_(space), outer_(outer), duals_(duals) {}

  /// For a field that gets a seed. It is too late once a kernel has run.
  void add_parameter(const Field& field) {
    if (!has_launched_) parameters_.try_emplace(&field);
  }

  void launch(const KernelCall& call) override;
  void operate(Operation operation) override;
  void track(const HostRead& read, Number& number) override;
  void write(const HostWrite& write) override;
  bool tracks(Shield shield) const override { return shield != Shield::NoGradient; }
  int depth(Shield shield) const override { return tracks(shield) ? below().depth(Shield::None) + 1 : 0; }
  void begin_call(const CustomCall& call) override;
  void end_call(const CustomCall& call, bool succeeded) override;

 private:
  struct Parameter {
    BoxSet touched;
    BoxSet read;  ///< By the host, which counts once any number is handed back.
    bool all_touched = false;
  };

  void pass_on(const KernelCall& call, const std::shared_ptr<Program>& program);
  void write_inside(const HostWrite& write);
  void note_use();
  void note_touches(const KernelCall& call, int buffer, Parameter& parameter);

  const Observers& observers_;
  MemorySpace& space_;
  Lifter* outer_;
  int duals_;
  std::map<const Field*, Parameter> parameters_;
  bool has_launched_ = false;
};

}  // namespace pullback::runtime
