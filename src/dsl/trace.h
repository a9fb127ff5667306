#pragma once

#include <string>
#include <vector>

#include "compiler/ir/builder.h"
#include "dsl/array_kernel.h"
#include "dsl/state.h"

namespace pullback::kernels::detail {

using compiler::Op;
using Values = std::vector<compiler::Value>;

/// The kernel that this thread is building.
///
/// Every value, temporaries too, is held in variables of its own, which is what makes copies independent. The compiler
/// removes them again. C++ lets a handle outlive the lambda that made it, so each remembers its *region*, the run of
/// that lambda, and may be used only while that is open.
class Trace {
 public:
  Trace(RuntimeState& owner, const std::string& name, Where where);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  /// Null outside a kernel.
  static const Trace* active();
  /// Moves the position to `where`. Throws outside a kernel.
  static Trace& at(Where where);

  const std::string& name() const { return name_; }
  const Where& position() const { return position_; }
  compiler::Builder& builder() { return builder_; }

  /// Must come first. An array's handle is a `Local` without variables.
  std::vector<Local> add_parameters(std::span<const Parameter> parameters);
  ArrayParameter& array(const Local& handle);

  Local hold(DType dtype, const Values& values);
  Local hold_indices(std::initializer_list<Operand> indices);
  /// Throws unless `local` may be used here.
  void require_visible(const Local& local) const;
  compiler::Variable variable(const Local& local, int index) const;
  /// Its numbers as they are now. A single one is repeated to make `count`.
  Values read(const Operand& operand, int count = 1);
  Values read_as(Type type, const Operand& operand, int count = 1);
  compiler::Value integer(int64_t number);

  /// Runs `body`, which opens a branch, loop or function in the builder and closes it again.
  void construct(const Body& body);
  /// Runs `body` as a region.
  void region(const Body& body);
  uint64_t innermost_region() const { return regions_.back(); }
  bool is_open(uint64_t region) const;

  /// Runs `body` as the region of a function that is differentiated.
  void differentiated_region(const Body& body);
  void note_access(const Target& target, bool writes);

  int buffer_of(const FieldState& field);
  ArrayKernel finish();

 private:
  void require_whole() const;
  Local add_array(const Parameter& parameter, size_t position);

  RuntimeState& owner_;
  std::string name_;
  compiler::Builder builder_;
  Where position_;
  std::vector<uint64_t> regions_;
  std::vector<compiler::Variable> variables_;
  std::vector<std::pair<std::shared_ptr<runtime::Field>, int>> buffers_;
  std::vector<ArrayParameter> arrays_;
  std::vector<Touches> functions_;
  int open_functions_ = 0;
  bool broken_ = false;  ///< An exception left a construct half built.
};

/// The op that the headers call `name`.
Op op_named(std::string_view name);

}  // namespace pullback::kernels::detail
