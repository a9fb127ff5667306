#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/testing/array.h"
#include "pullback/plan.h"

namespace pullback::bench {

/// A problem's tensors in one dtype, and what its limit depends on.
class Instance {
 public:
  /// `only` lists the elements that are read, if not all are.
  Tensor input(Array array, const Values& values, const Origins* only = nullptr);
  /// `expected` must outlive the instance. `tolerance` is the error allowed before the rounding to the array's dtype,
  /// as a share of the largest expected magnitude.
  Tensor output(Array array, const Values& expected, double tolerance = 0);

  /// Throws unless each output is its expected value, within the tolerance, rounded once.
  void check() const;

  std::function<Plan()> plan;
  int64_t bytes = 0;         ///< Read and written, in whole cache lines.
  int64_t tensor_bytes = 0;  ///< Of the elements alone.
  int64_t multiply_adds = 0;

 private:
  struct Output {
    Array array;
    const Values* expected;
    double tolerance;
  };

  std::deque<Array> inputs_;
  std::deque<Output> outputs_;
};

using Instantiate = std::function<Instance(DType)>;

struct Problem {
  std::string operator_name;
  std::string size;  ///< "large", "awkward" or "tiny".
  std::string description;
  /// Makes the inputs and runs the reference, once for all dtypes.
  std::function<Instantiate()> prepare;
};

enum class Pass { Forward, Backward };

/// The name of the operator that runs this pass of `forward`.
std::string pass_name(std::string_view forward, Pass pass);

/// Sixteenths below 1. Every dtype holds them, and float32 holds every sum of their products here, so an operator that
/// only adds and multiplies has one right answer, whatever the order of the additions.
Values random_values(int64_t count);

// One file for each family.
void add_modulate_problems(Pass pass, std::vector<Problem>& list);
void add_mhc_problems(Pass pass, std::vector<Problem>& list);
void add_remap_problems(Pass pass, std::vector<Problem>& list);

std::vector<Problem> problems();

}  // namespace pullback::bench
