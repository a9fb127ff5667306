#pragma once

#include <string>

#include "runtime/session/mode.h"

namespace pullback::runtime {

/// Takes what a front end asks of a session, in the front end's own terms, before any mode or observer hears of it.
class Interceptor {
 public:
  /// Gives false if the session should carry it out after all.
  virtual bool launch(const std::shared_ptr<Program>& program, std::span<const Scalar> parameters,
                      bool takes_numbers) = 0;
  virtual void write(const HostWrite& write) = 0;
  /// Before the session lets the host read some of it.
  virtual void note_read(const Field& field) = 0;
  /// For all else. `deed` is as in "begins a tape".
  [[noreturn]] virtual void refuse(const std::string& deed) const = 0;

 protected:
  ~Interceptor() = default;
};

}  // namespace pullback::runtime
