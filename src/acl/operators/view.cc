#include "acl/operators/view.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "acl/runtime/data_types.h"
#include "acl/runtime/heap.h"

namespace pullback::acl {
namespace {

// Holds any offset added to any extent that a plan accepts.
using Wide = __int128_t;

// Positions in the storage, counted in elements.
struct Extent {
  Wide lowest;
  Wide highest;
};

Extent extent_of(const TensorObject& tensor) {
  Extent extent = {tensor.offset, tensor.offset};
  for (size_t axis = 0; axis < tensor.layout.shape.size(); ++axis) {
    const Wide reach = Wide{tensor.layout.shape[axis] - 1} * tensor.layout.strides[axis];
    (reach < 0 ? extent.lowest : extent.highest) += reach;
  }
  return extent;
}

}  // namespace

bool is_empty(const TensorObject& tensor) { return std::ranges::count(tensor.layout.shape, 0) != 0; }

bool is_dense(const TensorObject::Layout& layout) {
  int64_t step = 1;
  for (size_t axis = layout.shape.size(); axis-- > 0;) {
    if (layout.shape[axis] != 1 && layout.strides[axis] != step) return false;
    step *= layout.shape[axis];
  }
  return true;
}

bool is_packed(int data_type) { return data_type == ACL_FLOAT4_E2M1 || data_type == ACL_FLOAT4_E1M2; }

Tensor bytes_of_packed(const TensorObject& tensor, std::string_view name) {
  Tensor bytes(first_element(tensor), DType::UInt8, tensor.layout.shape, tensor.layout.strides);
  const size_t rank = bytes.shape.size();
  bool has_whole_bytes = rank > 0 && bytes.shape.back() % 2 == 0 && tensor.offset % 2 == 0;
  for (size_t axis = 0; axis < rank; ++axis) {
    const bool is_last = axis + 1 == rank;
    if (bytes.shape[axis] > 1 && (is_last ? bytes.strides[axis] != 1 : bytes.strides[axis] % 2 != 0))
      has_whole_bytes = has_whole_bytes && is_empty(tensor);
    (is_last ? bytes.shape : bytes.strides)[axis] /= 2;
  }
  if (!has_whole_bytes) {
    fail(
        "{} has shape {}, strides {} and offset {}, but {} has two elements in a byte, so each row must be dense and "
        "start and end at an even position",
        name, tensor.layout.shape, tensor.layout.strides, tensor.offset, data_type_name(tensor.layout.data_type));
  }
  return bytes;
}

void* first_element(const TensorObject& tensor) {
  if (tensor.storage == nullptr) return nullptr;
  // In unsigned numbers, because the offset is not yet known to stay inside any block.
  const int type = tensor.layout.data_type;
  const uintptr_t bytes = static_cast<uintptr_t>(tensor.offset / (is_packed(type) ? 2 : 1)) * facts_of(type).bytes;
  return std::bit_cast<void*>(std::bit_cast<uintptr_t>(tensor.storage) + bytes);
}

void require_within_storage_shape(const TensorObject& tensor, std::string_view name) {
  const Shape& storage_shape = tensor.layout.storage_shape;
  if (storage_shape.empty() || is_dense(tensor.layout)) return;
  Wide count = 1;
  for (const int64_t length : storage_shape) count = std::clamp<Wide>(count * length, 0, INT64_MAX);
  const Extent extent = extent_of(tensor);
  if (extent.lowest < 0 || extent.highest >= count) {
    refuse(ACLNN_ERR_INNER_NULLPTR, "{} spans elements {} to {} of its storage, but its storageDims are {}", name,
           extent.lowest, extent.highest, storage_shape);
  }
}

void require_within_block(const TensorObject& tensor, const Allocation& block, std::string_view name) {
  const Extent extent = extent_of(tensor);
  const Wide element = facts_of(tensor.layout.data_type).bytes;
  const int sharing = is_packed(tensor.layout.data_type) ? 2 : 1;
  if (tensor.offset % sharing != 0) fail("{} has offset {}, which is in the middle of a byte", name, tensor.offset);
  const Wide begin = block.offset_of(tensor.storage) + extent.lowest * element / sharing;
  const Wide end = block.offset_of(tensor.storage) + (extent.highest + 1) * element / sharing;
  if (begin < 0 || end > block.size) {
    misuse(ACLNN_ERR_PARAM_INVALID, {mention_of(block)},
           "{} has shape {}, strides {} and offset {}, and so in {} spans bytes {} to {} of a block of {} bytes", name,
           tensor.layout.shape, tensor.layout.strides, tensor.offset, data_type_name(tensor.layout.data_type), begin,
           end, block.requested);
  }
}

std::optional<Footprint> footprint_of(const TensorObject& tensor, const std::optional<Part>& part,
                                      const Allocation& block) {
  Part used = part.value_or(Part{0, tensor.layout.shape, tensor.layout.strides});
  if (std::ranges::count(used.shape, 0) != 0) return std::nullopt;
  if (is_packed(tensor.layout.data_type)) {
    Tensor bytes = bytes_of_packed(tensor, "a tensor");
    used = {0, std::move(bytes.shape), std::move(bytes.strides)};
  }
  const auto size = static_cast<int64_t>(facts_of(tensor.layout.data_type).bytes);
  std::vector<Footprint::Axis> axes;
  for (size_t axis = 0; axis < used.shape.size(); ++axis) {
    // The stride of an axis of length 1 may be anything.
    if (used.shape[axis] > 1) axes.push_back({used.shape[axis], used.strides[axis] * size});
  }
  return Footprint(block.offset_of(first_element(tensor)) + used.offset * size, size, std::move(axes));
}

void* usable_first_element(const TensorObject& tensor) {
  const AllocationPointer block = is_empty(tensor) ? nullptr : find_allocation(tensor.storage);
  return block ? block->translate(first_element(tensor)) : nullptr;
}

}  // namespace pullback::acl
