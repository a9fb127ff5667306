#pragma once

#include <span>
#include <vector>

#include "core/memory.h"
#include "runtime/launch/runnable.h"

namespace pullback::runtime {

/// Lets threads scatter-add without atomics: each but the first adds into copies of its own, which are then merged.
/// The copies are kept between runs, all zero.
class ThreadCopies {
 public:
  /// Takes the arrays that `runnable` scatters into, within `boxes`. `fields` must last until `merge` or `drop`.
  void choose(const Runnable& runnable, std::span<const Box> boxes, std::span<Field* const> fields);
  void drop() { sinks_.clear(); }
  /// Of one thread's copies.
  double elements() const;

  /// The task's `arrays`, with the copies of `worker` in place of those chosen.
  std::byte* const* sinks_for(int worker, const std::vector<std::byte*>& arrays);
  /// `anywhere` says that an addition may have left its box.
  void merge(int workers, bool anywhere);

 private:
  struct Sink {
    int array;
    Field* field;
    Box box;
  };
  struct Worker {
    std::vector<std::byte*> arrays;
    std::vector<Memory> copies;  ///< By sink.
  };

  static std::byte* place_copy(Memory& reservation, const Sink& sink);
  void merge_share(const Sink& sink, const Box& box, int workers, int64_t share, int64_t shares) const;

  std::vector<Sink> sinks_;
  std::vector<Worker> workers_;
};

}  // namespace pullback::runtime
