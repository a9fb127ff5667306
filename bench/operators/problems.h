#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "ops/testing/array.h"
#include "pullback/plan.h"

namespace pullback::bench {

/// A problem's tensors in one dtype, and what its limit depends on.
class Instance {
 public:
  /// `only` lists the elements that are read, if not all are.
  Tensor input(Array array, const Values& values, const Origins* only = nullptr);
  /// `expected` must outlive the instance.
  Tensor output(Array array, const Values& expected);

  /// Throws unless each output is its exact value, rounded once.
  void check() const;

  std::function<Plan()> plan;
  int64_t bytes = 0;  ///< Read and written, in whole cache lines.
  int64_t multiply_adds = 0;

 private:
  std::deque<Array> inputs_;
  std::deque<std::pair<Array, const Values*>> outputs_;
};

using Instantiate = std::function<Instance(DType)>;

struct Problem {
  std::string operator_name;
  std::string size;  ///< "large", "awkward" or "tiny".
  std::string description;
  /// Makes the inputs and runs the reference, once for all dtypes.
  std::function<Instantiate()> prepare;
};

std::vector<Problem> problems();

}  // namespace pullback::bench
