#include <numeric>

#include "acl/tests/operator_support.h"
#include "aclnnop/aclnn_slice.h"
#include "aclnnop/aclnn_slice_v2.h"

namespace pullback::acl::test {
namespace {

using Slice = OnDevice;

Operator one_axis(int64_t dim, int64_t start, int64_t end, int64_t step) {
  return {[=](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
            return aclnnSliceGetWorkspaceSize(t("self"), dim, start, end, step, t("out"), size, executor);
          },
          aclnnSlice};
}

Operator many_axes(const Shape& starts, const Shape& ends, const Shape& axes, const Shape& steps) {
  return {[=](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
            return aclnnSliceV2GetWorkspaceSize(t("self"), IntArray(starts), IntArray(ends), IntArray(axes),
                                                IntArray(steps), t("out"), size, executor);
          },
          aclnnSliceV2};
}

Descriptions call(const Shape& out, aclDataType type = ACL_FLOAT, Layout layout = Layout::Dense) {
  return {{"self", {type, {3, 4}, layout}}, {"out", {type, out, layout}}};
}

// self holds 1 to 12.
void expect_slice(const Operator& slice, const Shape& shape, const Values& expected) {
  Values x(12);
  std::iota(x.begin(), x.end(), 1);
  for (const aclDataType type :
       {ACL_FLOAT, ACL_FLOAT16, ACL_BF16, ACL_INT8, ACL_UINT8, ACL_INT32, ACL_INT64, ACL_BOOL}) {
    for (const Layout layout : {Layout::Dense, Layout::Scattered}) {
      const Tensors t(call(shape, type, layout));
      t["self"].write(x);
      ASSERT_TRUE(slice.runs(t));
      EXPECT_TRUE(t["out"].holds(expected));
    }
  }
}

TEST_F(Slice, FollowsPython) {
  expect_slice(one_axis(-1, 1, 99, 2), {3, 2}, {2, 4, 6, 8, 10, 12});
  expect_slice(one_axis(0, -2, -1, 1), {1, 4}, {5, 6, 7, 8});
  expect_slice(one_axis(1, INT64_MIN, INT64_MAX, INT64_MAX), {3, 1}, {1, 5, 9});
  expect_slice(one_axis(1, 3, 1, 1), {3, 0}, {});
  expect_slice(many_axes({-3, 0}, {3, 3}, {-1, 0}, {1, 2}), {2, 2}, {2, 3, 10, 11});
  expect_slice(many_axes({}, {}, {}, {}), {3, 4}, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12});
}

TEST_F(Slice, ChecksEveryTensor) {
  for (const Operator& slice : {one_axis(1, 0, 99, 1), many_axes({0}, {99}, {1}, {1})}) {
    slice.expect_every_tensor_checked(call({3, 4}));
    for (const aclDataType type : {ACL_DOUBLE, ACL_INT16, ACL_COMPLEX64})
      EXPECT_TRUE(slice.refuses(call({3, 4}, type), "self has dtype ACL_"));
    EXPECT_TRUE(slice.refuses({{"self", {ACL_FLOAT, {}}}, {"out", {ACL_FLOAT, {}}}}, "must have rank 1 to 8"));
  }
}

TEST_F(Slice, ChecksTheRanges) {
  const std::pair<Operator, std::string> cases[] = {
      {one_axis(0, 0, 3, 0), "step is 0 but must be positive"},
      {one_axis(0, 3, -9, -1), "step is -1 but must be positive"},
      {one_axis(2, 0, 3, 1), "dim names axis 2 but self has shape [3, 4]"},
      {many_axes({3}, {-9}, {0}, {-1}), "steps is [-1] but each must be positive"},
      {many_axes({0}, {3}, {-3}, {1}), "axes names axis -3"},
      {many_axes({0, 0}, {3, 3}, {0, -2}, {1, 1}), "names axis 0 twice"},
      {many_axes({0}, {}, {0}, {1}), "ends has length 0"},
      {many_axes({0}, {3}, {}, {1}), "starts, axes and steps have lengths 1, 0 and 1"},
      {many_axes({0}, {3}, {0}, {}), "starts, axes and steps have lengths 1, 1 and 0"},
  };
  for (const auto& [slice, text] : cases) EXPECT_TRUE(slice.refuses(call({3, 4}), text));

  const Tensors t(call({3, 4}));
  const IntArray valid({1});
  const std::string names[] = {"starts", "ends", "axes", "steps"};
  for (size_t missing = 0; missing < std::size(names); ++missing) {
    const aclIntArray* arrays[] = {valid, valid, valid, valid};
    arrays[missing] = nullptr;
    uint64_t size = 0;
    aclOpExecutor* executor = nullptr;
    EXPECT_REFUSED(
        aclnnSliceV2GetWorkspaceSize(t("self"), arrays[0], arrays[1], arrays[2], arrays[3], t("out"), &size, &executor),
        161001, names[missing] + " must not be null");
  }
}

}  // namespace
}  // namespace pullback::acl::test
