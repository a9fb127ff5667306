#pragma once

#include <map>
#include <vector>

#include "runtime/storage/mover.h"
#include "runtime/tape/steps.h"

namespace pullback::runtime {

/// What the host writes to an element that no kernel has touched is an input, and keeps its gradient. But of an access
/// under a branch, or at an index from data, a tape knows only what it may touch, so it records such a write as a
/// store. Where no shadow puts that right, this does: it keeps the gradient that the store's reverse zeroes, and shows
/// it if no earlier value of the element turns out to have one.
class LateInputs {
 public:
  /// `fields` are those that only the host writes.
  LateInputs(const Steps& steps, const std::vector<Field*>& fields, Mover* mover);

  /// Before the reverse of a store.
  void note(const HostStep& write, size_t step);
  void finish();

 private:
  struct Gradient {
    Scalar value;
    std::shared_ptr<Field> copy;  ///< Of its cell, with a mover.
  };
  struct Input {
    std::vector<size_t> first_touch;  ///< By cell: the first step that is sure to have touched it.
    int64_t untouched = 0;            ///< How many have none.
    size_t last_first_touch = 0;
    Box latest;                                             ///< That was entered.
    std::map<std::pair<int64_t, int>, Gradient> gradients;  ///< By cell and component.

    void touch(const Field& field, const Box& box, size_t step);
  };

  Mover* mover_;
  std::map<Field*, Input> inputs_;
};

}  // namespace pullback::runtime
