#pragma once

#include <span>
#include <vector>

#include "dsl/array_kernel.h"

namespace pullback::kernels::detail {

/// The arrays of one launch, as fields. The caller's own memory goes through a copy, since a tape may need it after the
/// caller has freed it.
class ArrayArguments {
 public:
  ArrayArguments(const std::shared_ptr<RuntimeState>& owner, const ArrayKernel& kernel,
                 std::span<const Argument> arguments);

  std::span<const AnyField> fields() const { return fields_; }
  /// Throws unless what `program` writes can be copied back.
  void check_writes(const runtime::Program& program) const;
  void copy_back(const runtime::Program& program) const;

 private:
  struct Copy {
    const ArrayParameter* array;
    const Tensor* memory;
    AnyField field;
  };

  void check(const ArrayParameter& array, const Tensor& memory) const;
  AnyField copy_of(const std::shared_ptr<RuntimeState>& owner, const ArrayParameter& array, const Tensor& memory);

  const ArrayKernel& kernel_;
  std::vector<AnyField> fields_;
  std::vector<Copy> copies_;
};

}  // namespace pullback::kernels::detail
