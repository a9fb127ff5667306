#include "runtime/launch/stacks.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/fail.h"
#include "runtime/launch/device.h"

namespace pullback::runtime {
namespace {

// A stack that is being moved to one of twice its size.
constexpr double kGrowthFactor = 3;
// The checkpoints of one value take about this much too.
constexpr double kSmallestWorthRecomputing = 8192;

std::string locate_first(compiler::Op op, const compiler::AnalysedTask& task) {
  int32_t position = 0;
  walk(task.task.body, [&](const compiler::Instruction& instruction) {
    if (position == 0 && instruction.op == op) position = instruction.position;
  });
  return task.signature.positions[position].to_string();
}

}  // namespace

StackAccount::StackAccount(Device& device, std::optional<size_t> limit, std::function<size_t()> held, size_t& peak)
    : device_(device), outer_(device.charge_stacks_to(this)), limit_(limit), held_(std::move(held)), peak_(peak) {}

StackAccount::~StackAccount() { device_.charge_stacks_to(outer_); }

size_t StackAccount::room() const {
  return (limit_ ? *limit_ - std::min(*limit_, held_()) : std::numeric_limits<size_t>::max()) / 16 * 16;
}

bool StackAccount::calls_for_recomputing(Runnable& runnable, std::span<const Scalar> parameters, const Range& range,
                                         bool is_lifted) const {
  if (!limit_ || !runnable.pushes().any()) return false;
  const int64_t groups = runnable.count_groups(range);
  const auto stacks = static_cast<double>(is_lifted ? groups : std::min(groups, device_.most_threads()));
  const double bytes = most_stack_bytes(runnable, parameters, range);
  return bytes > kSmallestWorthRecomputing && bytes * stacks > static_cast<double>(std::max(room(), kFreeBytes));
}

void StackAccount::charge(size_t bytes, const compiler::AnalysedTask& task) {
  if (bytes <= kFreeBytes) return;
  if (bytes > room()) refuse(task);
  peak_ = std::max(peak_, held_() + bytes);
}

void StackAccount::refuse(const compiler::AnalysedTask& task) const {
  fail<OutOfMemory>(
      "the reverse of a loop in kernel {} must save more of what the loop carries than the {} bytes that are left of "
      "the tape's memory_limit, even if it recomputes; raise the limit.\n{}",
      task.signature.name, room(), locate_first(compiler::Op::Push, task));
}

void require_kept_fit(size_t bytes, size_t limit, const compiler::AnalysedTask& task) {
  if (bytes <= limit) return;
  fail<OutOfMemory>(
      "in one launch, kernel {} overwrites more values that its reverse needs than the tape's memory_limit holds; "
      "raise the limit, split the work into several launches, or carry a long loop's state in local variables.\n{}",
      task.signature.name, locate_first(compiler::Op::Keep, task));
}

double most_stack_bytes(Runnable& runnable, std::span<const Scalar> parameters, const Range& range) {
  const double pushes = runnable.pushes().in(runnable.find_bounds(parameters, range)).most;
  return kGrowthFactor * pushes * runnable.tiling().lanes * sizeof(Scalar);
}

}  // namespace pullback::runtime
