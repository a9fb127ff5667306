#include <algorithm>

#include "acl/tests/operator_support.h"
#include "aclnnop/aclnn_pad2d_backward.h"
#include "aclnnop/aclnn_replication_pad1d.h"
#include "aclnnop/aclnn_replication_pad1d_backward.h"
#include "aclnnop/aclnn_replication_pad2d.h"
#include "aclnnop/aclnn_replication_pad3d.h"
#include "aclnnop/aclnn_replication_pad3d_backward.h"

namespace pullback::acl::test {
namespace {

using ReplicationPad = OnDevice;

// The operators for one, two or three axes.
Operator forward_of(size_t axes, const Shape& pads) {
  const std::array first = {aclnnReplicationPad1dGetWorkspaceSize, aclnnReplicationPad2dGetWorkspaceSize,
                            aclnnReplicationPad3dGetWorkspaceSize};
  const std::array second = {aclnnReplicationPad1d, aclnnReplicationPad2d, aclnnReplicationPad3d};
  return {[=](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
            return first[axes - 1](t("self"), IntArray(pads), t("out"), size, executor);
          },
          second[axes - 1]};
}

Operator backward_of(size_t axes, const Shape& pads) {
  const std::array first = {aclnnReplicationPad1dBackwardGetWorkspaceSize,
                            aclnnReplicationPad2dBackwardGetWorkspaceSize,
                            aclnnReplicationPad3dBackwardGetWorkspaceSize};
  const std::array second = {aclnnReplicationPad1dBackward, aclnnReplicationPad2dBackward,
                             aclnnReplicationPad3dBackward};
  return {[=](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
            return first[axes - 1](t("gradOutput"), t("self"), IntArray(pads), t("gradInput"), size, executor);
          },
          second[axes - 1]};
}

struct Problem {
  Description x = {ACL_FLOAT, {2, 3, 4, 5, 6}};
  Shape pads = {-1, 1, 0, 2, 1, 0};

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

  // For each element of y, the element of x that it copies.
  Shape sources() const {
    const Shape padded = y().shape;
    Shape result(count_of(padded));
    for (int64_t flat = 0; flat < std::ssize(result); ++flat) {
      const Shape indices = indices_of(flat, padded);
      for (size_t axis = 0; axis < padded.size(); ++axis) {
        const int64_t length = x.shape[axis];
        result[flat] = result[flat] * length + std::clamp<int64_t>(indices[axis] - amount(axis, 0), 0, length - 1);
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
  ASSERT_TRUE(forward_of(problem.pads.size() / 2, problem.pads).runs(t));
  EXPECT_TRUE(t["out"].holds(y));
}

void check_both(const Problem& problem) {
  SCOPED_TRACE(testing::Message() << "dtype " << problem.x.type << ", shape " << testing::PrintToString(problem.x.shape)
                                  << ", pads " << testing::PrintToString(problem.pads));
  check_forward(problem);
  const Tensors t(problem.backward());
  const Values grad_y = t["gradOutput"].randomize(1, 99);
  const Shape sources = problem.sources();
  Values grad_x(count_of(problem.x.shape));
  for (size_t i = 0; i < sources.size(); ++i) grad_x[sources[i]] += grad_y[i];
  ASSERT_TRUE(backward_of(problem.pads.size() / 2, problem.pads).runs(t));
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

}  // namespace
}  // namespace pullback::acl::test
