#pragma once

#include <optional>
#include <utility>

#include "core/parallel.h"
#include "runtime/session/session.h"
#include "runtime/storage/moment.h"

namespace pullback::runtime {

struct IsolationOptions {
  /// Where the random numbers start, if not where they have got to.
  std::optional<uint64_t> draws;
  bool deterministic = false;
  bool muted = false;
  /// Kernels are compiled but do not run, which is enough to see what arrays a program makes. Throws `Unsupported`
  /// once the host has read so often that it may be waiting for something that they would compute.
  bool skips_kernels = false;
};

/// Whatever a session does while this lives leaves no trace in the values and gradients of the fields that it had, nor
/// in its random numbers. So a program can be run as a function of its arguments, any number of times.
class Isolation {
 public:
  /// Throws `Unsupported` if a mode is open, since that would see the program but not its undoing.
  Isolation(Session& session, const IsolationOptions& options);
  Isolation(const Isolation&) = delete;
  Isolation& operator=(const Isolation&) = delete;
  ~Isolation();

 private:
  Session& session_;
  ThreadCountScope threads_;
  Session::Repetition repetition_;
  std::shared_ptr<Moment> values_;
  std::vector<std::pair<std::shared_ptr<Field>, Field::GradientState>> fields_;
  Snapshot gradients_;
  const Mode* skipping_ = nullptr;
};

}  // namespace pullback::runtime
