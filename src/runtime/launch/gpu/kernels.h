#pragma once

#include <array>
#include <functional>
#include <map>

#include "runtime/launch/gpu/command.h"
#include "runtime/launch/options.h"

namespace pullback::runtime::gpu {

using compiler::gpu::FixedKernel;

/// Enough to fill the largest GPUs. It is the same for all, so that they add a reduction's terms in the same order.
constexpr int64_t kMaxBlocks = 4096;

struct LoadedTask final : compiler::Executable {
  LoadedTask(Kernel loaded, compiler::gpu::AccessPlan accesses)
      : kernel(std::move(loaded)), plan(std::move(accesses)) {}

  Kernel kernel;
  compiler::gpu::AccessPlan plan;
  bool checks_indices = false;  ///< Whether a bad one would be an error.
  bool may_stray = false;
  /// Whether a stray could land on an element that the task writes.
  bool strays_may_conflict = false;
  bool puts_off = false;
};

/// Compiles and loads kernels. All the sessions of a process share those that are equal.
class Kernels final : public compiler::Backend {
 public:
  Kernels(const device::Context& context, const Options& options);

  compiler::Tiling tiling(const compiler::Task& /*task*/) const override { return {}; }
  /// Gives a `LoadedTask`.
  std::unique_ptr<compiler::Executable> compile(const compiler::AnalysedTask& task,
                                                const compiler::Promises& promises) override;
  const Kernel& fixed(FixedKernel kernel);
  compiler::gpu::Compiler& compiler() { return *compiler_; }

 private:
  const device::Context& context_;
  std::unique_ptr<compiler::gpu::Compiler> compiler_;
  std::map<FixedKernel, const Kernel*> fixed_;
};

/// Where a call's words come from, apart from those that the queue knows.
struct Bindings {
  std::function<uint64_t(const Argument&)> word;
  std::function<std::shared_ptr<const Room>(Store, int index)> room;
};

/// With a thread for each of `items`, as far as `kMaxBlocks` go.
unsigned count_blocks(double items);

}  // namespace pullback::runtime::gpu
