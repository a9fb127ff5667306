#include <algorithm>

#include "acl/tests/operator_support.h"
#include "aclnnop/aclnn_circular_pad2d.h"
#include "aclnnop/aclnn_circular_pad2d_backward.h"
#include "aclnnop/aclnn_circular_pad3d.h"
#include "aclnnop/aclnn_circular_pad3d_backward.h"
#include "aclnnop/aclnn_pad2d_backward.h"
#include "aclnnop/aclnn_reflection_pad1d.h"
#include "aclnnop/aclnn_reflection_pad1d_backward.h"
#include "aclnnop/aclnn_reflection_pad2d.h"
#include "aclnnop/aclnn_reflection_pad3d.h"
#include "aclnnop/aclnn_reflection_pad3d_backward.h"
#include "aclnnop/aclnn_replication_pad1d.h"
#include "aclnnop/aclnn_replication_pad1d_backward.h"
#include "aclnnop/aclnn_replication_pad2d.h"
#include "aclnnop/aclnn_replication_pad3d.h"
#include "aclnnop/aclnn_replication_pad3d_backward.h"

namespace pullback::acl::test {
namespace {

using ReplicationPad = OnDevice;
using EdgePad = OnDevice;

enum Mode { kReplicate, kReflect, kCircular };

struct Calls {
  decltype(&aclnnReplicationPad1dGetWorkspaceSize) plan_forward;
  decltype(&aclnnReplicationPad1d) forward;
  decltype(&aclnnReplicationPad1dBackwardGetWorkspaceSize) plan_backward;
  decltype(&aclnnReplicationPad1dBackward) backward;
};

#define CALLS(name) {name##GetWorkspaceSize, name, name##BackwardGetWorkspaceSize, name##Backward}
const Calls kCalls[][3] = {
    {CALLS(aclnnReplicationPad1d), CALLS(aclnnReplicationPad2d), CALLS(aclnnReplicationPad3d)},
    {CALLS(aclnnReflectionPad1d), CALLS(aclnnReflectionPad2d), CALLS(aclnnReflectionPad3d)},
    {{}, CALLS(aclnnCircularPad2d), CALLS(aclnnCircularPad3d)},
};

Operator forward_of(size_t axes, const Shape& pads, Mode mode = kReplicate) {
  const Calls& calls = kCalls[mode][axes - 1];
  return {[=](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
            return calls.plan_forward(t("self"), IntArray(pads), t("out"), size, executor);
          },
          calls.forward};
}

Operator backward_of(size_t axes, const Shape& pads, Mode mode = kReplicate) {
  const Calls& calls = kCalls[mode][axes - 1];
  return {[=](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
            return calls.plan_backward(t("gradOutput"), t("self"), IntArray(pads), t("gradInput"), size, executor);
          },
          calls.backward};
}

struct Problem {
  Description x = {ACL_FLOAT, {2, 3, 4, 5, 6}};
  Shape pads = {-1, 1, 0, 2, 1, 0};
  Mode mode = kReplicate;

  Operator forward_call() const { return forward_of(pads.size() / 2, pads, mode); }
  Operator backward_call() const { return backward_of(pads.size() / 2, pads, mode); }

  int64_t amount(size_t axis, int side) const {
    const size_t entry = 2 * (x.shape.size() - 1 - axis) + side;
    return entry < pads.size() ? pads[entry] : 0;
  }
  Description y() const {
    Description padded = x;
    for (size_t axis = 0; axis < x.shape.size(); ++axis) padded.shape[axis] += amount(axis, 0) + amount(axis, 1);
    return padded;
  }
  Descriptions forward() const { return {{"self", x}, {"out", y()}}; }
  Descriptions backward() const { return {{"gradOutput", y()}, {"self", x}, {"gradInput", x}}; }

