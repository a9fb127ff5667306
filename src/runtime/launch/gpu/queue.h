#pragma once

#include <deque>
#include <exception>
#include <optional>

#include "device/memory_pool.h"
#include "device/stream.h"
#include "runtime/launch/gpu/kernels.h"
#include "runtime/launch/warnings.h"

namespace pullback::runtime::gpu {

/// Sends commands to the GPU without waiting, and deals with their records when something does wait.
///
/// From the first command that may pause the queue, it keeps all until that wait, in order to send again those that
/// did nothing. After an error it sends only those that work on memory, which the runtime's own state depends on.
class Queue {
 public:
  /// `options` and `warnings` must last until `close`.
  Queue(const device::Context& context, const Options& options, Warnings& warnings);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  /// Finishes what was sent, and lets go of all that is idle.
  void close() noexcept;

  /// Its contents are not set. Throws `OutOfMemory`.
  Block allocate(size_t bytes);
  /// The same, but all commands until the next wait take turns with it, so a long queue needs no more than one.
  Block scratch(Store store, size_t bytes);
  /// Lets go of it if it has more than `bytes`.
  void trim_scratch(Store store, size_t bytes) noexcept;
  const std::shared_ptr<Room>& prints();
  Call bind(const Kernel& kernel, unsigned blocks, const Bindings& bindings);
  /// A failure is kept for the next call that throws.
  void push(Command command) noexcept;
  /// Later tasks are dropped until the error has been thrown, or only those from the next reverse one on.
  void note_failure(std::exception_ptr error, bool spares_forward_tasks = false) noexcept;

  /// Throws an error that is already known, unless it spares forward tasks: that must not cut a kernel short.
  void check();
  /// Throws either kind.
  void check_for_reverses();
  void wait();
  /// Waits only if something may yet pause the queue or fail, and throws either kind of error.
  void catch_up();
  int64_t failures() const { return failures_; }

  /// These wait first.
  void upload(std::byte* target, const void* source, size_t bytes);
  void download(void* target, const std::byte* source, size_t bytes);
  /// The same, whatever has failed.
  void download_as_it_is(void* target, const std::byte* source, size_t bytes);
  /// A word that a command left, which is known to have run. It reads no records.
  uint64_t read_finished(const std::byte* source);
  /// Runs a command that may set `Header::differs`.
  bool find_difference(Command command);

  std::optional<uintptr_t> followed_stream;

 private:
  using Header = compiler::gpu::Status::Header;

  void send(Command command);
  void settle() noexcept;
  void wait_for_device();
  void read_records(std::deque<Command>& unsent);
  void read_prints(const Header& header, uint32_t undone);
  void read_warnings();
  template <class Action>
  void guarded(const Action& action) noexcept;

  const device::Context& context_;
  const Options* options_;
  Warnings* warnings_;
  std::shared_ptr<device::MemoryPool> pool_;
  device::Stream stream_;
  device::MappedWord interrupt_;
  Block status_;
  std::shared_ptr<Room> prints_;
  Block long_arguments_;

  // Since the last wait.
  bool is_busy_ = false;
  bool has_records_ = false;
  bool may_fail_ = false;
  double printed_bytes_ = 0;
  std::vector<std::shared_ptr<Reporter>> reporters_;  ///< By number, from one.
  std::deque<Command> kept_;
  std::array<Block, compiler::gpu::kStores> scratch_;

  int resuming_ = 0;  ///< How many waits are under way, since a reporter may itself wait.
  /// While set, the front end's hooks are called. A signal handler may then read fields as they happen to be.
  bool is_reading_records_ = false;
  bool differed_ = false;
  bool drops_forward_tasks_ = false;
  std::exception_ptr error_;
  int64_t failures_ = 0;
};

}  // namespace pullback::runtime::gpu
