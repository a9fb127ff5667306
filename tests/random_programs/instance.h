#pragma once

#include <memory>
#include <vector>

#include "program.h"
#include "tape/runtime.h"

namespace pullback::random_programs {

/// A program built with the compiler, on a runtime of its own.
class Instance {
 public:
  Instance(const Program& program, const tape::Options& options);

  tape::Runtime& runtime() { return runtime_; }
  const std::shared_ptr<tape::Field>& loss() const { return fields_[0]; }

  /// Also starts the random numbers again.
  void set(tape::Plane plane, const Arrays& arrays);
  /// Zeros for a plane that a field lacks.
  Arrays get(tape::Plane plane) const;
  void run_actions();

 private:
  const Program& program_;
  tape::Runtime runtime_;
  std::vector<std::shared_ptr<tape::Field>> fields_;
  std::vector<std::shared_ptr<tape::Program>> kernels_;
};

}  // namespace pullback::random_programs
