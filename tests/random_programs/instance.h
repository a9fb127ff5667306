#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "program.h"
#include "runtime/sparse/sparse_node.h"

namespace pullback::random_programs {

/// A program built with the compiler, on a runtime of its own.
class Instance {
 public:
  /// Bit `k` of `open_axes` leaves the length of axis `k` of each field and parallel loop to the launch.
  Instance(const Program& program, const runtime::Options& options, int open_axes = 0);

  runtime::Session& runtime() { return runtime_; }
  const std::shared_ptr<runtime::Field>& loss() const { return fields_[0]; }

  /// Also starts the random numbers again.
  void set(runtime::Plane plane, const Arrays& arrays);
  /// Zeros for a plane that a field lacks.
  /// With `of_that`, a derivative of that plane.
  Arrays get(runtime::Plane plane, runtime::Plane of_that = runtime::Plane::Primal);
  /// Those of the innermost forward mode, in double precision.
  void seed_duals(const Arrays& arrays);
  using VisitEntry = std::function<void(size_t id, size_t entry, const std::shared_ptr<runtime::Field>& field,
                                        int64_t cell, int component)>;
  void for_each_entry(const VisitEntry& visit);
  void run_actions();

 private:
  std::shared_ptr<runtime::SparseField> place(const FieldSpec& spec, std::string name);
  /// The cell and component of an entry of `FieldSpec::initial`, as `SparseField::locate` gives them.
  std::pair<int64_t, int> locate(size_t id, int64_t entry, bool wanted);
  void upload(size_t id, runtime::Field& array, const std::vector<double>& numbers);

  const Program& program_;
  runtime::Session runtime_;
  std::vector<std::shared_ptr<runtime::Field>> fields_;
  std::vector<std::shared_ptr<runtime::SparseField>> sparse_;  ///< Null for a dense one.
  std::vector<std::shared_ptr<runtime::Program>> kernels_;
};

}  // namespace pullback::random_programs
