#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "acl/tests/operator_support.h"
#include "aclnnop/aclnn_mhc_pre.h"
#include "aclnnop/aclnn_mhc_pre_backward.h"
#include "aclnnop/aclnn_mhc_pre_sinkhorn.h"
#include "aclnnop/aclnn_mhc_pre_sinkhorn_backward.h"
#include "aclnnop/aclnn_mhc_sinkhorn.h"
#include "aclnnop/aclnn_mhc_sinkhorn_backward.h"
#include "ops/mhc/reference.h"

namespace pullback::acl::test {
namespace {

using MhcPre = OnDevice;
using Model = reference::MhcPre;
using Steps = std::vector<reference::Sinkhorn::Step>;

// Large and unequal, so that one cannot pass for the other or be left out.
constexpr float kEps = 0.125;
constexpr double kNormEps = 4;

const Operator kPre = {[](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
                         return aclnnMhcPreGetWorkspaceSize(t("x"), t("phi"), t("alpha"), t("bias"), t("gammaOptional"),
                                                            kNormEps, kEps, t("hIn"), t("hPost"), t("hRes"),
                                                            t("invRmsOptional"), t("hMixOptional"), t("hPreOptional"),
                                                            size, executor);
                       },
                       aclnnMhcPre};
const Operator kPreBackward = {[](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
                                 return aclnnMhcPreBackwardGetWorkspaceSize(
                                     t("x"), t("phi"), t("alpha"), t("gradHIn"), t("gradHPost"), t("gradHRes"),
                                     t("invRms"), t("hMix"), t("hPre"), t("hPost"), t("gammaOptional"),
                                     t("gradXPostOptional"), kEps, t("gradX"), t("gradPhi"), t("gradAlpha"),
                                     t("gradBias"), t("gradGamma"), size, executor);
                               },
                               aclnnMhcPreBackward};
Operator sinkhorn(int64_t iters) {
  return {[=](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
            return aclnnMhcSinkhornGetWorkspaceSize(t("x"), kEps, iters, t("output"), t("normOut"), t("sumOut"), size,
                                                    executor);
          },
          aclnnMhcSinkhorn};
}
const Operator kSinkhornBackward = {[](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
                                      return aclnnMhcSinkhornBackwardGetWorkspaceSize(
                                          t("gradOutput"), t("normOut"), t("sumOut"), t("out"), size, executor);
                                    },
                                    aclnnMhcSinkhornBackward};
Operator fused(bool saves = true, int64_t streams = 4, int64_t iters = 20) {
  return {[=](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
            return aclnnMhcPreSinkhornGetWorkspaceSize(
                t("x"), t("phi"), t("alpha"), t("bias"), streams, iters, kEps, kNormEps, saves, t("hin"), t("hPost"),
                t("hRes"), t("hPre"), t("hcBeforeNorm"), t("invRms"), t("sumOut"), t("normOut"), size, executor);
          },
          aclnnMhcPreSinkhorn};
}
const Operator kFusedBackward = {[](const Tensors& t, uint64_t* size, aclOpExecutor** executor) {
                                   return aclnnMhcPreSinkhornBackwardGetWorkspaceSize(
                                       t("gradHin"), t("gradHPost"), t("gradHRes"), t("x"), t("phi"), t("alpha"),
                                       t("bias"), t("hPre"), t("hcBeforeNorm"), t("invRms"), t("sumOut"), t("normOut"),
                                       kEps, t("gradX"), t("gradPhi"), t("gradAlpha"), t("gradBias"), size, executor);
                                 },
                                 aclnnMhcPreSinkhornBackward};

// Inputs have `layout`. Outputs are dense, as the forward calls require.
struct Problem {
  aclDataType type = ACL_FLOAT16;
  Shape tokens = {3};
  int64_t n = 4;
  int64_t d = 21;
  Layout layout = Layout::Dense;

