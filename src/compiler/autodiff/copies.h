// What a tape does to memory outside kernels, and the host to numbers, as kernels that can be differentiated.
#pragma once

#include <optional>
#include <vector>

#include "compiler/ir/bulk.h"
#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// The components of a field that a kernel works on.
struct Part {
  Type type;
  Layout layout;
  bool has_gradient;
  int component = -1;  ///< Negative for all.

  auto operator<=>(const Part&) const = default;
};

/// The parameters of both kernels begin with the value, as an `F64`, and the begin and the end of each axis of a box.
constexpr int kFirstSide = 1;

/// `op` on the box of a field and on a counterpart, which is the second buffer unless the op has none.
struct BulkKernel {
  BulkOp op;
  Part target;
  bool counterpart_has_gradient = false;
  /// On these axes the counterpart is only as long as the box.
  std::vector<int> packed_axes;

  auto operator<=>(const BulkKernel&) const = default;
  Kernel build() const;
};

/// Stores the value all over the box, with the derivative of `op` on single elements. The parameters go on with each
/// operand's indices, or else its value.
struct NumberKernel {
  struct Operand {
    std::optional<Part> part;  ///< Without it, a constant.
    int buffer = 0;

    auto operator<=>(const Operand&) const = default;
  };

  Op op;  ///< `Cast` for a copy.
  Part target;
  std::vector<Operand> operands;

  auto operator<=>(const NumberKernel&) const = default;
  Kernel build() const;
};

}  // namespace pullback::compiler
