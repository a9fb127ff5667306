#include <array>
#include <limits>

#include "ops/mhc/test_support.h"

namespace pullback {
namespace {

using Model = reference::MhcPre;

PULLBACK_TEST_ON_EVERY_TARGET(MhcPre);

// The inputs, or their gradients.
struct Inputs {
  Array x, fn, scale, base, gamma;

  Model::Inputs values() const { return {x.values(), fn.values(), scale.values(), base.values(), gamma.values()}; }
  std::vector<Array*> all() { return {&x, &fn, &scale, &base, &gamma}; }
};

// The outputs, or their gradients.
struct Outputs {
  Array h_in, h_post, h_res, h_mix, inv_rms;

  std::vector<Array*> all() { return {&h_in, &h_post, &h_res, &h_mix, &inv_rms}; }
};

struct Problem {
  using Make = Array (Random::*)(DType, const Shape&);

  Problem(Random& source, DType type, const Shape& batch, const Model& reference)
      : random(source), dtype(type), tokens(batch), model(reference), in(inputs(&Random::input)) {
    // Logits of a few units, where no sigmoid saturates.
    Values fn = in.fn.values();
    for (double& value : fn) value /= 2 * std::sqrt(model.length());
    in.fn.assign(fn);
    has_gamma = model.has_mixing && random.one_in(3);
    if (!has_gamma) in.gamma.assign(Values(model.length(), 1));
  }

  static Problem any(Random& random, bool has_mixing) {
    const bool is_tall = random.one_in(3);
    const Shape tokens = is_tall ? Shape{random.between(5, 110)} : random.shape(random.between(0, 2), 3);
    const int64_t streams = random.one_in(2) ? 4 : random.length(is_tall ? 5 : 9);
    return {random,
            random.float_dtype(),
            tokens,
            {element_count(tokens), streams, random.length(is_tall ? 70 : 600), has_mixing,
             random.pick<int64_t>({0, 1, 3, 20}), random.pick({0.0, 1e-6, 0.125}), random.pick({1e-6, 0.25})}};
  }

  Inputs inputs(Make make) const {
    const DType wide = wide_dtype(dtype);
    return {(random.*make)(dtype, followed_by(tokens, {model.streams, model.columns})),
            (random.*make)(wide, {model.outputs(), model.length()}), (random.*make)(wide, {model.has_mixing ? 3 : 1}),
            (random.*make)(wide, {model.outputs()}), (random.*make)(wide, {model.streams, model.columns})};
  }

  Outputs outputs(Make make) const {
    const auto wide = [&](std::initializer_list<int64_t> last) {
      return (random.*make)(wide_dtype(dtype), followed_by(tokens, last));
    };
    return {(random.*make)(dtype, followed_by(tokens, {model.columns})), wide({model.streams}),
            wide({model.streams, model.streams}), wide({model.outputs()}), wide({})};
  }

  Plan forward(const Outputs& out) const {
    if (!model.has_mixing)
      return plan_mhc_head(
          {in.x, in.fn, in.scale, in.base, out.h_in, out.h_mix, out.inv_rms, model.eps, model.norm_eps});
    return plan_mhc_pre({in.x, in.fn, in.scale, in.base, given_if(has_gamma, in.gamma), out.h_in, out.h_post, out.h_res,
                         out.h_mix, out.inv_rms, model.iters, model.eps, model.norm_eps});
  }

  // With every gradient.
  MhcPreBackwardArguments backward(const Outputs& grad_out, const Inputs& grad) {
    forward(saved.emplace(outputs(&Random::output))).run();
    return {grad_out.h_in,
            grad_out.h_post,
            grad_out.h_res,
            in.x,
            in.fn,
            in.scale,
            in.base,
            given_if(has_gamma, in.gamma),
            saved->h_mix,
            saved->inv_rms,
            {},
            {},
            grad.x,
            grad.fn,
            grad.scale,
            grad.base,
            given_if(has_gamma, grad.gamma),
            model.iters,
            model.eps};
  }

  Plan plan(const MhcPreBackwardArguments& it) const {
    if (model.has_mixing) return plan_mhc_pre_backward(it);
    return plan_mhc_head_backward({it.grad_h_in.value(), it.x, it.fn, it.scale, it.base, it.h_mix, it.inv_rms,
                                   it.grad_x, it.grad_fn, it.grad_scale, it.grad_base, it.eps});
  }

