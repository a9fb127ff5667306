#include <algorithm>

#include "acl/objects/objects.h"
#include "core/operand.h"

using namespace pullback;
using namespace pullback::acl;

namespace {

Shape copy_lengths(const int64_t* values, uint64_t count, std::string_view name) {
  if (count == 0) return {};
  require_pointer(Api::Aclnn, values, name);
  if (count > kMaxTensorRank) fail("{}Num is {} but must be at most {}", name, count, kMaxTensorRank);
  return {values, values + count};
}

// Wraps around for an absurd shape, which every operator refuses.
Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size());
  uint64_t step = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = static_cast<int64_t>(step);
    step *= static_cast<uint64_t>(shape[axis]);
  }
  return strides;
}

TensorObject describe(const int64_t* lengths, uint64_t rank, int data_type, const int64_t* strides, int64_t offset,
                      int format, const int64_t* storage_lengths, uint64_t storage_rank, void* storage) {
  const Shape shape = copy_lengths(lengths, rank, "viewDims");
  return {{data_type, format, shape, strides == nullptr ? row_major_strides(shape) : Shape(strides, strides + rank),
           copy_lengths(storage_lengths, storage_rank, "storageDims")},
          storage,
          offset};
}

aclnnStatus get_array(const char* call, const aclTensor* tensor, Shape TensorObject::Layout::* member, int64_t** values,
                      uint64_t* count) {
  return get_call<TensorObject>(call, tensor, "tensor", values, "the pointer to the array", [&](const auto& object) {
    require_pointer(Api::Aclnn, count, "the pointer to the count");
    const Shape& source = object.layout.*member;
    auto* copy = new int64_t[source.size()];
    std::ranges::copy(source, copy);
    *count = source.size();
    return copy;
  });
}

}  // namespace

aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType, const int64_t* stride,
                           int64_t offset, aclFormat format, const int64_t* storageDims, uint64_t storageDimsNum,
                           void* tensorData) {
  return create_call<aclTensor>(__func__, [&] {
    return describe(viewDims, viewDimsNum, dataType, stride, offset, format, storageDims, storageDimsNum, tensorData);
  });
}

aclnnStatus aclInitTensor(aclTensor* tensor, const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType,
                          const int64_t* stride, int64_t offset, aclFormat format, const int64_t* storageDims,
                          uint64_t storageDimsNum, void* tensorData) {
  return aclnn_call(__func__, [&] {
    const auto object = find<TensorObject>(tensor, "tensor");
    *object =
        describe(viewDims, viewDimsNum, dataType, stride, offset, format, storageDims, storageDimsNum, tensorData);
  });
}

aclnnStatus aclDestroyTensor(const aclTensor* tensor) { return destroy_call<TensorObject>(__func__, tensor, "tensor"); }

aclnnStatus aclGetViewShape(const aclTensor* tensor, int64_t** viewDims, uint64_t* viewDimsNum) {
  return get_array(__func__, tensor, &TensorObject::Layout::shape, viewDims, viewDimsNum);
}

aclnnStatus aclGetStorageShape(const aclTensor* tensor, int64_t** storageDims, uint64_t* storageDimsNum) {
  return get_array(__func__, tensor, &TensorObject::Layout::storage_shape, storageDims, storageDimsNum);
}

aclnnStatus aclGetViewStrides(const aclTensor* tensor, int64_t** stridesValue, uint64_t* stridesNum) {
  return get_array(__func__, tensor, &TensorObject::Layout::strides, stridesValue, stridesNum);
}

aclnnStatus aclGetViewOffset(const aclTensor* tensor, int64_t* offset) {
  return get_call<TensorObject>(__func__, tensor, "tensor", offset, "offset",
                                [](const auto& object) { return object.offset; });
}

aclnnStatus aclGetFormat(const aclTensor* tensor, aclFormat* format) {
  return get_call<TensorObject>(__func__, tensor, "tensor", format, "format",
                                [](const auto& object) { return object.layout.format; });
}

aclnnStatus aclGetDataType(const aclTensor* tensor, aclDataType* dataType) {
  return get_call<TensorObject>(__func__, tensor, "tensor", dataType, "dataType",
                                [](const auto& object) { return object.layout.data_type; });
}

aclnnStatus aclGetRawTensorAddr(const aclTensor* tensor, void** addr) {
  return get_call<TensorObject>(__func__, tensor, "tensor", addr, "addr",
                                [](const auto& object) { return object.storage; });
}

aclnnStatus aclSetRawTensorAddr(aclTensor* tensor, void* addr) {
  return aclnn_call(__func__, [&] { find<TensorObject>(tensor, "tensor")->storage = addr; });
}
