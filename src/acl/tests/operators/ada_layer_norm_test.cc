#include <optional>

#include "acl/tests/operator_support.h"
#include "aclnnop/aclnn_ada_layer_norm.h"
#include "aclnnop/aclnn_ada_layer_norm_backward.h"
#include "aclnnop/aclnn_ada_layer_norm_v2.h"

namespace pullback::acl::test {
namespace {

using AdaLayerNorm = OnDevice;

// Rows of `mean + 3 * sign` have a variance of 9, so that with this epsilon rstd is a quarter and all is exact.
constexpr double kEpsilon = 7;

const Operator kFirst = {[](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
                           return aclnnAdaLayerNormGetWorkspaceSize(t("x"), t("scale"), t("shift"), t("weightOptional"),
                                                                    t("biasOptional"), kEpsilon, t("out"), size,
                                                                    executor);
                         },
                         aclnnAdaLayerNorm};

Operator second(double epsilon = kEpsilon) {
  return {[=](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
            return aclnnAdaLayerNormV2GetWorkspaceSize(t("x"), t("scale"), t("shift"), t("weightOptional"),
                                                       t("biasOptional"), epsilon, t("out"), t("meanOutOptional"),
                                                       t("rstdOutOptional"), size, executor);
          },
          aclnnAdaLayerNormV2};
}

Operator backward(const std::optional<Shape>& normalized = Shape{4}) {
  return {[=](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
            const IntArray array(normalized.value_or(Shape{4}));
            return aclnnAdaLayerNormBackwardGetWorkspaceSize(
                t("gradOut"), t("input"), normalized ? static_cast<const aclIntArray*>(array) : nullptr, t("rstd"),
                t("mean"), t("scale"), t("shift"), t("weightOptional"), t("biasOptional"), t("gradInputOut"),
                t("gradScaleOut"), t("gradShiftOut"), t("gradWeightOut"), t("gradBiasOut"), size, executor);
          },
          aclnnAdaLayerNormBackward};
}

// x is [batch..., 3, 4].
struct Problem {
  aclDataType type = ACL_FLOAT;
  aclDataType affine_type = type;
  Layout layout = Layout::Dense;
  Shape batch = {2};

  Description tensor(const Shape& last) const {
    Shape shape = batch;
    for (const int64_t length : last) shape.push_back(length);
    return {type, shape, layout};
  }
  Description affine() const { return {affine_type, {4}, layout}; }

