#pragma once

#include "runtime/launch/warnings.h"
#include "runtime/session/host_updates.h"
#include "runtime/session/observer.h"

namespace pullback::runtime {

/// Turns each launch into one that also carries derivatives forward, through the fields' duals.
///
/// A write from the host zeroes the element's dual, unless it sets `parameter`, whose dual is the seed, before the
/// first launch.
class ForwardMode final : public Mode {
 public:
  ForwardMode(const Field* parameter, const Observers& observers, Warnings& warnings)
      : parameter_(parameter), observers_(observers), warnings_(warnings) {}

  void launch(const KernelCall& call) override;
  void operate(Operation operation) override;
  Scalar read(const HostRead& read) override;
  void write(const HostWrite& write) override;

 private:
  const Field* parameter_;
  const Observers& observers_;
  Warnings& warnings_;
  HostUpdates updates_;
  bool any_launch_ = false;
};

}  // namespace pullback::runtime
