#pragma once

#include "runtime/launch/gpu/queue.h"
#include "runtime/launch/stacks.h"
#include "runtime/storage/saved_cells.h"

namespace pullback::runtime::gpu {

/// The GPU's memory. Each operation is a kernel, since the driver's copies could be neither paused nor put in a graph
/// with the launches around them.
class GpuSpace final : public MemorySpace {
 public:
  GpuSpace(const device::Context& context, const Options& options, Warnings& warnings)
      : MemorySpace(/*on_host=*/false),
        kernels(std::make_shared<Kernels>(context, options)),
        queue(context, options, warnings) {}

  Block allocate(size_t bytes, Contents contents) override;
  void apply(BulkOp op, const Region& region, Counterpart other, Scalar value) noexcept override;
  bool differs(const Region& region, Counterpart other) override;
  void download(const Region& source, std::byte* target) override;
  void upload(const Region& target, const std::byte* source) override;

  /// Ready for the next launch.
  Room make_room(Store store, size_t bytes);
  /// What the stacks of a launch may take, with their pool.
  size_t stack_room() const;
  /// Throws `OutOfMemory` if that is more than their room.
  void charge_stacks(size_t bytes, const compiler::AnalysedTask& task) const;
  /// Exchanges a table of `LoggedCell` with its elements, which have moved by `shift` bytes since they were logged.
  void swap_logged(const std::shared_ptr<const Room>& log, int64_t shift, bool is_borrowed) noexcept;

  const std::shared_ptr<Kernels> kernels;
  Queue queue;
  StackAccount* stack_account = nullptr;

 private:
  Command bulk(FixedKernel kernel, Region region, Counterpart other, Scalar value);
  void follow_owner(const Region& region);
};

/// Cells that a launch logs as it first writes them.
class LoggedCells final : public SavedCells {
 public:
  LoggedCells(GpuSpace& space, Field& field, std::vector<Box> boxes, std::shared_ptr<const Room> log)
      : space_(space), field_(field), start_(field.data()), boxes_(std::move(boxes)), log_(std::move(log)) {}

  /// Each is there once, so the direction does not matter.
  void swap(Direction /*direction*/) noexcept override {
    space_.swap_logged(log_, field_.data() - start_, field_.whole().is_borrowed);
  }
  void for_each_box(const std::function<void(const Box&)>& visit) const override {
    for (const Box& box : boxes_) visit(box);
  }
  size_t bytes() const override { return log_->size; }
  bool are_many() const override { return false; }

 private:
  GpuSpace& space_;
  Field& field_;
  std::byte* start_;
  std::vector<Box> boxes_;
  std::shared_ptr<const Room> log_;
};

}  // namespace pullback::runtime::gpu
