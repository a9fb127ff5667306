#pragma once

#include <unordered_set>

#include "runtime/session/session.h"

namespace pullback::runtime {

/// Warns of a tape on which nothing with a gradient leads to the loss.
class ChainWatch final : public Observer {
 public:
  explicit ChainWatch(Session& session) : Observer(session.observers()), session_(session) {}

 private:
  void on_open() override;
  void on_differentiate(const std::shared_ptr<Program>& program) override;
  void on_operation(const Operation& operation) override;
  void on_write(const HostWrite& write) override;
  void on_call(const CustomCall& call) override { any_partner_ = any_partner_ || call.partner; }
  void on_backward(const Tape& tape) override;
  void note_varied(const Field& field);

  Session& session_;
  bool any_partner_ = false;  ///< It may carry anything anywhere.
  std::unordered_set<const Field*> varied_;
};

}  // namespace pullback::runtime
