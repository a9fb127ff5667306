// What one launch's loops may save under a memory limit: on the stacks of a reverse task, and in kept values.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "runtime/launch/launch.h"

namespace pullback::runtime {

class Device;

/// Charges a device's stacks to a backward pass for as long as it lives, and frees them at its end.
class StackAccount {
 public:
  /// A stack of up to this size is neither charged nor freed. A CPU has one for each thread, and a GPU one in all.
  static constexpr size_t kFreeBytes = size_t{64} << 10;

  /// `held` gives what else counts against `limit` at the moment. `peak` is raised to the most that both take.
  StackAccount(Device& device, std::optional<size_t> limit, std::function<size_t()> held, size_t& peak);
  StackAccount(const StackAccount&) = delete;
  StackAccount& operator=(const StackAccount&) = delete;
  ~StackAccount();

  bool is_limited() const { return limit_.has_value(); }
  /// What the stacks of one launch may take together. A multiple of 16.
  size_t room() const;
  /// Whether this launch of a reverse task should give way to the form that recomputes its long loops.
  /// For an outer mode `is_lifted`, and then each iteration has a stack of its own.
  bool calls_for_recomputing(Runnable& runnable, std::span<const Scalar> parameters, const Range& range,
                             bool is_lifted) const;
  /// Before the stacks of a launch take this much. Refuses more than their room.
  void charge(size_t bytes, const compiler::AnalysedTask& task);
  /// Throws `OutOfMemory`.
  [[noreturn]] void refuse(const compiler::AnalysedTask& task) const;

 private:
  Device& device_;
  StackAccount* outer_;
  std::optional<size_t> limit_;
  std::function<size_t()> held_;
  size_t& peak_;
};

/// Throws `OutOfMemory` if one launch is about to keep more than the limit.
void require_kept_fit(size_t bytes, size_t limit, const compiler::AnalysedTask& task);

/// The most memory that one group of iterations can tie up in its stack, which doubles as it grows. May be infinite.
double most_stack_bytes(Runnable& runnable, std::span<const Scalar> parameters, const Range& range);

}  // namespace pullback::runtime
