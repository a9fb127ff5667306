#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "runtime/launch/runnable.h"
#include "runtime/programs/coverage.h"

namespace pullback::runtime {

/// What one footprint of a task does to the values of a field.
struct Use {
  int footprint;
  int buffer;
  bool reads;  ///< An addition does.
  bool writes;
  /// For stores to all the components of a cell.
  std::optional<Coverage> coverage;

  bool fills(const Box& box) const { return coverage && coverage->fills(box); }
};

/// Those of each task, worked out once.
class Uses {
 public:
  /// The ones that read come first.
  const std::vector<Use>& of(const Runnable& runnable);

 private:
  struct Entry {
    std::weak_ptr<void> owner;
    std::vector<Use> uses;
  };

  std::unordered_map<const Runnable*, Entry> entries_;
  size_t next_sweep_ = 0;  ///< The size at which those of dropped tasks are removed.
};

}  // namespace pullback::runtime
