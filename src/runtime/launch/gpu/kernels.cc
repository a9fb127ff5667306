#include "runtime/launch/gpu/kernels.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "compiler/ir/faults.h"

namespace pullback::runtime::gpu {
namespace {

using compiler::gpu::Code;

struct Loaded {
  std::mutex mutex;
  std::map<std::pair<const device::Context*, std::string>, std::weak_ptr<const device::Module>> tasks;
  size_t after_sweep = 0;
  std::map<std::pair<const device::Context*, FixedKernel>, Kernel> fixed;
};

// Never destroyed, since the driver may have shut down by then.
Loaded& loaded() {
  static auto* const kLoaded = new Loaded();
  return *kLoaded;
}

std::shared_ptr<const device::Module> load(const device::Context& context, const Code& code) {
  return std::make_shared<const device::Module>(context, code.ptx, compiler::gpu::kEntryName, code.is_in_pieces);
}

}  // namespace

Kernels::Kernels(const device::Context& context, const Options& options)
    : context_(context), compiler_(compiler::gpu::make_compiler(options.piece_size, options.cache)) {}

std::unique_ptr<compiler::Executable> Kernels::compile(const compiler::AnalysedTask& task,
                                                       const compiler::Promises& promises) {
  Loaded& all = loaded();
  std::shared_ptr<const device::Module> module;
  Code code = compiler_->compile(task, promises, [&](const std::string& key) {
    const std::scoped_lock lock(all.mutex);
    module = all.tasks[{&context_, key}].lock();
    return module != nullptr;
  });
  if (!module) {
    module = load(context_, code);
    const std::scoped_lock lock(all.mutex);
    all.tasks[{&context_, code.key}] = module;
    if (all.tasks.size() > 2 * all.after_sweep) {
      std::erase_if(all.tasks, [](const auto& entry) { return entry.second.expired(); });
      all.after_sweep = all.tasks.size();
    }
  }
  auto result = std::make_unique<LoadedTask>(Kernel{std::move(module), std::move(code.arguments)},
                                             compiler::gpu::AccessPlan(task, promises));
  const auto any = [](const std::vector<bool>& flags) { return std::ranges::count(flags, true) != 0; };
  const compiler::IndexChecks checks = task.signature.index_checks;
  result->checks_indices =
      checks != compiler::IndexChecks::None &&
      std::ranges::any_of(task.accesses.all(), [&](const compiler::Access& access) {
        return result->plan.checked[access.number] && answers_for_indices(task.task, *access.instruction);
      });
  result->may_stray = any(result->plan.strays_reach) && !task.task.is_reverse && checks != compiler::IndexChecks::Axes;
  result->strays_may_conflict = std::ranges::any_of(task.accesses.all(), [&](const compiler::Access& access) {
    return access.writes() && result->plan.strays_reach[access.place().array()];
  });
  result->puts_off = any(result->plan.put_off) || any(result->plan.spilt);
  return result;
}

const Kernel& Kernels::fixed(FixedKernel kernel) {
  const Kernel*& known = fixed_[kernel];
  if (known != nullptr) return *known;
  const std::scoped_lock lock(loaded().mutex);
  Kernel& shared = loaded().fixed[{&context_, kernel}];
  if (!shared.module) {
    const Code code = compiler_->compile(kernel);
    shared = {load(context_, code), code.arguments};
  }
  return *(known = &shared);
}

unsigned count_blocks(double items) {
  return static_cast<unsigned>(std::clamp<double>(std::ceil(items / compiler::gpu::kBlockThreads), 1, kMaxBlocks));
}

}  // namespace pullback::runtime::gpu
