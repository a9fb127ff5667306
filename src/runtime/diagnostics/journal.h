#pragma once

#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "runtime/diagnostics/gradcheck.h"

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
  void on_operation(const Operation& operation) override;
  void on_track(const HostRead& read, const NumberPointer& number) override;
  void on_numbers(const CallNumbers& numbers) override;
  void on_write(const HostWrite& write) override;
  void on_call(const CustomCall& call) override;
  void on_return() override;
  void on_nest() override;
  void on_backward(const Tape& tape) override { loss_ = tape.loss(); }

  struct Repeated {
    double value;
    NumberPointer number;  ///< Null outside a tape.
  };

  const Repeated& repeat(const NumberPointer& number);
  void add(std::function<void()> entry);

  Session& session_;
  GradcheckOptions options_;
  uint64_t draws_;
  std::vector<std::shared_ptr<Field>> fields_;
  Snapshot initial_;
  std::vector<std::function<void()>> entries_;
  std::shared_ptr<CallNumbers> latest_numbers_;           ///< Of the last launch.
  std::unordered_map<const Number*, Repeated> repeated_;  ///< In the repetition that is under way.
  std::shared_ptr<Field> loss_;                           ///< Null until the tape has ended.
};

}  // namespace pullback::runtime
