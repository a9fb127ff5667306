#pragma once

#include "runtime/storage/field.h"

namespace pullback::runtime {

/// As `Field::copy_out` and `Field::copy_in`, but `dense` is in the field's own space, so nothing waits.
void copy_to_dense(const Field& field, const Block& dense, int component = -1);
void copy_from_dense(Field& field, const Block& dense, int component = -1);

}  // namespace pullback::runtime
