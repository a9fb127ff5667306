#pragma once

#include "runtime/launch/device.h"
#include "runtime/session/mode.h"

namespace pullback::runtime {

/// The bottom of the stack, which does on the device just what is asked.
class DirectMode final : public Mode {
 public:
  struct Strayed {
    const Runnable* runnable;
    const compiler::Access* access;
    const Field* field;
    int64_t cell;
  };

  explicit DirectMode(Device& device) : device_(device) {}

  void launch(const KernelCall& call) override;
  void run(Runnable& runnable, const Launch& launch) override {
    heard_ == nullptr ? device_.run(runnable, launch) : run_and_listen(runnable, launch);
  }
  void operate(Operation operation) override { operation.forward(); }
  Scalar read(const HostRead& read) override { return read.field->find(read.plane)->read(read.cell, read.component); }
  void track(const HostRead& /*read*/, Number& /*number*/) override {}
  void write(const HostWrite& write) override { write.perform(); }
  void note_gradient(Field& field, const Box& box, GradientOrigin origin) override;
  void begin_call(const CustomCall& /*call*/) override {}
  void end_call(const CustomCall& /*call*/, bool /*succeeded*/) override {}
  bool takes_steps() const override { return true; }
  bool tracks(Shield /*shield*/) const override { return false; }
  int depth(Shield /*shield*/) const override { return 0; }
  Recording recording() const override { return Recording::None; }

  /// Gives the strays of what `action` runs, whatever the modes make of it on its way here.
  std::vector<Strayed> listen(const std::function<void()>& action);

 private:
  void run_and_listen(Runnable& runnable, const Launch& launch);

  Device& device_;
  std::vector<Strayed>* heard_ = nullptr;
};

}  // namespace pullback::runtime