  Model model(int64_t iters) const { return {count_of(tokens), n, d, true, iters, kEps, kNormEps}; }
  int64_t q() const { return n * (n + 2); }

  Description each(Shape axes, aclDataType element = ACL_FLOAT) const {
    axes.insert(axes.begin(), tokens.begin(), tokens.end());
    return {element, axes};
  }
  Description stacked(const Shape& axes) const {
    Description all = each(axes);
    all.shape.insert(all.shape.begin(), 40);
    return all;
  }
  Descriptions laid_out(Descriptions inputs) const {
    for (auto& input : inputs) input.second.layout = layout;
    return inputs;
  }
  Descriptions inputs() const {
    return with(laid_out({{"x", each({n, d}, type)}, {"phi", {ACL_FLOAT, {q(), n * d}}}}),
                {{"alpha", {ACL_FLOAT, {3}}}});
  }
  Descriptions gradients() const {
    return with(with(inputs(), laid_out({{"gradHPost", each({n})}, {"gradHRes", each({n, n})}})),
                {{"gradX", each({n, d}, type)},
                 {"gradPhi", {ACL_FLOAT, {q(), n * d}}},
                 {"gradAlpha", {ACL_FLOAT, {3}}},
                 {"gradBias", {ACL_FLOAT, {q()}}}});
  }

