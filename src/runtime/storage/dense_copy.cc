#include "runtime/storage/dense_copy.h"

#include <algorithm>
#include <map>

namespace pullback::runtime {
namespace {

// The first of a dense array's `width` components, in the order in which the field keeps its cells.
Region in_order_of(const Field& field, const Block& dense, int width) {
  std::map<int32_t, Region::Axis> by_stride;
  int64_t stride = width;
  for (int index = field.layout().rank() - 1; index >= 0; --index) {
    const compiler::Layout::Axis& axis = field.layout().axes()[index];
    if (axis.extent > 1) by_stride[axis.stride] = {axis.extent, stride};
    stride *= axis.extent;
  }
  Region region(dense.data(), field.type(), 1);
  region.is_borrowed = dense.is_borrowed;
  for (const auto& [field_stride, axis] : by_stride) {
    if (region.rank == 0 && axis.stride == region.run) {
      region.run *= axis.count;
    } else {
      region.axes[region.rank++] = axis;
    }
  }
  return region;
}

void copy_planes(BulkOp op, const Field& field, const Block& dense, int component) {
  const compiler::Layout& layout = field.layout();
  const int width = component < 0 ? layout.components() : 1;
  Region region = in_order_of(field, dense, width);
  for (int i = 0; i < width; ++i, region.start += size_of(field.type())) {
    const Region plane = field.run_at((std::max(component, 0) + i) * layout.plane(), layout.cells());
    field.space().apply(op, region, Counterpart::packed(plane.start));
  }
}

}  // namespace

void copy_to_dense(const Field& field, const Block& dense, int component) {
  copy_planes(BulkOp::Restore, field, dense, component);
}

void copy_from_dense(Field& field, const Block& dense, int component) {
  copy_planes(BulkOp::Save, field, dense, component);
}

}  // namespace pullback::runtime
