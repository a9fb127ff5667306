#pragma once

#include <set>
#include <tuple>

#include "runtime/session/mode.h"

namespace pullback::runtime {

/// Finds the writes from the host that follow a read of the same number with no launch between, as in
/// `loss[None] += c`. A derivative passes through those, as it does in Taichi.
class HostUpdates {
 public:
  void note_launch() { reads_.clear(); }
  void note_read(const HostRead& read) {
    if (read.plane == Plane::Primal && read.field->has_gradient())
      reads_.emplace(read.field.get(), read.cell, read.component);
  }
  /// Each read counts for one write.
  bool take(const HostWrite& write) {
    return write.plane == Plane::Primal && reads_.erase({write.field.get(), write.cell, write.component}) != 0;
  }

  static std::string describe(const Field& field) {
    return "the host read an element of " + field.name() +
           " and then wrote it, inside a tape or forward mode. Arithmetic outside kernels has no gradient, so this is "
           "taken as adding a constant; anything else must be done in a kernel.";
  }

 private:
  std::set<std::tuple<const Field*, int64_t, int>> reads_;
};

}  // namespace pullback::runtime
