#pragma once

#include <vector>

#include "runtime/session/mode.h"
#include "runtime/tape/tape.h"

namespace pullback::runtime {

class Observer;

class Observers {
 public:
  template <class... Parameters, class... Arguments>
  void tell(void (Observer::*event)(Parameters...), const Arguments&... arguments) const {
    if (are_muted) return;
    for (Observer* observer : all_) (observer->*event)(arguments...);
  }

  bool are_muted = false;

 private:
  friend class Observer;

  std::vector<Observer*> all_;
};

/// Hears what a session does for as long as it lives, and changes nothing. Each event comes before the deed.
class Observer {
 public:
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

  // What the front end asks for. `is_step` is as `Mode::takes_steps`.

  virtual void on_launch(const std::shared_ptr<Program>& /*program*/, std::span<const Scalar> /*arguments*/,
                         bool /*is_step*/) {}
  virtual void on_hand_reverse(const Program& /*program*/) {}
  virtual void on_operation(const Operation& /*operation*/) {}
  /// After the deed, for one number or all the cells of a field, and for what a kernel returns.
  virtual void on_read(const HostRead& /*read*/) {}
  virtual void on_results(std::span<const Scalar> /*results*/) {}
  /// These two come after the deed, for what gives or takes tracked numbers.
  virtual void on_track(const HostRead& /*read*/, const NumberPointer& /*number*/) {}
  virtual void on_numbers(const CallNumbers& /*numbers*/) {}
  virtual void on_write(const HostWrite& /*write*/) {}
  /// These two only for calls that are steps.
  virtual void on_call(const CustomCall& /*call*/) {}
  virtual void on_return() {}
  /// These two enclose a step that a solve takes once for each mode that differentiates it.
  virtual void on_correction() {}
  virtual void on_corrected() {}
  /// The host acts on data that no read has shown, so the same requests would be wrong for other data. `deed` is as in
  /// "factorizes a matrix".
  virtual void on_decision(const std::string& /*deed*/) {}

  // What a tape or forward mode does.

  virtual void on_open() {}
  /// Before a tape, forward mode or a kernel's reverse begins inside one of them.
  virtual void on_nest() {}
  virtual void on_differentiate(const std::shared_ptr<Program>& /*program*/) {}
  virtual void on_backward(const Tape& /*tape*/) {}
  virtual void on_close() {}

 protected:
  explicit Observer(Observers& observers) : observers_(observers) { observers.all_.push_back(this); }
  virtual ~Observer() { std::erase(observers_.all_, this); }

 private:
  Observers& observers_;
};

}  // namespace pullback::runtime
