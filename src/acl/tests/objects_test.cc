#include <memory>
#include <vector>

#include "acl/tests/support.h"

namespace pullback::acl::test {
namespace {

using Numbers = std::vector<int64_t>;

Numbers read(decltype(aclGetViewShape) get, const aclTensor* tensor) {
  int64_t* values = nullptr;
  uint64_t count = 0;
  EXPECT_OK(get(tensor, &values, &count));
  const std::unique_ptr<int64_t[]> owner(values);
  return {values, values + count};
}

template <class Value, class Handle>
Value read(aclnnStatus (*get)(const Handle*, Value*), const Handle* handle) {
  Value value = {};
  EXPECT_OK(get(handle, &value));
  return value;
}

aclTensor* new_rank_zero_tensor() {
  return aclCreateTensor(nullptr, 0, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, nullptr, 0, nullptr);
}

TEST(Tensor, KeepsACopyOfItsDescription) {
  Numbers shape = {2, -3};
  Numbers strides = {1, -2};
  const int64_t storage = 40;
  char data = 0;
  aclTensor* tensor = aclCreateTensor(shape.data(), 2, ACL_BF16, strides.data(), 7, ACL_FORMAT_NCL, &storage, 1, &data);
  shape[0] = strides[0] = 99;
  EXPECT_EQ(read(aclGetViewShape, tensor), (Numbers{2, -3}));
  EXPECT_EQ(read(aclGetViewStrides, tensor), (Numbers{1, -2}));
  EXPECT_EQ(read(aclGetStorageShape, tensor), Numbers{40});
  EXPECT_EQ(read(aclGetViewOffset, tensor), 7);
  EXPECT_EQ(read(aclGetFormat, tensor), ACL_FORMAT_NCL);
  EXPECT_EQ(read(aclGetDataType, tensor), ACL_BF16);
  EXPECT_EQ(read(aclGetRawTensorAddr, tensor), &data);
  EXPECT_OK(aclSetRawTensorAddr(tensor, nullptr));
  EXPECT_EQ(read(aclGetRawTensorAddr, tensor), nullptr);
  EXPECT_OK(aclDestroyTensor(tensor));
}

TEST(Tensor, MayBeRedefinedAndIsDenseWithoutStrides) {
  aclTensor* tensor = new_rank_zero_tensor();
  EXPECT_EQ(read(aclGetViewShape, tensor), Numbers{});
  const int64_t shape[] = {2, 3, 4};
  EXPECT_OK(aclInitTensor(tensor, shape, 3, ACL_INT8, nullptr, 0, ACL_FORMAT_ND, shape, 3, nullptr));
  EXPECT_EQ(read(aclGetViewStrides, tensor), (Numbers{12, 4, 1}));
  EXPECT_REFUSED(aclInitTensor(nullptr, shape, 3, ACL_INT8, nullptr, 0, ACL_FORMAT_ND, shape, 3, nullptr), 161001,
                 "tensor must not be null");
}

TEST(Tensor, NeedsTheLengthsThatItIsPromised) {
  const int64_t length = 1;
  EXPECT_EQ(aclCreateTensor(nullptr, 1, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, &length, 1, nullptr), nullptr);
  EXPECT_TRUE(newest_message().starts_with("aclCreateTensor: viewDims must not be null"));
  EXPECT_EQ(aclCreateTensor(&length, 1, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, nullptr, 1, nullptr), nullptr);
  EXPECT_TRUE(newest_message().starts_with("aclCreateTensor: storageDims must not be null"));
  EXPECT_EQ(aclCreateTensor(&length, -1, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, &length, 1, nullptr), nullptr);
  EXPECT_TRUE(newest_message().starts_with("aclCreateTensor: viewDimsNum is 18446744073709551615"));
  const std::vector<int64_t> ones(129, 1);
  EXPECT_EQ(aclCreateTensor(ones.data(), ones.size(), ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, nullptr, 0, nullptr),
            nullptr);
  EXPECT_TRUE(newest_message().starts_with("aclCreateTensor: viewDimsNum is 129 but must be at most 128"));
}

TEST(Tensor, BadHandlesAreNamed) {
  aclTensor* tensor = new_rank_zero_tensor();
  int64_t* values = nullptr;
  int64_t offset = 0;
  EXPECT_REFUSED(aclGetViewOffset(nullptr, &offset), 161001, "tensor must not be null");
  EXPECT_REFUSED(aclGetViewShape(tensor, &values, nullptr), 161001, "count must not be null");
  EXPECT_REFUSED(aclDestroyIntArray(reinterpret_cast<aclIntArray*>(tensor)), 161002, "array is an aclTensor but");
  EXPECT_REFUSED(aclDestroyTensor(reinterpret_cast<aclTensor*>(&offset)), 161002, "which is not an aclTensor");
  EXPECT_OK(aclDestroyTensor(tensor));
  EXPECT_REFUSED(aclDestroyTensor(tensor), 161002, "already destroyed");
  EXPECT_OK(aclDestroyTensor(nullptr));
}

template <class Element, class Array>
void check_array(Array* (*create)(const Element*, uint64_t), aclnnStatus (*get_size)(const Array*, uint64_t*),
                 aclnnStatus (*destroy)(const Array*)) {
  const Element values[3] = {};
  Array* full = create(values, 3);
  Array* empty = create(nullptr, 3);
  EXPECT_EQ(read(get_size, full), 3);
  EXPECT_EQ(read(get_size, empty), 0);
  EXPECT_EQ(create(values, -1), nullptr);
  EXPECT_REFUSED(get_size(full, nullptr), 161001, "size must not be null");
  for (Array* array : {full, empty, static_cast<Array*>(nullptr)}) EXPECT_OK(destroy(array));
  EXPECT_REFUSED(destroy(full), 161002, "already destroyed");
}

TEST(Array, OfEveryKindKnowsItsSize) {
  check_array(aclCreateIntArray, aclGetIntArraySize, aclDestroyIntArray);
  check_array(aclCreateFloatArray, aclGetFloatArraySize, aclDestroyFloatArray);
  check_array(aclCreateBoolArray, aclGetBoolArraySize, aclDestroyBoolArray);
  check_array(aclCreateTensorList, aclGetTensorListSize, aclDestroyTensorList);
  check_array(aclCreateScalarList, aclGetScalarListSize, aclDestroyScalarList);
}

TEST(List, TakesItsMembersWithIt) {
  const aclTensor* tensors[] = {new_rank_zero_tensor(), new_rank_zero_tensor()};
  EXPECT_OK(aclDestroyTensorList(aclCreateTensorList(tensors, 2)));
  EXPECT_REFUSED(aclDestroyTensor(tensors[1]), 161002, "already destroyed");

  double value = 1;
  const aclScalar* scalars[] = {aclCreateScalar(&value, ACL_DOUBLE), aclCreateScalar(&value, ACL_DOUBLE)};
  EXPECT_OK(aclDestroyScalarList(aclCreateScalarList(scalars, 1)));
  EXPECT_REFUSED(aclDestroyScalar(scalars[0]), 161002, "already destroyed");
  EXPECT_OK(aclDestroyScalar(scalars[1]));
  EXPECT_EQ(aclCreateScalar(nullptr, ACL_FLOAT), nullptr);
}

}  // namespace
}  // namespace pullback::acl::test
