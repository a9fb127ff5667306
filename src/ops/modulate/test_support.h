// Shapes and dtypes for the tests of the family.
#pragma once

#include "ops/modulate/reference.h"
#include "ops/testing/checks.h"

namespace pullback {

struct ModulateProblem {
  explicit ModulateProblem(Random& random) : dtype(random.float_dtype()), shape(random.shape(random.between(0, 2), 3)) {
    const bool is_wide = random.one_in(3);
    model = {element_count(shape), random.length(is_wide ? 9 : 300), random.length(is_wide ? 4500 : 70)};
    if (random.one_in(12)) {
      // Segments; groups of matrices; several tiles even for a norm; rows that are whole cache lines.
      model = random.pick<reference::Modulate>({{2, 259, 513}, {87, 3, 520}, {2, 5, 12300}, {3, 11, 576}});
      shape = {model.batch};
    }
    per_column = per_row = shape;
    if (random.one_in(2)) per_column.push_back(1);
    per_column.push_back(model.columns);
    per_row.push_back(model.rows);
    if (random.one_in(2)) per_row.push_back(1);
    shape.insert(shape.end(), {model.rows, model.columns});
  }

  DType coefficient_dtype(Random& random) const {
    return dtype == DType::Float64 ? dtype : random.pick({dtype, DType::Float16, DType::BFloat16, DType::Float32});
  }
  Values zeros() const { return Values(element_count(per_column)); }

  DType dtype;
  Shape shape;
  Shape per_column;
  Shape per_row;
  reference::Modulate model{};
};

/// Each is the worst case for some part of the workspace.
inline const Shape kWorkspaceShapes[] = {{2, 4096, 3072}, {1, 65536, 72},  {1, 1 << 24, 1},  {4096, 129, 513},
                                         {1 << 22, 1, 1}, {1, 1, 1 << 24}, {512, 256, 4097}, {64, 4, 12288}};

}  // namespace pullback
