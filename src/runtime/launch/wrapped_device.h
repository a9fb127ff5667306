#pragma once

#include <memory>
#include <utility>

#include "runtime/launch/device.h"

namespace pullback::runtime {

/// Another device, for a class that changes only how it runs a task.
class WrappedDevice : public Device {
 public:
  explicit WrappedDevice(std::unique_ptr<Device> device) : device_(std::move(device)) {}

  std::string name() const override { return device_->name(); }
  const std::shared_ptr<MemorySpace>& space() const override { return device_->space(); }
  const std::shared_ptr<compiler::Backend>& backend() const override { return device_->backend(); }
  std::unique_ptr<KeptStore> make_kept_store() override { return device_->make_kept_store(); }
  int64_t most_threads() const override { return device_->most_threads(); }
  bool repeats_order(Runnable& runnable, const Range& range) const override {
    return device_->repeats_order(runnable, range);
  }
  StackAccount* charge_stacks_to(StackAccount* account) noexcept override { return device_->charge_stacks_to(account); }
  void wait() override { device_->wait(); }
  void finish() override { device_->finish(); }
  void catch_up() override { device_->catch_up(); }
  int64_t failures() const override { return device_->failures(); }
  void follow_stream(std::optional<uintptr_t> stream) override { device_->follow_stream(stream); }

 protected:
  Device& wrapped() const { return *device_; }

 private:
  std::unique_ptr<Device> device_;
};

}  // namespace pullback::runtime
