#pragma once

#include <memory>
#include <vector>

#include "compiler/autodiff/flatten.h"

namespace pullback::runtime {

class KernelCode;

/// A kernel or a task in which derivatives are ordinary buffers. The members are as in `compiler::FlatTask`.
struct FlatCode {
  std::shared_ptr<KernelCode> code;
  std::vector<compiler::FlatPlane> planes;

  // Only for a task.
  int first_bound = 0;
  std::vector<compiler::Spill> spills;
  int slots = 0;
  std::shared_ptr<KernelCode> count;
  bool count_writes = false;
};

}  // namespace pullback::runtime
