#include "acl/tests/operator_support.h"
#include "aclnnop/aclnn_modulate.h"
#include "aclnnop/aclnn_modulate_backward.h"

namespace pullback::acl::test {
namespace {

using Modulate = OnDevice;

const Operator kForward = {[](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
                             return aclnnModulateGetWorkspaceSize(t("self"), t("scaleOptional"), t("shiftOptional"),
                                                                  t("out"), size, executor);
                           },
                           aclnnModulate};
const Operator kBackward = {[](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
                              return aclnnModulateBackwardGetWorkspaceSize(t("grad_output"), t("input"), t("scale"),
                                                                           t("shift"), t("grad_input"), t("grad_scale"),
                                                                           t("grad_shift"), size, executor);
                            },
                            aclnnModulateBackward};

struct Problem {
  aclDataType type = ACL_FLOAT;
  Shape shape = {2, 5, 3};
  Layout layout = Layout::Dense;
  bool has_scale = true;
  bool has_shift = true;

  Description tokens() const { return {type, shape, layout}; }
  Description features() const { return {type, {shape[0], shape[2]}, layout}; }
  size_t feature_of(size_t element) const { return element / (shape[1] * shape[2]) * shape[2] + element % shape[2]; }

  Descriptions forward() const {
    Descriptions call = {{"self", tokens()}, {"out", tokens()}};
    if (has_scale) call["scaleOptional"] = features();
    if (has_shift) call["shiftOptional"] = features();
    return call;
  }
  Descriptions backward() const {
    Descriptions call = {{"grad_output", tokens()}, {"input", tokens()}, {"grad_input", tokens()}};
    if (has_scale) call["scale"] = call["grad_scale"] = features();
    if (has_shift) call["shift"] = call["grad_shift"] = features();
    return call;
  }
};

void for_each_problem(void (*check)(const Problem&)) {
  for (const aclDataType type : {ACL_FLOAT, ACL_FLOAT16, ACL_BF16}) {
    for (const Layout layout : {Layout::Dense, Layout::Scattered}) {
      for (int given = 0; given < 4; ++given) {
        SCOPED_TRACE(testing::Message() << "dtype " << type << ", layout " << int(layout) << ", given " << given);
        check({type, {3, 37, 19}, layout, (given & 1) != 0, (given & 2) != 0});
      }
    }
  }
}

TEST_F(Modulate, ForwardMultipliesByOnePlusScale) {
  for_each_problem([](const Problem& problem) {
    const Tensors t(problem.forward());
    const Values zeros(count_of(problem.features().shape));
    Values y = t["self"].randomize();
    const Values scale = problem.has_scale ? t["scaleOptional"].randomize(1, 40) : zeros;
    const Values shift = problem.has_shift ? t["shiftOptional"].randomize() : zeros;
    for (size_t i = 0; i < y.size(); ++i)
      y[i] = y[i] * (1 + scale[problem.feature_of(i)]) + shift[problem.feature_of(i)];
    ASSERT_TRUE(kForward.runs(t));
    EXPECT_TRUE(t["out"].holds(y));
  });
}

TEST_F(Modulate, BackwardMultipliesByScaleAloneAsPublished) {
  for_each_problem([](const Problem& problem) {
    const Tensors t(problem.backward());
    const size_t features = count_of(problem.features().shape);
    const Values grad_y = t["grad_output"].randomize();
    const Values x = t["input"].randomize();
    const Values scale = problem.has_scale ? t["scale"].randomize() : Values(features, 1);
    Values grad_x(x.size()), grad_scale(features), grad_shift(features);
    for (size_t i = 0; i < x.size(); ++i) {
      grad_x[i] = grad_y[i] * scale[problem.feature_of(i)];
      grad_scale[problem.feature_of(i)] += grad_y[i] * x[i];
      grad_shift[problem.feature_of(i)] += grad_y[i];
    }
    ASSERT_TRUE(kBackward.runs(t));
    EXPECT_TRUE(t["grad_input"].holds(grad_x));
    EXPECT_TRUE(!problem.has_scale || t["grad_scale"].holds(grad_scale));
    EXPECT_TRUE(!problem.has_shift || t["grad_shift"].holds(grad_shift));
  });
}

TEST_F(Modulate, AGradientIsWrittenExactlyIfItIsGiven) {
  Descriptions call = Problem{.shape = {1, 2, 1}}.backward();
  call.erase("grad_scale");
  call.erase("shift");
  const Tensors t(call);
  t["grad_output"].write({2, 3});
  t["scale"].write({5});
  ASSERT_TRUE(kBackward.runs(t));
  EXPECT_TRUE(t["grad_input"].holds({10, 15}));
  EXPECT_TRUE(t["grad_shift"].holds({5}));
}

TEST_F(Modulate, ChecksEveryTensor) {
  kForward.expect_every_tensor_checked(Problem().forward(), {"scaleOptional", "shiftOptional"});
  kBackward.expect_every_tensor_checked(Problem().backward(), {"scale", "shift", "grad_scale", "grad_shift"});
}

TEST_F(Modulate, RefusesWhatOnlyTheNpuCannotDo) {
  const std::string types = " has dtype ACL_DOUBLE but must have one of ACL_FLOAT, ACL_FLOAT16, ACL_BF16";
  EXPECT_TRUE(kForward.refuses(Problem{ACL_DOUBLE}.forward(), "self" + types));
  EXPECT_TRUE(kBackward.refuses(Problem{ACL_DOUBLE}.backward(), "grad_output" + types));
  const Problem rank_four = {.shape = {2, 2, 2, 2}, .has_scale = false, .has_shift = false};
  EXPECT_TRUE(kForward.refuses(rank_four.forward(), "self has shape [2, 2, 2, 2] but must have rank 3"));
  EXPECT_TRUE(kBackward.refuses(rank_four.backward(), "input has shape [2, 2, 2, 2] but must have rank 3"));
}

TEST_F(Modulate, OnlyTheForwardTakesAUnitAxisInScale) {
  const Description unit = {ACL_FLOAT, {2, 1, 3}};
  EXPECT_TRUE(kForward.runs(Tensors(with(Problem().forward(), {{"scaleOptional", unit}}))));
  EXPECT_TRUE(kBackward.refuses(with(Problem().backward(), {{"scale", unit}, {"grad_scale", unit}}),
                                "scale has shape [2, 1, 3] but must have rank 2"));
}

TEST_F(Modulate, AnEmptyInputNeedsEmptyCoefficients) {
  const Problem no_tokens = {.shape = {2, 0, 3}};
  EXPECT_TRUE(kForward.refuses(no_tokens.forward(), "so scaleOptional must be empty too"));
  EXPECT_TRUE(kBackward.refuses(no_tokens.backward(), "input is empty, with shape [2, 0, 3], so scale must be"));
  for (const Shape& shape : {Shape{0, 5, 3}, Shape{2, 5, 0}}) {
    EXPECT_TRUE(kForward.runs(Tensors(Problem{.shape = shape}.forward())));
    EXPECT_TRUE(kBackward.runs(Tensors(Problem{.shape = shape}.backward())));
  }
}

}  // namespace
}  // namespace pullback::acl::test
