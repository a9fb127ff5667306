// Many a large loop races only here and there, as one that sets a boundary does at its corners. Cut into stretches that
// run one after another, it gives the result of running in order, and yet most of the stretches can be parallel.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/launch/device.h"

namespace pullback::runtime {

struct Stretch {
  Range range;
  bool races;
};

/// Halves `range` until each part has no race or is short. Empty if it is not worth that, or races in too many places.
std::vector<Stretch> cut_at_races(const Range& range, const std::function<bool(const Range&)>& races);

/// The same task for any range, whatever bounds it was written with.
compiler::Task with_open_range(compiler::Task task);

/// The two forms in which stretches of a task run.
class StretchRunner : public std::enable_shared_from_this<StretchRunner> {
 public:
  StretchRunner(std::shared_ptr<compiler::Backend> backend, compiler::Signature signature, const compiler::Task& task);

  void run(Device& device, Launch launch, std::span<const Stretch> stretches);

 private:
  std::shared_ptr<compiler::Backend> backend_;
  const compiler::Signature signature_;
  Runnable parallel_;
  Runnable ordered_;
};

}  // namespace pullback::runtime
