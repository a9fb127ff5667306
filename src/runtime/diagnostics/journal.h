#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/diagnostics/gradcheck.h"
#include "runtime/session/host_updates.h"

namespace pullback::runtime {

/// What is asked of a session from now until its open tape ends, so that the tape can be checked after the event.
class Journal final : public Observer {
 public:
  /// Takes a copy of all fields.
  Journal(Session& session, GradcheckOptions options);

  /// As `gradcheck` on all that was noted, from the fields as they were at first. They end as they are now.
  void check();

 private:
  void on_launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments, bool is_step) override;
  void on_read(const HostRead& read) override;
  void on_write(const HostWrite& write) override;
  void on_call(const CustomCall& call) override;
  void on_return() override;
  void on_backward(const Tape& tape) override { loss_ = tape.loss(); }

  void add(std::function<void()> entry);

  Session& session_;
  GradcheckOptions options_;
  uint64_t draws_;
  std::vector<std::shared_ptr<Field>> fields_;
  Snapshot initial_;
  std::vector<std::function<void()>> entries_;
  HostUpdates updates_;
  bool in_call_ = false;
  std::shared_ptr<Field> loss_;  ///< Null until the tape has ended.
};

}  // namespace pullback::runtime
