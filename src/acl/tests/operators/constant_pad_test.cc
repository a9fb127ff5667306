#include <cmath>
#include <complex>

#include "acl/tests/operator_support.h"
#include "aclnnop/aclnn_constant_pad_nd.h"

namespace pullback::acl::test {
namespace {

using ConstantPad = OnDevice;

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// The scalar is destroyed before the second phase.
template <class T>
Operator padding(const Shape& pads, T value, aclDataType type) {
  return {[=](const Tensors& t, uint64_t* size, aclOpExecutor** executor) mutable {
            const aclScalar* scalar = aclCreateScalar(&value, type);
            const int status =
                aclnnConstantPadNdGetWorkspaceSize(t("self"), IntArray(pads), scalar, t("out"), size, executor);
            aclDestroyScalar(scalar);
            return status;
          },
          aclnnConstantPadNd};
}

Operator padding(const Shape& pads) { return padding(pads, 7.0F, ACL_FLOAT); }

Descriptions call(aclDataType type, const Shape& self, const Shape& out, Layout layout = Layout::Dense) {
  return {{"self", {type, self, layout}}, {"out", {type, out, layout}}};
}

// The first bytes of an output of `type` that is all padding.
template <class T>
std::string filled(T value, aclDataType from, aclDataType type) {
  const Tensors t(call(type, {0}, {2}));
  EXPECT_TRUE(padding({0, 2}, value, from).runs(t));
  return t["out"].storage_bytes().substr(0, aclDataTypeSize(type));
}

TEST_F(ConstantPad, PadsAndCrops) {
  for (const aclDataType type : {ACL_FLOAT, ACL_FLOAT16, ACL_BF16, ACL_DOUBLE, ACL_INT8, ACL_UINT8}) {
    for (const Layout layout : {Layout::Dense, Layout::Scattered}) {
      const Tensors t(call(type, {1, 2, 3}, {1, 3, 4}, layout));
      t["self"].write({1, 2, 3, 4, 5, 6});
      ASSERT_TRUE(padding({-1, 2, 1, 0}).runs(t));
      EXPECT_TRUE(t["out"].holds({7, 7, 7, 7, 2, 3, 7, 7, 5, 6, 7, 7}));
    }
  }
}

TEST_F(ConstantPad, TakesRanksZeroToEight) {
  const Tensors t(call(ACL_FLOAT, {}, {}));
  t["self"].write({5});
  ASSERT_TRUE(padding({}).runs(t));
  EXPECT_TRUE(t["out"].holds({5}));
  EXPECT_TRUE(padding(Shape(16, 1)).runs(Tensors(call(ACL_INT16, Shape(8, 1), Shape(8, 3)))));
  EXPECT_TRUE(padding({}).refuses(call(ACL_FLOAT, Shape(9, 1), Shape(9, 1)), "must have rank 0 to 8"));
}

TEST_F(ConstantPad, ChecksEveryArgument) {
  const Descriptions valid = call(ACL_FLOAT, {2, 3}, {2, 5});
  padding({1, 1}).expect_every_tensor_checked(valid);
  EXPECT_TRUE(padding({1, 1, 0}).refuses(valid, "pad is [1, 1, 0] but must hold (left, right) pairs"));
  EXPECT_TRUE(padding({1, 1, 0, 0, 0, 0}).refuses(valid, "at most one for each axis of self"));
  EXPECT_TRUE(padding({-4, 6}).refuses(valid, "crops more than there is"));
  EXPECT_TRUE(padding({1, 1}, 'a', ACL_STRING).refuses(valid, "value has dtype ACL_STRING"));
  EXPECT_TRUE(padding({1, 1}).refuses(call(ACL_COMPLEX32, {3}, {5}), "self has dtype ACL_COMPLEX32"));
  const Tensors t(valid);
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  EXPECT_REFUSED(aclnnConstantPadNdGetWorkspaceSize(t("self"), IntArray({1, 1}), nullptr, t("out"), &size, &executor),
                 161001, "value must not be null");
  EXPECT_REFUSED(aclnnConstantPadNdGetWorkspaceSize(t("self"), nullptr, nullptr, t("out"), &size, &executor), 161001,
                 "pad must not be null");
}

TEST_F(ConstantPad, APaddedAxisMayEndEmptyOnlyIfNothingGrows) {
  EXPECT_TRUE(padding({-1, -2, 0, 0}).runs(Tensors(call(ACL_FLOAT, {2, 3}, {2, 0}))));
  EXPECT_TRUE(padding({1, 1}).runs(Tensors(call(ACL_FLOAT, {0, 3}, {0, 5}))));
  EXPECT_TRUE(padding({-1, -2, 1, 0}).refuses(call(ACL_FLOAT, {2, 3}, {3, 0}), "no padded axis may end empty"));
}

TEST_F(ConstantPad, ConvertsTheValue) {
  constexpr int64_t kBeyondDouble = (int64_t{1} << 60) + 1;
  EXPECT_EQ(filled(kBeyondDouble, ACL_INT64, ACL_UINT64), bytes_of(kBeyondDouble));
  EXPECT_EQ(filled(257, ACL_INT32, ACL_UINT8), bytes_of<uint8_t>(1));
  EXPECT_EQ(filled(-2.9, ACL_DOUBLE, ACL_INT32), bytes_of(-2));
  EXPECT_EQ(filled(-INFINITY, ACL_FLOAT, ACL_INT64), bytes_of(INT64_MIN));
  EXPECT_EQ(filled(1e30F, ACL_FLOAT, ACL_INT16), bytes_of<int16_t>(INT16_MAX));
  EXPECT_EQ(filled(NAN, ACL_FLOAT, ACL_INT32), bytes_of(0));
  EXPECT_EQ(filled(0.25F, ACL_FLOAT, ACL_BOOL), bytes_of(true));
  EXPECT_EQ(filled(true, ACL_BOOL, ACL_FLOAT), bytes_of(1.0F));
  EXPECT_EQ(filled(-INFINITY, ACL_FLOAT, ACL_FLOAT16), bytes_of<uint16_t>(0xFC00));
  EXPECT_EQ(filled(1 + 0x1p-8 + 0x1p-40, ACL_DOUBLE, ACL_BF16), bytes_of<uint16_t>(0x3F81));
  EXPECT_EQ(filled(uint16_t{0xC100}, ACL_FLOAT16, ACL_DOUBLE), bytes_of(-2.5));
  EXPECT_EQ(filled(3, ACL_INT32, ACL_COMPLEX64), bytes_of(std::complex(3.0F, 0.0F)));
  EXPECT_EQ(filled(std::complex(1.0F, -2.0F), ACL_COMPLEX64, ACL_COMPLEX128), bytes_of(std::complex(1.0, -2.0)));
  EXPECT_EQ(filled(0x7FC01234, ACL_FLOAT, ACL_FLOAT), bytes_of(0x7FC01234));
}

TEST_F(ConstantPad, ConvertsToAndFromSmallFloats) {
  const struct {
    aclDataType type;
    double value;
    uint8_t code;
    bool is_exact = true;
  } cases[] = {
      {ACL_FLOAT8_E5M2, -1.5, 0xBE},
      {ACL_FLOAT8_E5M2, INFINITY, 0x7C},
      {ACL_FLOAT8_E5M2, 0x1p-16, 0x01},
      {ACL_FLOAT8_E5M2, 1.125, 0x3C, false},
      {ACL_FLOAT8_E5M2, 1.375, 0x3E, false},
      {ACL_FLOAT8_E5M2, -1e-9, 0x80, false},
      {ACL_FLOAT8_E4M3FN, 0, 0x00},
      {ACL_FLOAT8_E4M3FN, 448, 0x7E},
      {ACL_FLOAT8_E4M3FN, -1e300, 0xFE, false},
      {ACL_FLOAT8_E8M0, 8, 130},
      {ACL_FLOAT8_E8M0, 0, 0, false},
      {ACL_FLOAT8_E8M0, NAN, 0xFF, false},
      {ACL_HIFLOAT8, 1, 0x08},
      {ACL_HIFLOAT8, 0.5, 0x18},
      {ACL_HIFLOAT8, -3, 0x94},
      {ACL_HIFLOAT8, 32768, 0x6E},
      {ACL_HIFLOAT8, 0x1p-22, 0x01},
      {ACL_HIFLOAT8, 1.0625, 0x09, false},
      {ACL_FLOAT4_E2M1, -6, 0xFF},
      {ACL_FLOAT4_E2M1, 2.5, 0x44, false},
      {ACL_FLOAT4_E1M2, 1.25, 0x55},
  };
  for (const auto& [type, value, code, is_exact] : cases) {
    SCOPED_TRACE(testing::Message() << "dtype " << type << ", value " << value);
    EXPECT_EQ(filled(value, ACL_DOUBLE, type), bytes_of(code));
    if (!is_exact) continue;
    EXPECT_EQ(filled(code, type, ACL_DOUBLE), bytes_of(value));
  }
}

TEST_F(ConstantPad, SmallFloatsMayNotBeCropped) {
  for (const aclDataType type : {ACL_HIFLOAT8, ACL_FLOAT8_E5M2, ACL_FLOAT8_E4M3FN, ACL_FLOAT8_E8M0, ACL_FLOAT4_E1M2})
    EXPECT_TRUE(padding({-2, 2}).refuses(call(type, {4}, {4}), "may not be cropped"));
}

TEST_F(ConstantPad, FourBitFloatsShareTheirBytes) {
  const Tensors t(call(ACL_FLOAT4_E2M1, {2, 2}, {3, 4}));
  t["self"].write({0x12, 0x34, 0, 0});
  ASSERT_TRUE(padding({2, 0, 0, 1}, 6.0F, ACL_FLOAT).runs(t));
  EXPECT_EQ(t["out"].storage_bytes().substr(0, 7), "\x77\x12\x77\x34\x77\x77\xEE");
  EXPECT_TRUE(padding({1, 1}).refuses(call(ACL_FLOAT4_E2M1, {2}, {4}), "its first two amounts must be even"));
  EXPECT_TRUE(padding({2, 0}).refuses(call(ACL_FLOAT4_E2M1, {3}, {5}), "two elements in a byte"));
  EXPECT_TRUE(padding({2, 0}).refuses(call(ACL_FLOAT4_E2M1, {2}, {4}, Layout::Scattered), "each row must be dense"));
  EXPECT_TRUE(padding({2, 0}).refuses(call(ACL_FLOAT4_E2M1, {2}, {6}), "out has shape [6] but must be [4]"));
}

}  // namespace
}  // namespace pullback::acl::test
