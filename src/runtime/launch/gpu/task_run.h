#pragma once

#include <map>

#include "runtime/launch/gpu/gpu_space.h"
#include "runtime/launch/gpu/needs.h"

namespace pullback::runtime::gpu {

using Rooms = std::array<std::shared_ptr<Room>, compiler::gpu::kStores>;

/// An array on the host, and the copy of it that a launch runs on.
struct Staged {
  Field* array;
  Block copy;
  bool is_written = false;
};

/// One launch of a task, from when it is sent until the host has read its records. It owns no field, so one that is
/// dropped meanwhile is freed.
class TaskRun final : public Reporter {
 public:
  TaskRun(GpuSpace& space, Warnings& warnings, Runnable& runnable, Traits& traits, const Launch& launch);

  /// Brings back what the launch wrote to copies.
  void unstage();
  /// Once it has run: moves the kept values to a pool of just their size, if the one they are in is `slack` times that.
  void fit_pool(double slack);

  Rooms rooms;
  std::map<int, std::shared_ptr<Room>> watch_logs;  ///< By buffer.
  /// Empty unless the launch is waited for at once.
  std::vector<Staged> staged;
  /// Counts the bytes of kept values.
  std::shared_ptr<size_t> kept_bytes;
  std::array<bool, compiler::gpu::kStores> may_outgrow{};
  size_t stack_bytes = 0;       ///< Without the pool.
  bool measures_stack = false;  ///< Its cursors outlast it, and its pool is worth asking about.
  bool touches_borrowed = false;

 private:
  std::string print(uint32_t message, const Scalar* values) override;
  size_t count_values(uint32_t message) const override { return task_.signature.messages[message].types.size(); }
  void note_warning(const compiler::gpu::WarningRecord& record) override;
  [[noreturn]] void raise(std::span<const uint32_t> fault) override;
  void note_strays(uint64_t count) override;
  void make_room(uint32_t stores) override;
  void renew() override;
  void finish() override;

  Room* room(Store store) const { return rooms[static_cast<size_t>(store)].get(); }
  size_t measure_pool(Store store, int cursor);
  void grow(Store store, Room& grown, size_t bytes);
  void report_bad_index(uint32_t access, const void* indices);

  GpuSpace& space_;
  Warnings& warnings_;
  std::shared_ptr<void> owner_;
  Runnable& runnable_;
  const compiler::AnalysedTask& task_;
  Traits& traits_;
  std::vector<std::shared_ptr<const compiler::Buffer>> buffers_;
  std::vector<Scalar> parameters_;
  Range range_;
  size_t keep_limit_;
  bool had_listener_;
  std::weak_ptr<const StrayListener> listener_;
  void* ticket_;
};

}  // namespace pullback::runtime::gpu
