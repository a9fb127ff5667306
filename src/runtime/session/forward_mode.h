#pragma once

#include "runtime/session/observer.h"

namespace pullback::runtime {

/// Turns each launch into one that also carries derivatives forward, through the fields' duals.
///
/// A write from the host gives the element's dual the number's tangent, or zero. A constant that is written to
/// `parameter` before anything has read it is the value that the seed belongs to, so its dual stays.
class ForwardMode final : public Mode {
 public:
  ForwardMode(const Field* parameter, const Observers& observers, MemorySpace& space)
      : parameter_(parameter), observers_(observers), space_(space) {}

  void launch(const KernelCall& call) override;
  void operate(Operation operation) override;
  void track(const HostRead& read, Number& number) override;
  void write(const HostWrite& write) override;
  bool tracks(Shield shield) const override { return shield != Shield::NoGradient; }
  int depth() const override { return below().depth() + 1; }

 private:
  void note_use();
  void note_touches(const KernelCall& call);

  const Field* parameter_;
  const Observers& observers_;
  MemorySpace& space_;
  BoxSet touched_;  ///< Of the parameter.
  BoxSet read_;     ///< What the host has read of it, which counts once any number is handed back.
  bool all_touched_ = false;
};

}  // namespace pullback::runtime
