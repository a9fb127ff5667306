#pragma once

#include <memory>
#include <vector>

#include "compiler/backends/gpu.h"
#include "device/module.h"
#include "runtime/storage/memory_space.h"

namespace pullback::runtime::gpu {

using compiler::gpu::Argument;
using compiler::gpu::Store;

inline device::Address address_of(const std::byte* start) { return reinterpret_cast<uintptr_t>(start); }

/// Memory that a launch needs besides its arrays. If the launch runs out of it, it is replaced by more, for all the
/// commands that share it.
struct Room {
  Block block;
  uint64_t size = 0;  ///< As `Argument::Kind::Size` gives it.
};

/// A kernel that the driver has loaded.
struct Kernel {
  std::shared_ptr<const device::Module> module;
  std::vector<Argument> arguments;
};

/// One launch of a kernel, which can be sent more than once.
struct Call {
  /// A word that is filled in each time.
  struct Late {
    size_t position;
    std::shared_ptr<const Room> room;  ///< Null for the launch's number.
    bool is_size = false;
  };

  device::KernelCall launch;
  std::vector<Late> late;
};

/// What is told of a command's records, when the host next waits. Memory is then as that command left it only if it
/// paused the queue.
class Reporter {
 public:
  virtual ~Reporter() = default;

  virtual std::string print(uint32_t message, const Scalar* values) = 0;
  virtual size_t count_values(uint32_t message) const = 0;
  virtual void note_warning(const compiler::gpu::WarningRecord& record) = 0;
  /// Given the low halves of `Status::fault`.
  [[noreturn]] virtual void raise(std::span<const uint32_t> fault) = 0;
  virtual void note_strays(uint64_t count) = 0;
  /// Undoes the launch and gives it more of the stores whose bits are set, so that it can be sent again.
  virtual void make_room(uint32_t stores) = 0;
  /// Before it is sent again for any reason.
  virtual void renew() = 0;
  /// Once it has run to its end. It may give back room that it did not use.
  virtual void finish() = 0;
};

/// What is sent as a whole: a task with the kernels that finish its sums, or one operation on memory.
struct Command {
  enum class Kind : uint8_t { Memory, Task, ReverseTask };

  std::vector<Call> calls;
  Kind kind = Kind::Memory;
  std::shared_ptr<Reporter> reporter;  ///< Null if it leaves no records.
  bool may_pause = false;
  bool may_fail = false;
  bool is_long = false;
  bool touches_borrowed = false;
  double printed_bytes = 0;  ///< A guess.
  uint32_t number = 0;       ///< Set when it is sent, if it has a reporter.
};

}  // namespace pullback::runtime::gpu
