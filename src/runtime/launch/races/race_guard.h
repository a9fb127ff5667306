#pragma once

#include <memory>
#include <span>

#include "runtime/launch/device.h"

namespace pullback::runtime {

/// How hard a launch is searched for races.
enum class Scrutiny : uint8_t {
  Text,     ///< For those that do not depend on data.
  Data,     ///< For all.
  Rewound,  ///< For all, on fields that a backward pass may have changed without changing their versions.
};

/// What becomes of a launch that races.
enum class OnRace : uint8_t {
  RunInOrder,
  Raise,  ///< `DataRace`. Every launch is then searched for all races.
};

/// Decides for each launch of a task whether its iterations must run in order. The cheapest test that can tell has the
/// say: the analysis of the task, the bounds of the launch's indices, what a probe has found before, and the probe.
class RaceGuard {
 public:
  virtual ~RaceGuard() = default;

  /// Of `launch` it needs the fields, parameters, locals and range. It may wait for the device.
  virtual bool needs_order(Device& device, const Launch& launch, Scrutiny scrutiny) = 0;
  /// For a launch that has just been found to need order under `Scrutiny::Text`: runs the lowered task in stretches, if
  /// most of those can be parallel. Gives whether it did.
  virtual bool run_in_stretches(Device& device, const Launch& launch) = 0;
};

/// Null if no launch of that task of the lowered `kernel` can race. `written` lists the buffers that the kernel writes.
std::shared_ptr<RaceGuard> make_race_guard(const compiler::Kernel& kernel, size_t task, std::span<const int> written,
                                           OnRace on_race);

}  // namespace pullback::runtime