  Random& random;
  DType dtype;
  Shape tokens;
  Model model;
  Inputs in;
  bool has_gamma = false;
  std::optional<Outputs> saved;
};

void check_forward(const Problem& it) {
  Outputs out = it.outputs(&Random::output);
  run_both_ways(it.random, [&] { return it.forward(out); }, out.all());
  const Model::Inputs in = it.in.values();
  const Model::Outputs expected = it.model.forward(in);
  const Values sizes = it.model.forward({absolute(in.x), absolute(in.fn), in.scale, in.base, absolute(in.gamma)}).h_mix;
  expect_close(out.h_mix, expected.h_mix, sizes, std::min<int64_t>(it.model.length(), 320) + 1);
  expect_close(out.inv_rms, expected.inv_rms, expected.inv_rms, 160);
  expect_near_largest(out.h_in, expected.h_in, 64);
  if (!it.model.has_mixing) return;
  expect_near_largest(out.h_post, expected.h_post, 64);
  expect_near_largest(out.h_res, expected.h_res, 64);
}

void check_backward(Problem& it, bool drops_some) {
  Random& random = it.random;
  const Model& model = it.model;
  const Outputs grad_out = it.outputs(&Random::input);
  Inputs grad = it.inputs(&Random::output);
  MhcPreBackwardArguments arguments = it.backward(grad_out, grad);
  for (auto* each :
       {&arguments.grad_x, &arguments.grad_fn, &arguments.grad_scale, &arguments.grad_base, &arguments.grad_gamma}) {
    if (drops_some && random.one_in(5)) each->reset();
  }
  const auto maybe_zero = [&](std::optional<Tensor>& argument, const Array& array) {
    if (drops_some && model.has_mixing && random.one_in(5)) argument.reset();
    return argument ? array.values() : Values(array.size());
  };
  Model::Inputs expected = model.backward(
      {maybe_zero(arguments.grad_h_in, grad_out.h_in), maybe_zero(arguments.grad_h_post, grad_out.h_post),
       maybe_zero(arguments.grad_h_res, grad_out.h_res)},
      it.in.values());

  const Array residual = random.input(it.dtype, it.in.x.tensor().shape);
  const Array h_res = random.input(wide_dtype(it.dtype), grad_out.h_res.tensor().shape);
  if (model.has_mixing && !random.one_in(3)) {
    arguments.grad_residual = residual;
    Values added = residual.values();
    if (random.one_in(2)) {
      arguments.h_res = h_res;
      added = reference::MhcPost{model.tokens, model.streams, model.columns}
                  .backward(added, {added, h_res.values(), grad_out.h_in.values(), grad_out.h_post.values()})
                  .x;
    }
    for (size_t i = 0; i < added.size(); ++i) expected.x[i] += added[i];
  }

  run_both_ways(random, [&] { return it.plan(arguments); }, grad.all());
  const double noise = std::sqrt((model.tokens + 1) * (model.columns + 1));
  if (arguments.grad_x) expect_near_largest(grad.x, expected.x, 64);
  if (arguments.grad_fn) expect_near_largest(grad.fn, expected.fn, 64, noise);
  if (arguments.grad_scale) expect_near_largest(grad.scale, expected.scale, 64, noise);
  if (arguments.grad_base) expect_near_largest(grad.base, expected.base, 64, noise);
  if (arguments.grad_gamma) expect_near_largest(grad.gamma, expected.gamma, 64, noise);
}

TEST_P(MhcPre, ForwardMatchesTheReference) {
  for_each_seed(120, [](Random& random) { check_forward(Problem::any(random, !random.one_in(3))); });
}

TEST_P(MhcPre, BackwardMatchesTheReference) {
  for_each_seed(150, [](Random& random) {
    Problem it = Problem::any(random, !random.one_in(3));
    check_backward(it, true);
  });
}

// Several waves of tokens, columns beyond one block of strips, and more streams than one task takes.
TEST_P(MhcPre, LongAxesMatchTheReference) {
  Random random(1);
  for (const Model& model : {Model{1500, 2, 3}, {2, 2, 17000}, {60, 18, 3}, {40, 2, 5000, false}, {13, 4, 2070}}) {
    Problem it(random, model.streams == 4 ? DType::BFloat16 : DType::Float32, {model.tokens}, model);
    check_forward(it);
    check_backward(it, false);
  }
}

// All the terms of a sum are equal, so one float32 accumulator would drift.
TEST_P(MhcPre, LongSumsKeepTheirPrecision) {
  constexpr int64_t kLength = 1 << 21;
  const float tenth = 0.1F;
  const auto tenths = [&](const Shape& shape) { return Tensor(&tenth, shape, Shape(shape.size(), 0)); };
  const auto drift = [](float actual, double expected) { return std::abs(actual / expected - 1) * 0x1p24; };
  std::vector<float> y(kLength);
  float result = 0;
  mhc_head({tenths({1, kLength}),
            tenths({1, kLength}),
            tenths({1}),
            tenths({1}),
            {y.data(), {kLength}},
            Tensor(&result, {1})});
  EXPECT_LT(drift(result, double{tenth} * tenth * kLength), 512 + 64);

  const auto grad_fn = [&](int64_t tokens) {
    mhc_head_backward({tenths({tokens, 1}),
                       tenths({tokens, 1, 1}),
                       tenths({1, 1}),
                       tenths({1}),
                       tenths({1}),
                       tenths({tokens, 1}),
                       tenths({tokens}),
                       {},
                       Tensor(&result, {1, 1})});
    return result;
  };
  EXPECT_LT(drift(grad_fn(kLength / 4), double{grad_fn(1)} * kLength / 4), 480 + 64);
}

// So many tokens that a wave adds its products in more than one block.
TEST_P(MhcPre, ManyTokensMatchTheReference) {
  Random random(3);
  Problem it(random, DType::BFloat16, {31000}, {31000, 1, 2, true, 1});
  check_backward(it, false);
}

TEST_P(MhcPre, AGradientIsTheSameWhicheverOthersAreAskedFor) {
  for_each_seed(20, [](Random& random) {
    Problem it = Problem::any(random, true);
    const Outputs grad_out = it.outputs(&Random::input);
    const Inputs together = it.inputs(&Random::output);
    const Inputs alone = it.inputs(&Random::output);
    mhc_pre_backward(it.backward(grad_out, together));
    MhcPreBackwardArguments arguments = it.backward(grad_out, alone);
    arguments.grad_fn = arguments.grad_gamma = arguments.grad_scale = arguments.grad_base = std::nullopt;
    mhc_pre_backward(arguments);
    arguments.grad_fn = alone.fn;
    arguments.grad_x.reset();
    mhc_pre_backward(arguments);
    EXPECT_EQ(alone.x.values(), together.x.values());
    EXPECT_EQ(alone.fn.values(), together.fn.values());
  });
}

TEST_P(MhcPre, NanStaysInItsToken) {
  Random random(2);
  for (const DType dtype : kFloats) {
    Problem it(random, dtype, {5}, {5, 4, 35});
    Values x = random.values(it.in.x.size());
    x[2 * it.model.length() + 34] = std::nan("");
    it.in.x = Array::of(dtype, it.in.x.tensor().shape, x);
    const Inputs grad = it.inputs(&Random::output);
    mhc_pre_backward(it.backward(it.outputs(&Random::input), grad));
    std::vector<const Array*> results{&grad.x};
    for (const Array* output : it.saved->all()) results.push_back(output);
    for (const Array* result : results) {
      const Values values = result->values();
      for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(std::isnan(values[i]), i * 5 / values.size() == 2) << i;
    }
  }
}

TEST(MhcPreReference, MatchesFiniteDifferences) {
  Random random(1);
  for (const bool has_mixing : {true, false}) {
    const Model model{2, 3, 4, has_mixing, 2, 0.125, 0.25};
    Model::Inputs in{random.values(24), random.values(model.outputs() * 12), random.values(has_mixing ? 3 : 1),
                     random.values(model.outputs()), random.values(12)};
    // Gentle slopes keep the differences' own error small.
    for (double& value : in.scale) value /= 4;
    for (double& value : in.fn) value /= 8;
    const Model::Outputs grad_out{random.values(8), random.values(has_mixing ? 6 : 0),
                                  random.values(has_mixing ? 18 : 0)};
    const auto joined = [](const Model::Outputs& out) {
      Values all = out.h_in;
      for (const Values* part : {&out.h_post, &out.h_res}) all.insert(all.end(), part->begin(), part->end());
      return all;
    };
    const Model::Inputs grad = model.backward(grad_out, in);
    using Fields = Model::Inputs;
    for (const auto field : {&Fields::x, &Fields::fn, &Fields::scale, &Fields::base, &Fields::gamma})
      expect_gradient(grad.*field, in.*field, joined(grad_out), [&] { return joined(model.forward(in)); });
  }
}

TEST(MhcPrePlan, KeepsItsWorkspaceSmall) {
  for (const int threads : {1, 2, 64}) {
    set_thread_count(threads);
    for (const auto& [t, n, d] : {std::array<int64_t, 3>{1024, 4, 5120},
                                  {1024, 8, 2560},
                                  {16384, 6, 130},
                                  {1, 4, 7168},
                                  {1 << 22, 4, 2},
                                  {64, 16, 64}}) {
      const int64_t q = n * (n + 2);
      const Tensor x(nullptr, DType::BFloat16, {t, n, d});
      const Tensor row(nullptr, DType::BFloat16, {t, d});
      const Tensor fn = floats({q, n * d}), scale = floats({3}), base = floats({q});
      const Tensor post = floats({t, n}), res = floats({t, n, n}), mix = floats({t, q}), inv_rms = floats({t});
      const int64_t bytes = 2 * t * (n + 1) * d + 4 * q * n * d + 8 * t * q;
      EXPECT_LE(plan_mhc_pre({x, fn, scale, base, {}, row, post, res, mix, inv_rms}).workspace_size(),
                bytes / 50 + (1 << 20));
      EXPECT_LE(
          plan_mhc_pre_backward({row, post, res, x, fn, scale, base, {}, mix, inv_rms, x, res, x, fn}).workspace_size(),
          (bytes + 4 * t * n * d + 4 * q * n * d + 4 * t * n * n) / 50 + (1 << 20));
    }
  }
  set_thread_count(0);
}

TEST(MhcPrePlan, SaysWhatIsWrong) {
  const Tensor x(nullptr, DType::BFloat16, {5, 4, 8});
  const Tensor row(nullptr, DType::BFloat16, {5, 8});
  const MhcPreArguments forward{x,   floats({24, 32}), floats({3}),      floats({24}), {},
                                row, floats({5, 4}),   floats({5, 4, 4})};
  const MhcPreBackwardArguments backward{.x = x,
                                         .fn = forward.fn,
                                         .scale = forward.scale,
                                         .base = forward.base,
                                         .h_mix = floats({5, 24}),
                                         .inv_rms = floats({5})};
  const auto with = [](auto arguments, auto field, const auto& value) {
    arguments.*field = value;
    return arguments;
  };
  EXPECT_REFUSAL(plan_mhc_pre(with(forward, &MhcPreArguments::fn, floats({32, 24}))),
                 "mhc_pre: fn has shape [32, 24] but must be [24, 32], since x has shape [5, 4, 8]");
  EXPECT_REFUSAL(plan_mhc_pre(with(forward, &MhcPreArguments::fn, Tensor(nullptr, DType::BFloat16, {24, 32}))),
                 "mhc_pre: fn has dtype bfloat16 but must be float32");
  EXPECT_REFUSAL(plan_mhc_pre(with(forward, &MhcPreArguments::scale, floats({}))),
                 "mhc_pre: scale has shape [] but must be [3]");
  EXPECT_REFUSAL(plan_mhc_pre(with(forward, &MhcPreArguments::inv_rms, floats({5, 1}))),
                 "mhc_pre: inv_rms has shape [5, 1] but must be [5], since x has shape [5, 4, 8]");
  EXPECT_REFUSAL(plan_mhc_pre(with(forward, &MhcPreArguments::iters, -1)),
                 "mhc_pre: iters is -1 but must be from 0 to 10000");
  EXPECT_REFUSAL(plan_mhc_pre(with(forward, &MhcPreArguments::norm_eps, std::numeric_limits<double>::infinity())),
                 "mhc_pre: norm_eps is inf but must be finite and not negative");
  EXPECT_REFUSAL(plan_mhc_pre(with(forward, &MhcPreArguments::x, floats({0, 1LL << 40, 1}))),
                 "mhc_pre: x has shape [0, 1099511627776, 1] but may have 65536 streams at most");
  EXPECT_REFUSAL(plan_mhc_pre(with(forward, &MhcPreArguments::x, floats({0, 4, 1LL << 62}))),
                 "mhc_pre: x has shape [0, 4, 4611686018427387904] but a token may have 2^48 elements at most");
  EXPECT_REFUSAL(plan_mhc_pre_backward(with(backward, &MhcPreBackwardArguments::grad_gamma, floats({4, 8}))),
                 "mhc_pre_backward: grad_gamma is wanted, so gamma must be given too");
  EXPECT_REFUSAL(plan_mhc_pre_backward(with(backward, &MhcPreBackwardArguments::h_res, forward.h_res)),
                 "mhc_pre_backward: h_res is given, so grad_residual must be given too");
  EXPECT_REFUSAL(plan_mhc_head({x, forward.fn, floats({1}), floats({4}), row}),
                 "mhc_head: fn has shape [24, 32] but must be [4, 32], since x has shape [5, 4, 8]");
}

}  // namespace
}  // namespace pullback
