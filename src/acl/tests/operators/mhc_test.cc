#include "acl/tests/operator_support.h"
#include "aclnnop/aclnn_mhc_post.h"
#include "aclnnop/aclnn_mhc_post_backward.h"

namespace pullback::acl::test {
namespace {

using MhcPost = OnDevice;

aclnnStatus plan_forward(const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
  return aclnnMhcPostGetWorkspaceSize(t("x"), t("hRes"), t("hOut"), t("hPost"), t("out"), size, executor);
}
aclnnStatus plan_backward(const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
  return aclnnMhcPostBackwardGetWorkspaceSize(t("gradOutput"), t("x"), t("hRes"), t("hOut"), t("hPost"), t("gradX"),
                                              t("gradHres"), t("gradHout"), t("gradHpost"), size, executor);
}
const Operator kForward = {plan_forward, aclnnMhcPost};
const Operator kBackward = {plan_backward, aclnnMhcPostBackward};

struct Problem {
  aclDataType type = ACL_FLOAT16;
  Shape tokens = {3};
  int64_t streams = 4;
  int64_t width = 21;
  Layout layout = Layout::Dense;

  Description per_token(aclDataType element, Shape axes) const {
    axes.insert(axes.begin(), tokens.begin(), tokens.end());
    return {element, axes, layout};
  }
  Descriptions inputs() const {
    return {{"x", per_token(type, {streams, width})},
            {"hRes", per_token(ACL_FLOAT, {streams, streams})},
            {"hOut", per_token(type, {width})},
            {"hPost", per_token(ACL_FLOAT, {streams})}};
  }
  Descriptions forward() const { return with(inputs(), {{"out", inputs()["x"]}}); }
  Descriptions backward() const {
    Descriptions in = inputs();
    return with(in, {{"gradOutput", in["x"]},
                     {"gradX", in["x"]},
                     {"gradHres", in["hRes"]},
                     {"gradHout", in["hOut"]},
                     {"gradHpost", in["hPost"]}});
  }
};

void check_against_loops(const Problem& problem) {
  const Tensors t(with(problem.forward(), problem.backward()));
  const Values x = t["x"].randomize(), h_res = t["hRes"].randomize(), h_out = t["hOut"].randomize(),
               h_post = t["hPost"].randomize(), grad_y = t["gradOutput"].randomize();
  Values y(x.size()), grad_x(x.size()), grad_h_res(h_res.size()), grad_h_out(h_out.size()), grad_h_post(h_post.size());
  const int64_t n = problem.streams;
  const int64_t width = problem.width;
  for (int64_t element = 0; element < std::ssize(y); ++element) {
    const int64_t token = element / width / n, j = element / width % n, d = element % width;
    y[element] = h_post[token * n + j] * h_out[token * width + d];
    grad_h_out[token * width + d] += h_post[token * n + j] * grad_y[element];
    grad_h_post[token * n + j] += h_out[token * width + d] * grad_y[element];
    for (int64_t row = token * n; row < (token + 1) * n; ++row) {
      y[element] += h_res[row * n + j] * x[row * width + d];
      grad_x[row * width + d] += h_res[row * n + j] * grad_y[element];
      grad_h_res[row * n + j] += x[row * width + d] * grad_y[element];
    }
  }
  ASSERT_TRUE(kForward.runs(t));
  ASSERT_TRUE(kBackward.runs(t));
  EXPECT_TRUE(t["out"].holds(y));
  EXPECT_TRUE(t["gradX"].holds(grad_x));
  EXPECT_TRUE(t["gradHres"].holds(grad_h_res));
  EXPECT_TRUE(t["gradHout"].holds(grad_h_out));
  EXPECT_TRUE(t["gradHpost"].holds(grad_h_post));
}

TEST_F(MhcPost, MatchesPlainLoops) {
  for (const aclDataType type : {ACL_FLOAT16, ACL_BF16}) {
    for (const int64_t streams : {4, 6, 8}) {
      SCOPED_TRACE(testing::Message() << "dtype " << type << ", " << streams << " streams");
      check_against_loops({type, {5}, streams, 67, Layout::Dense});
      check_against_loops({type, {2, 3}, streams, 33, Layout::Scattered});
    }
  }
}

TEST_F(MhcPost, ChecksEveryTensor) {
  kForward.expect_every_tensor_checked(Problem().forward());
  kBackward.expect_every_tensor_checked(Problem().backward());
}

TEST_F(MhcPost, RefusesWhatOnlyTheNpuCannotDo) {
  const std::pair<Problem, std::string> cases[] = {
      {{.type = ACL_FLOAT}, " has dtype ACL_FLOAT but must have one of ACL_FLOAT16, ACL_BF16"},
      {{.streams = 5}, " has shape [3, 5, 21], so N is 5, but N must be 4, 6 or 8"},
      {{.streams = 2}, " has shape [3, 2, 21], so N is 2"},
      {{.tokens = {}}, " has shape [4, 21] but must have rank 3 to 4"},
      {{.tokens = {1, 1, 1}}, " has shape [1, 1, 1, 4, 21] but must have rank 3 to 4"},
      {{.tokens = {0}}, " has shape [0, 4, 21] but must not be empty"},
      {{.width = 0}, " has shape [3, 4, 0] but must not be empty"},
  };
  for (const auto& [problem, text] : cases) {
    EXPECT_TRUE(kForward.refuses(problem.forward(), "x" + text));
    EXPECT_TRUE(kBackward.refuses(problem.backward(), "gradOutput" + text));
  }
}

TEST_F(MhcPost, ItsExecutorChecksTensorIndices) {
  const Tensors t(Problem().forward());
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  ASSERT_OK(plan_forward(t, &size, &executor));
  void* address = t["out"].storage();
  EXPECT_OK(aclSetTensorAddr(executor, 4, t("out"), address));
  EXPECT_OK(aclSetOutputTensorAddr(executor, 0, t("out"), address));
  EXPECT_REFUSED(aclSetTensorAddr(executor, 5, t("out"), address), 161002, "index is 5 but must be below 5");
  EXPECT_REFUSED(AclSetInputTensorAddr(executor, 4, t("x"), address), 161002, "index is 4 but must be below 4");
  EXPECT_REFUSED(AclSetOutputTensorAddr(executor, 1, t("out"), address), 161002, "must be below 1 for aclnnMhcPost");
  EXPECT_OK(aclDestroyAclOpExecutor(executor));
}

}  // namespace
}  // namespace pullback::acl::test