  int64_t source(size_t axis, int64_t position) const {
    const int64_t last = x.shape[axis] - 1;
    int64_t index = position - amount(axis, 0);
    if (mode == kReplicate) return std::clamp<int64_t>(index, 0, last);
    if (mode == kReflect) return last - std::abs(last - std::abs(index));
    const int64_t lowest = std::max<int64_t>(-amount(axis, 0), 0);
    const int64_t highest = last + std::min<int64_t>(amount(axis, 1), 0);
    while (index < lowest) index += highest - lowest + 1;
    while (index > highest) index -= highest - lowest + 1;
    return index;
  }

  // For each element of y, the element of x that it copies.
  Shape sources() const {
    const Shape padded = y().shape;
    Shape result(count_of(padded));
    for (int64_t flat = 0; flat < std::ssize(result); ++flat) {
      const Shape indices = indices_of(flat, padded);
      for (size_t axis = 0; axis < padded.size(); ++axis) {
        result[flat] = result[flat] * x.shape[axis] + source(axis, indices[axis]);
      }
    }
    return result;
  }
};

void check_forward(const Problem& problem) {
  const Tensors t(problem.forward());
  const Values x = t["self"].randomize(1, 99);
  Values y;
  for (const int64_t source : problem.sources()) y.push_back(x[source]);
  ASSERT_TRUE(problem.forward_call().runs(t));
  EXPECT_TRUE(t["out"].holds(y));
}

void check_both(const Problem& problem) {
  SCOPED_TRACE(testing::Message() << "dtype " << problem.x.type << ", shape " << testing::PrintToString(problem.x.shape)
                                  << ", mode " << problem.mode << ", pads " << testing::PrintToString(problem.pads));
  check_forward(problem);
  const Tensors t(problem.backward());
  const Values grad_y = t["gradOutput"].randomize(1, 99);
  const Shape sources = problem.sources();
  Values grad_x(count_of(problem.x.shape));
  for (size_t i = 0; i < sources.size(); ++i) grad_x[sources[i]] += grad_y[i];
  ASSERT_TRUE(problem.backward_call().runs(t));
  EXPECT_TRUE(t["gradInput"].holds(grad_x));
}

TEST_F(ReplicationPad, CropsInEveryDirectionForEveryDtypeAndRank) {
  std::vector<Shape> paddings = {
      {1, 1, 1, 1, 1, 1}, {-1, 1, 0, 2, 1, 0}, {-1, -2, -1, -1, -2, -1}, {-8, 4, 7, -6, 5, 0}, {-3, -3, 0, 0, 1, 1}};
  for (size_t direction = 0; direction < 6; ++direction) {
    for (const int64_t others : {0, 2}) paddings.emplace_back(6, others)[direction] = -2;
  }
  for (const aclDataType type : {ACL_FLOAT, ACL_FLOAT16, ACL_BF16, ACL_DOUBLE, ACL_COMPLEX64, ACL_COMPLEX128}) {
    for (const Shape& pads : paddings) {
      check_both({{type, {2, 4, 5, 6}}, pads});
      check_both({{type, {2, 2, 4, 5, 6}, Layout::Scattered, ACL_FORMAT_NCDHW}, pads});
    }
  }
}

TEST_F(ReplicationPad, OneAndTwoAxesBehaveAlike) {
  check_both({{ACL_FLOAT, {2, 5}}, {-1, -1}});
  check_both({{ACL_BF16, {2, 3, 1}, Layout::Dense, ACL_FORMAT_NCL}, {0, 999}});
  check_both({{ACL_FLOAT, {1, 4, 4}}, {-1, 1, 1, 1}});
  check_both({{ACL_FLOAT16, {2, 3, 4, 4}, Layout::Scattered, ACL_FORMAT_NCHW}, {9, -2, -1, 3}});
}

TEST_F(ReplicationPad, OnlyTheForwardTakesIntegersAndBytes) {
  for (const aclDataType type :
       {ACL_INT8, ACL_INT16, ACL_INT32, ACL_INT64, ACL_UINT8, ACL_UINT16, ACL_UINT32, ACL_UINT64, ACL_BOOL,
        ACL_HIFLOAT8, ACL_FLOAT8_E5M2, ACL_FLOAT8_E4M3FN, ACL_FLOAT8_E8M0}) {
    const Problem problem = {{type, {2, 4, 5, 6}}};
    check_forward(problem);
    EXPECT_TRUE(backward_of(3, problem.pads).refuses(problem.backward(), "gradOutput has dtype ACL_"));
  }
  const Problem half_complex = {{ACL_COMPLEX32, {2, 4, 5, 6}}};
  EXPECT_TRUE(forward_of(3, half_complex.pads).refuses(half_complex.forward(), "self has dtype ACL_COMPLEX32"));
}

TEST_F(ReplicationPad, ChecksEveryTensor) {
  const Problem problem;
  forward_of(3, problem.pads).expect_every_tensor_checked(problem.forward());
  backward_of(3, problem.pads).expect_every_tensor_checked(problem.backward());
}

void expect_both_refuse(const Problem& problem, const Shape& pads, const std::string& text) {
  EXPECT_TRUE(forward_of(3, pads).refuses(problem.forward(), text));
  EXPECT_TRUE(backward_of(3, pads).refuses(problem.backward(), text));
}

TEST_F(ReplicationPad, ChecksThePadding) {
  expect_both_refuse({}, {1, 1, 1, 1}, "padding has 4 entries but must have 6");
  expect_both_refuse({}, {-4, -3, 0, 0, 0, 0}, "padding");
  expect_both_refuse({}, {INT64_MAX, INT64_MAX, 0, 0, 0, 0}, "padding");
  const Tensors t(Problem().backward());
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  EXPECT_REFUSED(aclnnReplicationPad3dBackwardGetWorkspaceSize(t("gradOutput"), t("self"), nullptr, t("gradInput"),
                                                               &size, &executor),
                 161001, "padding must not be null");
}

TEST_F(ReplicationPad, TakesTwoRanksAndOnlyAnEmptyBatch) {
  const Shape pads = Problem().pads;
  check_both({{ACL_FLOAT, {0, 2, 4, 5, 6}}});
  expect_both_refuse({{ACL_FLOAT, {4, 5, 6}}}, pads, "self has shape [4, 5, 6] but must have rank 4 to 5");
  for (const Shape& shape : {Shape{2, 0, 4, 5, 6}, Shape{0, 4, 5, 6}, Shape{2, 2, 4, 0, 6}}) {
    expect_both_refuse({{ACL_FLOAT, shape}}, pads, "only the batch axis of a tensor of rank 5 may be empty");
  }
}

TEST_F(ReplicationPad, SelfLendsOnlyItsShape) {
  const Problem problem = {{ACL_FLOAT, {1, 1, 2, 1, 2}}, {-1, 1, 0, 1, 1, -1}};
  const Tensors t(problem.backward());
  EXPECT_OK(aclSetRawTensorAddr(t("self"), nullptr));
  t["gradOutput"].write({1, 2, 3, 4, 5, 6, 7, 8});
  ASSERT_TRUE(backward_of(3, problem.pads).runs(t));
  EXPECT_TRUE(t["gradInput"].holds({0, 36, 0, 0}));
}

// Calls `visit` with a problem of the highest rank for each reflecting and each circular operator.
void for_each_operator(const std::function<void(Problem)>& visit) {
  for (const Mode mode : {kReflect, kCircular}) {
    for (size_t axes = mode == kCircular ? 2 : 1; axes <= 3; ++axes) {
      Problem problem = {.mode = mode};
      problem.pads.resize(2 * axes);
      problem.x.shape.erase(problem.x.shape.begin() + 2, problem.x.shape.end() - std::ssize(problem.pads) / 2);
      SCOPED_TRACE(testing::Message() << "mode " << mode << ", " << axes << " axes");
      visit(problem);
    }
  }
}

TEST_F(EdgePad, ReflectsAndWrapsForEveryDtypeRankAndLayout) {
  const Shape paddings[] = {{2, 3, 1, 2, 3, 0}, {-2, 3, 2, -1, -1, 1}, {3, -1, -1, -1, 0, 3}, {-3, -3, 0, 0, 1, 1}};
  for_each_operator([&](Problem problem) {
    for (const aclDataType type : {ACL_FLOAT, ACL_FLOAT16, ACL_BF16}) {
      for (const Shape& pads : paddings) {
        std::copy_n(pads.begin(), problem.pads.size(), problem.pads.begin());
        check_both({{type, problem.x.shape, Layout::Scattered}, problem.pads, problem.mode});
        check_both({{type, {problem.x.shape.begin() + 1, problem.x.shape.end()}}, problem.pads, problem.mode});
      }
    }
  });
}

TEST_F(EdgePad, ChecksEveryTensor) {
  for_each_operator([](const Problem& problem) {
    problem.forward_call().expect_every_tensor_checked(problem.forward());
    problem.backward_call().expect_every_tensor_checked(problem.backward());
  });
}

TEST_F(EdgePad, CircularTakesFewerDtypes) {
  for_each_operator([](Problem problem) {
    for (const aclDataType type : {ACL_INT8, ACL_INT32, ACL_INT64, ACL_BOOL, ACL_HIFLOAT8, ACL_DOUBLE, ACL_COMPLEX64}) {
      problem.x.type = type;
      if (problem.mode == kReflect || type == ACL_INT8 || type == ACL_INT32) {
        check_forward(problem);
      } else {
        EXPECT_TRUE(problem.forward_call().refuses(problem.forward(), "self has dtype ACL_"));
      }
      if (problem.mode == kReflect && (type == ACL_DOUBLE || type == ACL_COMPLEX64)) {
        check_both(problem);
      } else {
        EXPECT_TRUE(problem.backward_call().refuses(problem.backward(), "gradOutput has dtype ACL_"));
      }
    }
  });
}

TEST_F(EdgePad, AnAmountMayReachOnlyAsFarAsThereAreElements) {
  for_each_operator([](Problem problem) {
    const bool reflects = problem.mode == kReflect;
    problem.pads[0] = reflects ? -2 : 0;
    problem.pads[1] = reflects ? 5 : 6;
    check_both(problem);
    problem.pads[0] = -1;
    problem.pads[1] = 6;
    const std::string text = reflects ? "a reflection must be shorter" : "must not exceed the 5 elements";
    EXPECT_TRUE(problem.forward_call().refuses(problem.forward(), text));
    EXPECT_TRUE(problem.backward_call().refuses(problem.backward(), text));
  });
}

TEST_F(EdgePad, OnlySomeGradientsTakeAnEmptyFirstAxisWithoutABatch) {
  for_each_operator([](Problem problem) {
    problem.x.shape[0] = 0;
    check_both(problem);
    std::swap(problem.x.shape[0], problem.x.shape[1]);
    EXPECT_TRUE(problem.backward_call().refuses(problem.backward(), "may be empty"));
    problem.x.shape.erase(problem.x.shape.begin());
    EXPECT_TRUE(problem.forward_call().refuses(problem.forward(), "may be empty"));
    EXPECT_TRUE(problem.pads.size() < 6 ? problem.backward_call().runs(Tensors(problem.backward()))
                                        : problem.backward_call().refuses(problem.backward(), "may be empty"));
  });
}

TEST_F(EdgePad, TwoGradientsInBFloat16StopAtSeven) {
  for (const Mode mode : {kReplicate, kReflect}) {
    check_both({{ACL_BF16, {1, 9, 9}}, {7, -1, 0, 7}, mode});
    const Problem wide = {{ACL_BF16, {1, 9, 9}}, {0, 0, 8, 0}, mode};
    check_forward(wide);
    EXPECT_TRUE(wide.backward_call().refuses(wide.backward(), "padding is [0, 0, 8, 0] but no amount may exceed 7"));
    check_both({{ACL_FLOAT16, {1, 9, 9}}, wide.pads, mode});
  }
  check_both({{ACL_BF16, {1, 9, 9}}, {0, 0, 8, 0}, kCircular});
}

}  // namespace
}  // namespace pullback::acl::test
