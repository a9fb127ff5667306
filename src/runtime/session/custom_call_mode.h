#pragma once

#include <algorithm>
#include <map>
#include <set>

#include "runtime/session/mode.h"

namespace pullback::runtime {

/// While a call with a custom gradient runs. It marks what passes as shielded, and hides the calls within it.
///
/// Under `Shield::NoGradient` it also tells two kinds of write apart. An *update*, whose value depends on what its
/// element held, lets the element's gradient through. Any other stores a constant, which ends the chain.
class CustomCallMode final : public Mode {
 public:
  explicit CustomCallMode(CustomCall call) : call_(std::move(call)) {}

  const CustomCall& call() const { return call_; }

  void launch(const KernelCall& call) override;
  Scalar read(const HostRead& read) override { return below().read(shielded(read)); }
  void track(const HostRead& read, Number& number) override;
  void write(const HostWrite& write) override;
  void begin_call(const CustomCall& /*call*/) override {}
  void end_call(const CustomCall& /*call*/, bool /*succeeded*/) override {}
  bool takes_steps() const override { return false; }
  bool tracks(Shield shield) const override { return below().tracks(std::max(shield, call_.shield())); }
  int depth(Shield shield) const override { return below().depth(std::max(shield, call_.shield())); }

 private:
  using Fields = std::set<const Field*>;

  template <class Request>
  Request shielded(Request request) const {
    request.shield = std::max(request.shield, call_.shield());
    return request;
  }
  bool sorts_writes() const { return call_.shield() == Shield::NoGradient && below().depth(Shield::None) != 0; }
  void find_cuts(const Program& program, Flows& flows, std::vector<Fields>& local_origins, std::vector<bool>& cutting);

  CustomCall call_;
  /// For each field that the call has written, those that went into it: an update may pass through scratch fields.
  std::map<const Field*, Fields> origins_;
  std::map<std::pair<const Field*, int>, BoxSet> read_by_host_;  ///< By component, or -1 for all.
};

}  // namespace pullback::runtime
