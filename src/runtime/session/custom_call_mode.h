#pragma once

#include <algorithm>

#include "runtime/session/mode.h"

namespace pullback::runtime {

/// While a call with a custom gradient runs. It marks what passes as shielded, and hides the calls within it.
class CustomCallMode final : public Mode {
 public:
  explicit CustomCallMode(CustomCall call) : call_(std::move(call)) {}

  const CustomCall& call() const { return call_; }

  void launch(const KernelCall& call) override { below().launch(shielded(call)); }
  Scalar read(const HostRead& read) override { return below().read(shielded(read)); }
  void write(const HostWrite& write) override { below().write(shielded(write)); }
  void begin_call(const CustomCall& /*call*/) override {}
  void end_call(const CustomCall& /*call*/, bool /*succeeded*/) override {}
  bool takes_steps() const override { return false; }

 private:
  template <class Request>
  Request shielded(Request request) const {
    request.shield = std::max(request.shield, call_.shield());
    return request;
  }

  CustomCall call_;
};

}  // namespace pullback::runtime