  Descriptions pre() const {
    return with(inputs(), {{"bias", {ACL_FLOAT, {q()}, layout}},
                           {"gammaOptional", {ACL_FLOAT, {n, d}, layout}},
                           {"hIn", each({d}, type)},
                           {"hPost", each({n})},
                           {"hRes", each({n, n})},
                           {"invRmsOptional", each({})},
                           {"hMixOptional", each({q()})},
                           {"hPreOptional", each({n})}});
  }
  Descriptions pre_backward() const {
    return with(with(gradients(), {{"gradGamma", {ACL_FLOAT, {n, d}}}}),
                laid_out({{"gradHIn", each({d}, type)},
                          {"invRms", each({})},
                          {"hMix", each({q()})},
                          {"hPre", each({n})},
                          {"hPost", each({n})},
                          {"gammaOptional", {ACL_FLOAT, {n, d}}},
                          {"gradXPostOptional", each({n, d}, type)}}));
  }
  Descriptions flat_trace(int64_t iters) const {
    const int64_t rows = 2 * iters * count_of(tokens);
    return {{"normOut", {ACL_FLOAT, {rows * n * 8}}}, {"sumOut", {ACL_FLOAT, {rows * 8}}}};
  }
  Descriptions sinkhorn(int64_t iters) const {
    return with(flat_trace(iters), with(laid_out({{"x", each({n, n})}}), {{"output", each({n, n})}}));
  }
  Descriptions sinkhorn_backward(int64_t iters) const {
    return with(laid_out(with(flat_trace(iters), {{"gradOutput", each({n, n})}})), {{"out", each({n, n})}});
  }
  Descriptions saved() const {
    return {{"hPre", each({n})},
            {"hcBeforeNorm", each({q()})},
            {"invRms", each({1})},
            {"sumOut", stacked({n})},
            {"normOut", stacked({n, n})}};
  }
  Descriptions fused() const {
    return with(
        with(inputs(), saved()),
        {{"bias", {ACL_FLOAT, {q()}}}, {"hin", each({d}, type)}, {"hPost", each({n})}, {"hRes", each({n * n})}});
  }
  Descriptions fused_backward() const {
    return with(gradients(), laid_out(with(saved(), {{"bias", {ACL_FLOAT, {q()}}}, {"gradHin", each({d}, type)}})));
  }
};

const Problem kProblems[] = {{ACL_FLOAT16, {35}, 4, 67},
                             {ACL_BF16, {2, 3}, 4, 33, Layout::Scattered},
                             {ACL_BF16, {5}, 6, 16},
                             {ACL_FLOAT16, {2, 2}, 8, 5, Layout::Scattered}};

Descriptions without(Descriptions call, std::initializer_list<const char*> names) {
  for (const char* name : names) call.erase(name);
  return call;
}

// Multiples of `unit`, which is a power of two.
Values fill(const TestTensor& tensor, double unit, int lowest = -9) {
  Values values = tensor.randomize(lowest, 9);
  for (double& value : values) value *= unit;
  tensor.write(values);
  return values;
}

Model::Inputs fill_inputs(const Tensors& t, const Problem& problem) {
  return {fill(t["x"], 0.25), fill(t["phi"], 1.0 / 64), fill(t["alpha"], 0.125),
          t("bias") != nullptr ? fill(t["bias"], 0.125) : Values(),
          t("gammaOptional") != nullptr ? fill(t["gammaOptional"], 0.125) : Values(problem.n * problem.d, 1)};
}

// The first `count` elements of a dense tensor.
Values read(const TestTensor& tensor, size_t count, aclDataType type = ACL_FLOAT) {
  std::vector<float> words(count);
  const size_t bytes = count * aclDataTypeSize(type);
  EXPECT_OK(aclrtMemcpy(words.data(), bytes, tensor.storage(), bytes, ACL_MEMCPY_DEVICE_TO_HOST));
  if (type == ACL_FLOAT) return {words.begin(), words.end()};
  std::vector<uint16_t> halves(count);
  std::memcpy(halves.data(), words.data(), bytes);
  Values values;
  for (const uint16_t bits : halves)
    values.push_back(type == ACL_BF16 ? std::bit_cast<float>(uint32_t{bits} << 16) : aclFloat16ToFloat(bits));
  return values;
}

void expect_near(const Tensors& t, const std::string& name, const Values& expected, aclDataType type = ACL_FLOAT) {
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  const double rounding = type == ACL_BF16 ? 0x1p-8 : type == ACL_FLOAT16 ? 0x1p-11 : 0;
  const Values values = read(t[name], expected.size(), type);
  for (size_t i = 0; i < values.size(); ++i)
    ASSERT_NEAR(values[i], expected[i], 2e-5 * largest + rounding * std::abs(expected[i])) << name << " at " << i;
}

void expect_gradients(const Tensors& t, const Model::Inputs& grad, aclDataType type) {
  expect_near(t, "gradX", grad.x, type);
  expect_near(t, "gradPhi", grad.fn);
  expect_near(t, "gradAlpha", grad.scale);
  expect_near(t, "gradBias", grad.base);
}

// [token][step][row][8], with `rows` rows of `n` for a token in each step.
Values flattened(const Steps& steps, Values reference::Sinkhorn::Step::* field, int64_t rows, int64_t n) {
  Values flat;
  for (int64_t start = 0; start < std::ssize(steps[0].*field); start += rows * n) {
    for (const auto& step : steps) {
      for (int64_t i = 0; i < rows * 8; ++i) flat.push_back(i % 8 < n ? (step.*field)[start + i / 8 * n + i % 8] : 0);
    }
  }
  return flat;
}

reference::Sinkhorn::Step joined(const Steps& steps) {
  reference::Sinkhorn::Step all;
  for (const auto& [matrices, sums] : steps) {
    all.matrices.insert(all.matrices.end(), matrices.begin(), matrices.end());
    all.sums.insert(all.sums.end(), sums.begin(), sums.end());
  }
  return all;
}

TEST_F(MhcPre, MatchesTheReference) {
  for (const Problem& problem : kProblems) {
    const Tensors t(problem.n == 6 ? without(problem.pre(), {"gammaOptional"}) : problem.pre());
    const Model::Outputs out = problem.model(0).forward(fill_inputs(t, problem));
    ASSERT_TRUE(kPre.runs(t));
    expect_near(t, "hIn", out.h_in, problem.type);
    expect_near(t, "hPost", out.h_post);
    expect_near(t, "hRes", out.res_logits);
    expect_near(t, "invRmsOptional", out.inv_rms);
    expect_near(t, "hMixOptional", out.h_mix);
    expect_near(t, "hPreOptional", out.h_pre);
  }
}

TEST_F(MhcPre, SavesAllThreeOrNothing) {
  const Tensors t(without(Problem().pre(), {"hMixOptional"}));
  fill_inputs(t, Problem());
  ASSERT_TRUE(kPre.runs(t));
  EXPECT_TRUE(t["invRmsOptional"].is_untouched());
  EXPECT_TRUE(t["hPreOptional"].is_untouched());
}

TEST_F(MhcPre, TakesTwoScalesOrPermutations) {
  const Problem problem;
  const auto call = [&](int64_t scales, int64_t q, const Shape& res) {
    return with(problem.pre(), {{"alpha", {ACL_FLOAT, {scales}}},
                                {"phi", {ACL_FLOAT, {q, 84}}},
                                {"bias", {ACL_FLOAT, {q}}},
                                {"hMixOptional", problem.each({q})},
                                {"hRes", problem.each(res)}});
  };
  // With x zero, the logits are the bias.
  const auto run = [&](const Tensors& t) {
    Values bias = fill_inputs(t, problem).base;
    t["x"].write(Values(252));
    EXPECT_TRUE(kPre.runs(t));
    return bias;
  };
  const Tensors two(call(2, 8, {4, 4}));
  const Values bias = run(two);
  Values h_post;
  for (int i = 0; i < 12; ++i) h_post.push_back(2 / (1 + std::exp(-bias[4 + i % 4])) + kEps);
  expect_near(two, "hPost", h_post);
  EXPECT_TRUE(two["hRes"].holds(Values(48)));
  EXPECT_TRUE(kPre.runs(Tensors(without(call(2, 8, {4, 4}), {"hRes"}))));

  const Tensors permutations(call(3, 32, {24}));
  const Values logits = run(permutations);
  Values h_res;
  for (int i = 0; i < 72; ++i) h_res.push_back(logits[8 + i % 24]);
  EXPECT_TRUE(permutations["hRes"].holds(h_res));
}

// The saved values are made up, as they are in published examples: the call must use them as they are.
TEST_F(MhcPre, BackwardFollowsThePublishedFormula) {
  for (const Problem& problem : kProblems) {
    const bool is_plain = problem.n == 6;
    const Tensors t(is_plain ? without(problem.pre_backward(), {"gammaOptional", "gradXPostOptional"})
                             : problem.pre_backward());
    const Model::Inputs in = fill_inputs(t, problem);
    const Model::Outputs saved{.h_post = fill(t["hPost"], 0.125),
                               .h_mix = fill(t["hMix"], 0.25),
                               .inv_rms = fill(t["invRms"], 0.125, 1),
                               .h_pre = fill(t["hPre"], 0.125)};
    Model::Inputs grad = problem.model(0).backward_given(
        saved, {fill(t["gradHIn"], 0.25), fill(t["gradHPost"], 1), fill(t["gradHRes"], 1)}, in);
    const Values added = is_plain ? Values() : fill(t["gradXPostOptional"], 1);
    for (size_t i = 0; i < added.size(); ++i) grad.x[i] += added[i];
    ASSERT_TRUE(kPreBackward.runs(t));
    expect_gradients(t, grad, problem.type);
    if (!is_plain) expect_near(t, "gradGamma", grad.gamma);
    EXPECT_EQ(t["gradGamma"].is_untouched(), is_plain);
  }
}

TEST_F(MhcPre, SinkhornSavesItsStepsAndItsBackwardTrustsThem) {
  using Step = reference::Sinkhorn::Step;
  for (const Problem& problem : kProblems) {
    const reference::Sinkhorn model{problem.n, problem.n == 6 ? 1 : 3, kEps};
    const Tensors t(problem.sinkhorn(model.iters));
    Steps steps = model.steps(fill(t["x"], 0.25));
    ASSERT_TRUE(sinkhorn(model.iters).runs(t));
    expect_near(t, "output", steps.back().matrices);
    expect_near(t, "normOut", flattened(steps, &Step::matrices, problem.n, problem.n));
    expect_near(t, "sumOut", flattened(steps, &Step::sums, 1, problem.n));

    const Tensors back(problem.sinkhorn_backward(model.iters));
    for (double& sum : steps[1].sums) sum += 1;
    back["normOut"].write(flattened(steps, &Step::matrices, problem.n, problem.n));
    back["sumOut"].write(flattened(steps, &Step::sums, 1, problem.n));
    const Values expected = model.backward_through(steps, fill(back["gradOutput"], 1), 0);
    ASSERT_TRUE(kSinkhornBackward.runs(back));
    expect_near(back, "out", expected);
  }
}

TEST_F(MhcPre, SinkhornTurnsAnyInfinityIntoNan) {
  const Tensors t(without(Problem().sinkhorn(2), {"normOut", "sumOut"}));
  Values logits(48);
  logits[1] = -std::numeric_limits<double>::infinity();
  logits[47] = std::numeric_limits<double>::infinity();
  t["x"].write(logits);
  ASSERT_TRUE(sinkhorn(2).runs(t));
  const Values result = read(t["output"], 48);
  for (int i = 0; i < 48; ++i) EXPECT_EQ(std::isnan(result[i]), i / 16 != 1) << i;
}

TEST_F(MhcPre, TheFusedPairMatchesTheReference) {
  for (const Problem& problem : {kProblems[0], kProblems[1]}) {
    const Model model = problem.model(20);
    const Tensors t(problem.fused());
    const Model::Inputs in = fill_inputs(t, problem);
    const Model::Outputs out = model.forward(in);
    const Steps steps = model.sinkhorn().steps(out.res_logits);
    const auto [matrices, sums] = joined(steps);
    ASSERT_TRUE(fused().runs(t));
    expect_near(t, "hin", out.h_in, problem.type);
    expect_near(t, "hPost", out.h_post);
    expect_near(t, "hRes", out.h_res);
    const std::pair<const char*, const Values&> saved[] = {{"hPre", out.h_pre},
                                                           {"hcBeforeNorm", out.h_mix},
                                                           {"invRms", out.inv_rms},
                                                           {"sumOut", sums},
                                                           {"normOut", matrices}};
    for (const auto& [name, values] : saved) expect_near(t, name, values);

    Descriptions call = problem.fused_backward();
    if (problem.layout == Layout::Scattered) call["gradHRes"] = {ACL_FLOAT, problem.each({16}).shape, problem.layout};
    const Tensors back(call);
    for (const auto& [name, values] : saved) back[name].write(values);
    back["x"].write(in.x);
    back["phi"].write(in.fn);
    back["alpha"].write(in.scale);
    back["bias"].write(in.base);
    const Model::Outputs grad_out{fill(back["gradHin"], 0.25), fill(back["gradHPost"], 1),
                                  model.sinkhorn().backward_through(steps, fill(back["gradHRes"], 16), 0)};
    ASSERT_TRUE(kFusedBackward.runs(back));
    expect_gradients(back, model.backward_given(out, grad_out, in), problem.type);
  }
}

TEST_F(MhcPre, TheFusedCallSavesOnlyOnRequest) {
  const Tensors t(without(Problem().fused(), {"sumOut"}));
  fill_inputs(t, Problem());
  ASSERT_TRUE(fused(false).runs(t));
  EXPECT_FALSE(t["hRes"].is_untouched());
  for (const char* name : {"hPre", "hcBeforeNorm", "invRms", "normOut"}) EXPECT_TRUE(t[name].is_untouched()) << name;
}

TEST_F(MhcPre, TheFusedPairTakesNoTokens) {
  const Problem empty{.tokens = {0}};
  EXPECT_TRUE(fused().runs(Tensors(empty.fused())));
  const Tensors t(empty.fused_backward());
  ASSERT_TRUE(kFusedBackward.runs(t));
  EXPECT_TRUE(t["gradPhi"].holds(Values(count_of({24, 84}))));
  EXPECT_TRUE(t["gradAlpha"].holds(Values(3)));
}

TEST_F(MhcPre, ChecksEveryTensor) {
  const Problem problem;
  kPre.expect_every_tensor_checked(problem.pre(), {"gammaOptional", "invRmsOptional", "hMixOptional", "hPreOptional"});
  kPreBackward.expect_every_tensor_checked(problem.pre_backward(), {"gammaOptional", "gradXPostOptional", "gradGamma"});
  sinkhorn(2).expect_every_tensor_checked(problem.sinkhorn(2), {"normOut", "sumOut"});
  kSinkhornBackward.expect_every_tensor_checked(problem.sinkhorn_backward(2));
  fused().expect_every_tensor_checked(problem.fused());
  kFusedBackward.expect_every_tensor_checked(problem.fused_backward());
}

TEST_F(MhcPre, RefusesWhatOnlyTheNpuCannotDo) {
  const std::pair<Problem, std::string> cases[] = {{{.n = 5}, "so N is 5, but N must be 4, 6 or 8"},
                                                   {{.tokens = {}}, "must have rank 3 to 4"},
                                                   {{.tokens = {0}}, "must not be empty"}};
  for (const auto& [problem, text] : cases) {
    EXPECT_TRUE(kPre.refuses(problem.pre(), text));
    EXPECT_TRUE(kPreBackward.refuses(problem.pre_backward(), text));
    EXPECT_TRUE(sinkhorn(2).refuses(problem.sinkhorn(2), text));
    EXPECT_TRUE(kSinkhornBackward.refuses(problem.sinkhorn_backward(2), text));
  }
  const Problem usual;
  EXPECT_TRUE(kPre.refuses(Problem{.type = ACL_FLOAT}.pre(), "x has dtype ACL_FLOAT but must have one of"));
  const Description scattered{ACL_FLOAT, {3, 4}, Layout::Scattered};
  EXPECT_TRUE(kPre.refuses(with(usual.pre(), {{"hPost", scattered}}),
                           "hPost has shape [3, 4] and strides [2, -6] but must be dense"));
  EXPECT_TRUE(kPre.refuses(with(usual.pre(), {{"alpha", {ACL_FLOAT, {3}, Layout::Scattered}}}),
                           "alpha has shape [3] and strides [-2]"));
  EXPECT_TRUE(fused().refuses(with(usual.fused(), {{"hPre", scattered}}), "hPre has shape [3, 4] and strides"));
  EXPECT_TRUE(sinkhorn(0).refuses(usual.sinkhorn(2), "numIters is 0 but must be from 1 to 100"));
  EXPECT_TRUE(sinkhorn(101).refuses(usual.sinkhorn(101), "numIters is 101 but must be from 1 to 100"));
  EXPECT_TRUE(
      kSinkhornBackward.refuses(usual.sinkhorn_backward(101), "must have 48 elements for each of 1 to 100 iterations"));
  EXPECT_TRUE(fused(true, 6).refuses(usual.fused(), "hcMult is 6 but must be 4"));
  EXPECT_TRUE(fused(true, 4, 19).refuses(usual.fused(), "numIters is 19 but must be 20"));
  EXPECT_TRUE(fused().refuses(Problem{.n = 6}.fused(), "so N is 6, but N must be 4"));
  EXPECT_TRUE(kFusedBackward.refuses(Problem{.n = 8}.fused_backward(), "so N is 8, but N must be 4"));
}

}  // namespace
}  // namespace pullback::acl::test
