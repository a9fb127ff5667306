// Where a tensor's elements lie. The range checks expect a layout that a plan has accepted.
#pragma once

#include <optional>
#include <string_view>

#include "acl/base/allocation.h"
#include "acl/check/footprint.h"
#include "acl/objects/objects.h"

namespace pullback::acl {

bool is_empty(const TensorObject& tensor);

/// Whether the elements follow one another in row-major order.
bool is_dense(const TensorObject::Layout& layout);

/// Whether two neighbouring elements share each byte.
bool is_packed(int data_type);

/// The layout of a packed tensor's bytes. Refuses one whose rows are not dense and made of whole bytes.
Tensor bytes_of_packed(const TensorObject& tensor, std::string_view name);

/// The element whose indices are all zero, or null if the tensor has no storage yet.
void* first_element(const TensorObject& tensor);

/// Refuses a strided input that leaves its storageDims. Programs get those wrong for dense tensors, and still work.
void require_within_storage_shape(const TensorObject& tensor, std::string_view name);

void require_within_block(const TensorObject& tensor, const Allocation& block, std::string_view name);

/// The bytes of `part`, or of the whole tensor, which must lie within the block. Nothing if there are none.
std::optional<Footprint> footprint_of(const TensorObject& tensor, const std::optional<Part>& part,
                                      const Allocation& block);

/// The address at which the runtime can use the first element of a tensor that has been launched.
void* usable_first_element(const TensorObject& tensor);

}  // namespace pullback::acl