  Descriptions coefficients() const {
    return {
        {"scale", tensor({4})}, {"shift", tensor({1, 4})}, {"weightOptional", affine()}, {"biasOptional", affine()}};
  }
  Descriptions first() const { return with(coefficients(), {{"x", tensor({3, 4})}, {"out", tensor({3, 4})}}); }
  Descriptions second() const {
    return with(first(), {{"meanOutOptional", tensor({3, 1})}, {"rstdOutOptional", tensor({3, 1})}});
  }
  Descriptions backward() const {
    return with(coefficients(), {{"gradOut", tensor({3, 4})},
                                 {"input", tensor({3, 4})},
                                 {"rstd", tensor({3, 1})},
                                 {"mean", tensor({3, 1})},
                                 {"gradInputOut", tensor({3, 4})},
                                 {"gradScaleOut", tensor({4})},
                                 {"gradShiftOut", tensor({1, 4})},
                                 {"gradWeightOut", affine()},
                                 {"gradBiasOut", affine()}});
  }
};

void for_each_problem(void (*check)(const Problem&)) {
  for (const aclDataType type : {ACL_FLOAT, ACL_FLOAT16, ACL_BF16}) {
    for (const Shape& batch : {Shape{}, Shape{2}, Shape{2, 1, 1, 3, 1, 1}}) {
      SCOPED_TRACE(testing::Message() << "dtype " << type << ", " << batch.size() << " batch axes");
      check({type, type, Layout::Dense, batch});
      check({type, ACL_FLOAT, Layout::Scattered, batch});
    }
  }
}

void check_forward(const Operator& call, const Descriptions& descriptions) {
  const Tensors t(descriptions);
  const Values scale = t["scale"].randomize(), shift = t["shift"].randomize();
  const Values weight = t["weightOptional"].randomize(), bias = t["biasOptional"].randomize();
  Values x(scale.size() * 3), y(x.size()), mean(x.size() / 4);
  for (size_t i = 0; i < x.size(); ++i) {
    const size_t row = i / 4, column = i % 4, k = row / 3 * 4 + column;
    const double sign = (row + column) % 4 < 2 ? 1 : -1;
    mean[row] = static_cast<double>(row) - 5;
    x[i] = mean[row] + 3 * sign;
    y[i] = (0.75 * sign * weight[column] + bias[column]) * (1 + scale[k]) + shift[k];
  }
  t["x"].write(x);
  ASSERT_TRUE(call.runs(t));
  EXPECT_TRUE(t["out"].holds(y));
  if (t("meanOutOptional") == nullptr) return;
  EXPECT_TRUE(t["meanOutOptional"].holds(mean));
  EXPECT_TRUE(t["rstdOutOptional"].holds(Values(mean.size(), 0.25)));
}

void check_backward(const Descriptions& descriptions) {
  const Tensors t(descriptions);
  const Values grad_y = t["gradOut"].randomize(-3, 3), x = t["input"].randomize(-3, 3);
  const Values rstd = t["rstd"].randomize(1, 2), mean = t["mean"].randomize(-2, 2), scale = t["scale"].randomize(-3, 3);
  const Values weight = t["weightOptional"].randomize(-3, 3), bias = t["biasOptional"].randomize();
  Values grad_x(x.size()), grad_scale(scale.size()), grad_shift(scale.size()), grad_weight(4), grad_bias(4);
  for (size_t row = 0; row < mean.size(); ++row) {
    double z[4], e[4], mean_e = 0, mean_ez = 0;
    for (size_t column = 0; column < 4; ++column) {
      const size_t i = row * 4 + column, k = row / 3 * 4 + column;
      const double q = grad_y[i] * (1 + scale[k]);
      z[column] = (x[i] - mean[row]) * rstd[row];
      e[column] = q * weight[column];
      mean_e += e[column] / 4;
      mean_ez += e[column] * z[column] / 4;
      grad_scale[k] += grad_y[i] * (z[column] * weight[column] + bias[column]);
      grad_shift[k] += grad_y[i];
      grad_weight[column] += q * z[column];
      grad_bias[column] += q;
    }
    for (size_t column = 0; column < 4; ++column)
      grad_x[row * 4 + column] = rstd[row] * (e[column] - mean_e - z[column] * mean_ez);
  }
  ASSERT_TRUE(backward().runs(t));
  EXPECT_TRUE(t["gradInputOut"].holds(grad_x));
  EXPECT_TRUE(t["gradScaleOut"].holds(grad_scale));
  EXPECT_TRUE(t["gradShiftOut"].holds(grad_shift));
  EXPECT_TRUE(t["gradWeightOut"].holds(grad_weight));
  EXPECT_TRUE(t["gradBiasOut"].holds(grad_bias));
}

TEST_F(AdaLayerNorm, ForwardFollowsTheFormula) {
  for_each_problem([](const Problem& problem) {
    check_forward(second(), problem.second());
    if (problem.affine_type == problem.type) check_forward(kFirst, problem.first());
  });
}

TEST_F(AdaLayerNorm, BackwardUsesTheStatisticsThatItIsGiven) {
  for_each_problem([](const Problem& problem) { check_backward(problem.backward()); });
}

TEST_F(AdaLayerNorm, OnlyTheBackwardTakesStatisticsOfAnotherShape) {
  const Descriptions call = Problem().backward();
  check_backward(with(call, {{"rstd", {ACL_FLOAT, {6}, Layout::Scattered}}, {"mean", {ACL_FLOAT, {3, 1, 2}}}}));
  EXPECT_TRUE(backward().refuses(with(call, {{"mean", {ACL_FLOAT, {5}}}}),
                                 "mean has shape [5] but must have as many elements as [2, 3, 1]"));
  EXPECT_TRUE(backward().refuses(with(call, {{"mean", {ACL_FLOAT, {3, 2}, Layout::Scattered}}}),
                                 "but must be evenly spaced, or have shape [2, 3, 1]"));
  EXPECT_TRUE(second().refuses(with(Problem().second(), {{"meanOutOptional", {ACL_FLOAT, {2, 3}}}}),
                               "meanOutOptional has shape [2, 3] but must have rank 3"));
}

TEST_F(AdaLayerNorm, ChecksEveryTensor) {
  kFirst.expect_every_tensor_checked(Problem().first(), {"weightOptional", "biasOptional"});
  second().expect_every_tensor_checked(Problem().second(),
                                       {"weightOptional", "biasOptional", "meanOutOptional", "rstdOutOptional"});
  // The statistics' rank is free, so the general faults do not all apply to the backward.
  const Descriptions valid = Problem().backward();
  for (const auto& [name, description] : valid) {
    Descriptions call = valid;
    call[name].type = ACL_BF16;
    EXPECT_TRUE(backward().refuses(call, " " + name));
    call[name] = description;
    call[name].shape.back() += 1;
    EXPECT_TRUE(backward().refuses(call, " " + name));
    call[name] = description;
    call[name].format = ACL_FORMAT_FRACTAL_NZ;
    EXPECT_TRUE(backward().refuses(call, " " + name));
    call.erase(name);
    const bool is_optional = name.ends_with("Optional") || (name.ends_with("Out") && name != "gradOut");
    EXPECT_TRUE(is_optional ? backward().runs(Tensors(call))
                            : backward().refuses(call, name + " must not be null", 161001));
  }
}

TEST_F(AdaLayerNorm, RefusesWhatOnlyTheNpuCannotDo) {
  EXPECT_TRUE(kFirst.refuses(Problem{ACL_DOUBLE}.first(), "x has dtype ACL_DOUBLE but must have one of"));
  EXPECT_TRUE(kFirst.refuses(Problem{ACL_BF16, ACL_FLOAT}.first(),
                             "weightOptional has dtype ACL_FLOAT but must have ACL_BF16, like x"));
  EXPECT_TRUE(second().refuses(with(Problem{ACL_BF16, ACL_FLOAT}.second(), {{"biasOptional", {ACL_BF16, {4}}}}),
                               "biasOptional has dtype ACL_BF16 but must have ACL_FLOAT, like weightOptional"));
  EXPECT_TRUE(second().refuses(with(Problem{ACL_BF16}.second(), {{"rstdOutOptional", {ACL_FLOAT, {2, 3, 1}}}}),
                               "rstdOutOptional has dtype ACL_FLOAT but must have ACL_BF16, like x"));
  EXPECT_TRUE(kFirst.refuses(Problem{.batch = {0}}.first(), "x has shape [0, 3, 4] but must not be empty"));
  EXPECT_TRUE(backward().refuses(Problem{.batch = {0}}.backward(), "input has shape [0, 3, 4] but must not be empty"));
  EXPECT_TRUE(kFirst.refuses(Problem{.batch = Shape(7, 1)}.first(), "but must have rank 2 to 8"));
}

TEST_F(AdaLayerNorm, ChecksItsAttributes) {
  EXPECT_TRUE(second(-1).refuses(Problem().second(), "epsilon is -1 but must be finite and not negative"));
  EXPECT_TRUE(backward(Shape{3, 4}).refuses(Problem().backward(), "normalizedShape is [3, 4] but must be [4]"));
  EXPECT_TRUE(backward(std::nullopt).refuses(Problem().backward(), "normalizedShape must not be null", 161001));
}

}  // namespace
}  // namespace pullback::acl::test
