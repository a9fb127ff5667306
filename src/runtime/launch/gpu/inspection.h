#pragma once

#include "runtime/launch/device.h"
#include "runtime/launch/options.h"
#include "runtime/launch/warnings.h"

namespace pullback::runtime::gpu {

/// Debug mode's search for gradients that are not finite, which only the interpreter can make. It runs
/// each task on copies of what that can touch, before the GPU runs it in earnest.
class Inspection {
 public:
  explicit Inspection(const Options& options);

  std::unique_ptr<Runnable> make_twin(const Runnable& runnable);
  std::unique_ptr<KeptStore> make_kept_store() { return cpu_->make_kept_store(); }
  /// Throws `GradientError`. `space` has the launch's locals; the last two are as in `Launch`.
  void inspect(Runnable& twin, const Launch& launch, MemorySpace& space, KeptStore* keep_in, KeptValues* kept);

 private:
  Warnings unheard_;
  std::unique_ptr<Device> cpu_;
};

}  // namespace pullback::runtime::gpu
