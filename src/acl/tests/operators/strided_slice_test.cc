#include <algorithm>

#include "acl/tests/operator_support.h"
#include "aclnnop/aclnn_strided_slice.h"
#include "aclnnop/aclnn_strided_slice_grad.h"

namespace pullback::acl::test {
namespace {

using StridedSlice = OnDevice;

struct Subscript {
  Shape begin, end, strides;
  int64_t begin_mask = 0, end_mask = 0, ellipsis = 0, new_axis = 0, shrink = 0;
};

struct Problem {
  Shape shape;
  Subscript subscript;
  Shape sliced;
  Shape picked;  ///< The flat indices that NumPy selects with the same subscript.

  Operator forward() const {
    return {[s = subscript](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
              return aclnnStridedSliceGetWorkspaceSize(t("self"), IntArray(s.begin), IntArray(s.end),
                                                       IntArray(s.strides), s.begin_mask, s.end_mask, s.ellipsis,
                                                       s.new_axis, s.shrink, t("out"), size, executor);
            },
            aclnnStridedSlice};
  }
  Operator backward() const {
    return {[lengths = shape, s = subscript](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
              return aclnnStridedSliceGradGetWorkspaceSize(IntArray(lengths), IntArray(s.begin), IntArray(s.end),
                                                           IntArray(s.strides), t("dy"), s.begin_mask, s.end_mask,
                                                           s.ellipsis, s.new_axis, s.shrink, t("out"), size, executor);
            },
            aclnnStridedSliceGrad};
  }
  Descriptions forward_tensors(aclDataType type = ACL_FLOAT, Layout layout = Layout::Dense) const {
    return {{"self", {type, shape, layout}}, {"out", {type, sliced, layout}}};
  }
  Descriptions backward_tensors(aclDataType type = ACL_FLOAT, Layout layout = Layout::Dense) const {
    return {{"dy", {type, sliced, layout}}, {"out", {type, shape, layout}}};
  }
  testing::AssertionResult forward_refuses(const std::string& text) const {
    return forward().refuses(forward_tensors(), text);
  }
  testing::AssertionResult backward_refuses(const std::string& text) const {
    return backward().refuses(backward_tensors(), text);
  }
};

const Problem kProblems[] = {
    // [0:2, 1:3, 2:4]
    {{3, 4, 5}, {{0, 1, 2}, {2, 3, 4}, {1, 1, 1}}, {2, 2, 2}, {7, 8, 12, 13, 27, 28, 32, 33}},
    // [::-2, -3:99:2]
    {{3, 4}, {{1, -3}, {1, 99}, {-2, 2}, 1, 1}, {2, 2}, {9, 11, 1, 3}},
    // [4:-6:-2] and [4:-1:-2]
    {{5}, {{4}, {-6}, {-2}}, {3}, {4, 2, 0}},
    {{5}, {{4}, {-1}, {-2}}, {0}, {}},
    // [None, ..., -1]
    {{2, 3, 4},
     {.begin = {0, 0, -1}, .end = {0, 0, 0}, .strides = {1, 1, 1}, .ellipsis = 2, .new_axis = 1, .shrink = 4},
     {1, 2, 3},
     {3, 7, 11, 15, 19, 23}},
    // [..., 1:2] and [1, None, 2]
    {{2, 2, 3}, {.begin = {0, 1}, .end = {0, 2}, .strides = {1, 1}, .ellipsis = 1}, {2, 2, 1}, {1, 4, 7, 10}},
    {{2, 3}, {.begin = {1, 0, 2}, .end = {0, 0, 0}, .strides = {1, 1, 1}, .new_axis = 2, .shrink = 5}, {1}, {5}},
    // [2], [()] and an empty tensor's [:, 1:]
    {{4}, {.begin = {2}, .end = {0}, .strides = {1}, .shrink = 1}, {}, {2}},
    {{}, {}, {}, {0}},
    {{0, 3}, {{0, 1}, {0, 0}, {1, 1}, 1, 3}, {0, 2}, {}},
};

void check_forward(const Problem& problem, aclDataType type, Layout layout = Layout::Dense) {
  const Tensors t(problem.forward_tensors(type, layout));
  const Values x = t["self"].randomize(1, 99);
  Values y(problem.picked.size());
  std::ranges::transform(problem.picked, y.begin(), [&](int64_t flat) { return x[flat]; });
  ASSERT_TRUE(problem.forward().runs(t));
  EXPECT_TRUE(t["out"].holds(y));
}

void check_backward(const Problem& problem, aclDataType type, Layout layout = Layout::Dense) {
  const Tensors t(problem.backward_tensors(type, layout));
  const Values grad_y = t["dy"].randomize(1, 99);
  Values grad_x(count_of(problem.shape));
  for (size_t i = 0; i < grad_y.size(); ++i) grad_x[problem.picked[i]] = grad_y[i];
  ASSERT_TRUE(problem.backward().runs(t));
  EXPECT_TRUE(t["out"].holds(grad_x));
}

TEST_F(StridedSlice, EveryMaskDtypeAndLayout) {
  for (const aclDataType type :
       {ACL_FLOAT16, ACL_BF16, ACL_FLOAT, ACL_DOUBLE, ACL_INT8, ACL_INT16, ACL_INT32, ACL_INT64, ACL_UINT8, ACL_UINT16,
        ACL_UINT32, ACL_UINT64, ACL_COMPLEX32, ACL_COMPLEX64}) {
    for (const Problem& problem : kProblems) {
      SCOPED_TRACE(testing::Message() << "dtype " << type << ", problem " << &problem - kProblems);
      for (const Layout layout : {Layout::Dense, Layout::Scattered}) {
        check_backward(problem, type, layout);
        if (type != ACL_DOUBLE) check_forward(problem, type, layout);
      }
    }
  }
}

TEST_F(StridedSlice, TheTwoDirectionsListDifferentDtypes) {
  const Problem& problem = kProblems[0];
  for (const aclDataType type : {ACL_BOOL, ACL_HIFLOAT8, ACL_FLOAT8_E5M2, ACL_FLOAT8_E4M3FN}) {
    check_forward(problem, type);
    EXPECT_TRUE(problem.backward().refuses(problem.backward_tensors(type), "dy has dtype ACL_"));
  }
  EXPECT_TRUE(problem.forward().refuses(problem.forward_tensors(ACL_DOUBLE), "self has dtype ACL_DOUBLE"));
  EXPECT_TRUE(problem.backward().refuses(problem.backward_tensors(ACL_COMPLEX128), "dy has dtype ACL_COMPLEX128"));
}

TEST_F(StridedSlice, ChecksEveryTensorAndArray) {
  const Problem whole = {{3, 4}, {{0, 0}, {0, 0}, {1, 1}, 3, 3}, {3, 4}};
  whole.forward().expect_every_tensor_checked(whole.forward_tensors());
  whole.backward().expect_every_tensor_checked(whole.backward_tensors());

  const Tensors t(whole.backward_tensors());
  const IntArray valid({3, 4});
  const std::string names[] = {"shape", "begin", "end", "strides"};
  for (size_t missing = 0; missing < std::size(names); ++missing) {
    const aclIntArray* arrays[] = {valid, valid, valid, valid};
    arrays[missing] = nullptr;
    uint64_t size = 0;
    aclOpExecutor* executor = nullptr;
    EXPECT_REFUSED(aclnnStridedSliceGradGetWorkspaceSize(arrays[0], arrays[1], arrays[2], arrays[3], t("dy"), 0, 0, 0,
                                                         0, 0, t("out"), &size, &executor),
                   161001, names[missing] + " must not be null");
  }
}

TEST_F(StridedSlice, BothRefuseABadSubscript) {
  const std::pair<Subscript, std::string> cases[] = {
      {{{0, 0}, {3, 4}, {1, 0}}, "strides"},
      {{{0, 0}, {3}, {1, 1}}, "end"},
      {{.begin = {0, 0}, .end = {3, 4}, .strides = {1, 1}, .ellipsis = 3}, "ellipsisMask is 3"},
      {{.begin = {0, 0}, .end = {3, 4}, .strides = {1, 1}, .ellipsis = 9}, "ellipsisMask is 9"},
      {{.begin = {3, 0}, .end = {3, 4}, .strides = {1, 1}, .shrink = 1}, "begin"},
      {{.begin = {0, 0}, .end = {3, 4}, .strides = {-1, 1}, .shrink = 1}, "strides"},
      {{.begin = {0, 0, 0, 0}, .end = {1, 1, 1, 1}, .strides = {1, 1, 1, 1}, .new_axis = 1}, "for 3 axes"},
  };
  for (const auto& [subscript, text] : cases) {
    const Problem problem = {{3, 4}, subscript, {3, 4}};
    EXPECT_TRUE(problem.forward_refuses(text));
    EXPECT_TRUE(problem.backward_refuses(text));
  }
}

TEST_F(StridedSlice, OnlyTheGradientIsStricterThanTensorFlow) {
  const std::pair<Problem, std::string> cases[] = {
      {{{3, 2}, {{1}, {2}, {1}}, {1, 2}, {2, 3}}, "begin has 1 entries but shape has 2"},
      {{{3, 2}, {.begin = {1}, .end = {2}, .strides = {1}, .new_axis = 2}, {1, 2}, {2, 3}}, "begin has 1 entries"},
      {{{3}, {.begin = {1}, .end = {2}, .strides = {2}, .shrink = 1}, {}, {1}}, "strides[0] is 2 but must be 1"},
      {{{3}, {{1}, {2}, {1}, -1}, {2}, {0, 1}}, "beginMask is -1 but must not be negative"},
  };
  for (const auto& [problem, text] : cases) {
    check_forward(problem, ACL_FLOAT);
    EXPECT_TRUE(problem.backward_refuses(text));
  }
}

TEST_F(StridedSlice, TheGradientCountsOnlyAxesLongerThanOne) {
  Problem problem = {{1, 1, 2, 1, 1, 1, 1, 1, 1, 3},
                     {.begin = Shape(10, 0), .end = Shape(10, 2), .strides = Shape(10, 1), .shrink = 0b111111011},
                     {2, 2},
                     {0, 1, 3, 4}};
  check_backward(problem, ACL_FLOAT);
  EXPECT_TRUE(problem.forward_refuses("must have rank 0 to 8"));
  problem.shape = {1, 2, 2, 2, 2, 2, 2, 2, 2, 3};
  EXPECT_TRUE(problem.backward_refuses("at most 8 entries other than 1"));
}

TEST_F(StridedSlice, AnEmptyInputMayHaveAnyEmptyOutput) {
  Problem problem = {{0, 3}, {{0, 0}, {0, 2}, {1, 1}}, {0}};
  EXPECT_TRUE(problem.forward().runs(Tensors(problem.forward_tensors())));
  problem.sliced = {2};
  EXPECT_TRUE(problem.forward_refuses("out has shape [2]"));
}

}  // namespace
}  // namespace pullback::acl::test
