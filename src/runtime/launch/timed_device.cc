#include "runtime/launch/timed_device.h"

#include <chrono>

#include "runtime/launch/wrapped_device.h"

namespace pullback::runtime {
namespace {

class TimedDevice final : public WrappedDevice {
 public:
  TimedDevice(std::unique_ptr<Device> device, const Options& options)
      : WrappedDevice(std::move(device)), options_(options) {}

  void run(Runnable& runnable, const Launch& launch) override {
    wait();
    const double compiled = runnable.compile_seconds;
    const auto start = std::chrono::steady_clock::now();
    wrapped().run(runnable, launch);
    wait();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    const compiler::AnalysedTask& task = runnable.analysed();
    options_.profile({task.signature.name, task.task.is_reverse || task.task.is_from_reverse, &runnable,
                      taken.count() - (runnable.compile_seconds - compiled)});
  }

 private:
  const Options& options_;
};

}  // namespace

std::unique_ptr<Device> make_timed_device(std::unique_ptr<Device> device, const Options& options) {
  return std::make_unique<TimedDevice>(std::move(device), options);
}

}  // namespace pullback::runtime
