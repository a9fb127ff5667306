#pragma once

#include <list>
#include <span>
#include <unordered_set>

#include "device/module.h"

namespace pullback::device {

/// Sends batches of launches that have come before as CUDA graphs, each with one call of the driver.
///
/// A batch with the same kernels as an earlier one reuses its graph, and only the arguments that differ are patched.
/// One that comes back with the very same arguments, as in a training loop, gets a graph of its own and no patches.
class Graphs {
 public:
  explicit Graphs(const Context& context);
  ~Graphs();

  /// On the default stream. Gives false, and sends nothing, if a graph is not yet worth its cost.
  bool launch(const Context::Scope& cuda, std::span<const KernelCall> batch);

 private:
  class Graph;

  /// Whether this is its second time or later.
  bool has_seen(uint64_t hash);
  bool make_room();

  const Context& context_;
  std::list<Graph> graphs_;  ///< The most recently used first.
  std::unordered_set<uint64_t> seen_;
  uint64_t batches_ = 0;
};

}  // namespace pullback::device
