// Operators run on the CPU, so they see a field that is on a GPU through a copy.
#pragma once

#include <deque>
#include <optional>

#include "core/memory.h"
#include "dsl/state.h"

namespace pullback::kernels::detail {

/// A field with the shape of a tensor, and without its runtime: a tape that held that would keep itself alive.
class View {
 public:
  View(const AnyField& field);

  Tensor over(std::byte* data) const { return {data, dtype_, shape_, strides_}; }
  runtime::Field& field() const { return *field_; }

 private:
  std::shared_ptr<runtime::Field> field_;
  DType dtype_;
  Shape shape_;
  Shape strides_;
};

using OptionalView = std::optional<View>;

/// The tensors of one run of an operator. Their copies last no longer, so that a tape holds none.
class HostTensors {
 public:
  enum class Purpose : uint8_t {
    Run,
    Check,  ///< The operator is only planned, so nothing is copied.
  };

  explicit HostTensors(Purpose purpose) : purpose_(purpose) {}

  Tensor input(const View& view, Plane plane = Plane::Primal);
  std::optional<Tensor> optional_input(const OptionalView& view);
  Tensor output(const View& view);
  /// Backward operators overwrite and a tape adds, so this is never the gradient's own memory. Nothing unless the input
  /// is there and has a gradient.
  std::optional<Tensor> gradient_for(const OptionalView& input);

  /// Puts the outputs in their fields, and adds the gradients to theirs.
  void deliver();

 private:
  enum class Role : uint8_t { Input, Output, Addend };
  struct Copy {
    runtime::Field* field;
    Role role;
    Memory memory;
  };

  std::byte* add_copy(runtime::Field& field, Role role);

  Purpose purpose_;
  std::deque<Copy> copies_;
};

}  // namespace pullback::kernels::detail
