#include "pullback/mhc.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "ops/mhc/reference.h"
#include "problems.h"

namespace pullback::bench {
namespace {

constexpr DType kWide = DType::Float32;
constexpr double kTolerance = 2e-5;

/// Streams [T, N, D] whose tokens repeat, so that the references have only a few to compute.
struct Streams {
  explicit Streams(const Shape& lengths)
      : tokens(lengths[0]), n(lengths[1]), d(lengths[2]), distinct(std::min<int64_t>(tokens, 64)) {}

  /// For the distinct tokens, with `each` values for a token.
  Values random(int64_t each) const { return random_values(distinct * each); }

  Values repeated(const Values& values) const {
    Values all;
    all.reserve(values.size() * (tokens / distinct));
    for (int64_t token = 0; token < tokens; token += distinct) all.insert(all.end(), values.begin(), values.end());
    return all;
  }

  Values summed(Values values) const {
    for (double& value : values) value *= static_cast<double>(tokens) / static_cast<double>(distinct);
    return values;
  }

  Shape shape() const { return {tokens, n, d}; }
  int64_t elements() const { return tokens * n * d; }

  int64_t tokens, n, d, distinct;
};

Instantiate post_problem(Pass pass, const Streams& s) {
  using Tensors = reference::MhcPost::Tensors;
  const reference::MhcPost model{s.distinct, s.n, s.d};
  const auto repeated = [&](const Tensors& it) {
    return Tensors{s.repeated(it.x), s.repeated(it.h_res), s.repeated(it.h_out), s.repeated(it.h_post)};
  };
  const Tensors few{s.random(s.n * s.d), s.random(s.n * s.n), s.random(s.d), s.random(s.n)};
  const bool is_forward = pass == Pass::Forward;
  const Values few_y = is_forward ? model.forward(few) : s.random(s.n * s.d);
  return [=, in = repeated(few), y = s.repeated(few_y),
          grad = is_forward ? Tensors() : repeated(model.backward(few_y, few))](DType dtype) {
    const Shape res{s.tokens, s.n, s.n}, out{s.tokens, s.d}, post{s.tokens, s.n};
    Instance it;
    const Tensor x = it.input({dtype, s.shape()}, in.x);
    const Tensor h_res = it.input({kWide, res}, in.h_res);
    const Tensor h_out = it.input({dtype, out}, in.h_out);
    const Tensor h_post = it.input({kWide, post}, in.h_post);
    it.multiply_adds = (is_forward ? 1 : 2) * (s.n + 1) * s.elements();
    if (is_forward) {
      const MhcPostArguments arguments{x, h_res, h_out, h_post, it.output({dtype, s.shape()}, y)};
      it.plan = [=] { return plan_mhc_post(arguments); };
    } else {
      const MhcPostBackwardArguments arguments{it.input({dtype, s.shape()}, y),
                                               x,
                                               h_res,
                                               h_out,
                                               h_post,
                                               it.output({dtype, s.shape()}, grad.x),
                                               it.output({kWide, res}, grad.h_res),
                                               it.output({dtype, out}, grad.h_out),
                                               it.output({kWide, post}, grad.h_post)};
      it.plan = [=] { return plan_mhc_post_backward(arguments); };
    }
    return it;
  };
}

// Pre, or without `kHasMixing` the head.
template <bool kHasMixing>
Instantiate pre_problem(Pass pass, const Streams& s) {
  using Model = reference::MhcPre;
  const Model model{s.distinct, s.n, s.d, kHasMixing};
  const bool is_forward = pass == Pass::Forward;
  const int64_t q = model.outputs();
  Model::Inputs in{s.random(model.length()), random_values(q * model.length()),
                   Values(kHasMixing ? 3 : 1, std::exp2(-std::ceil(std::log2(model.length()) / 2))), random_values(q),
                   Values(model.length(), 1)};
  Model::Outputs out = model.forward(in);
  Model::Inputs grad;
  if (!is_forward) {
    // From here on, these three are gradients.
    for (Values* each : {&out.h_in, &out.h_post, &out.h_res}) *each = random_values(std::ssize(*each));
    grad = model.backward(out, in);
    grad = {s.repeated(grad.x), s.summed(grad.fn), s.summed(grad.scale), s.summed(grad.base)};
  }
  for (Values* each : {&in.x, &out.h_in, &out.h_post, &out.h_res, &out.h_mix, &out.inv_rms}) *each = s.repeated(*each);

  return [=, in = std::move(in), out = std::move(out), grad = std::move(grad)](DType dtype) {
    Instance it;
    const auto result = [&](DType type, const Shape& shape, const Values& values) {
      return is_forward ? it.output({type, shape}, values, kTolerance) : it.input({type, shape}, values);
    };
    const Tensor x = it.input({dtype, s.shape()}, in.x);
    const Tensor fn = it.input({kWide, {q, s.n * s.d}}, in.fn);
    const Tensor scale = it.input({kWide, {std::ssize(in.scale)}}, in.scale);
    const Tensor base = it.input({kWide, {q}}, in.base);
    const Tensor h_in = result(dtype, {s.tokens, s.d}, out.h_in);
    const Tensor h_post = result(kWide, {s.tokens, kHasMixing ? s.n : 0}, out.h_post);
    const Tensor h_res = result(kWide, {s.tokens, kHasMixing ? s.n : 0, s.n}, out.h_res);
    const Tensor h_mix = result(kWide, {s.tokens, q}, out.h_mix);
    const Tensor inv_rms = result(kWide, {s.tokens}, out.inv_rms);
    it.multiply_adds = (is_forward ? q + 2 : 2 * q + 3) * s.elements();
    if (is_forward) {
      it.plan = [=] {
        return kHasMixing ? plan_mhc_pre({x, fn, scale, base, {}, h_in, h_post, h_res, h_mix, inv_rms})
                          : plan_mhc_head({x, fn, scale, base, h_in, h_mix, inv_rms});
      };
      return it;
    }
    const auto like = [&](const Tensor& tensor, const Values& values) {
      return it.output({tensor.dtype, tensor.shape}, values, kTolerance);
    };
    it.plan = [=, grad_x = like(x, grad.x), grad_fn = like(fn, grad.fn), grad_scale = like(scale, grad.scale),
               grad_base = like(base, grad.base)] {
      return kHasMixing ? plan_mhc_pre_backward({h_in,
                                                 h_post,
                                                 h_res,
                                                 x,
                                                 fn,
                                                 scale,
                                                 base,
                                                 {},
                                                 h_mix,
                                                 inv_rms,
                                                 {},
                                                 {},
                                                 grad_x,
                                                 grad_fn,
                                                 grad_scale,
                                                 grad_base})
                        : plan_mhc_head_backward(
                              {h_in, x, fn, scale, base, h_mix, inv_rms, grad_x, grad_fn, grad_scale, grad_base});
    };
    return it;
  };
}

Instantiate expand_problem(Pass pass, const Streams& s) {
  const reference::MhcExpand model{s.distinct, s.n, s.d};
  const bool is_forward = pass == Pass::Forward;
  const Values few = s.random(is_forward ? s.d : s.n * s.d);
  return
      [=, in = s.repeated(few), out = s.repeated(is_forward ? model.forward(few) : model.backward(few))](DType dtype) {
        const Shape row{s.tokens, s.d};
        Instance it;
        const Tensor from = it.input({dtype, is_forward ? row : s.shape()}, in);
        const Tensor to = it.output({dtype, is_forward ? s.shape() : row}, out);
        it.plan = [=] { return is_forward ? plan_mhc_expand({from, to}) : plan_mhc_expand_backward({from, to}); };
        return it;
      };
}

Instantiate sinkhorn_problem(Pass pass, const Streams& s) {
  const reference::Sinkhorn model{s.n};
  const bool is_forward = pass == Pass::Forward;
  const Values few = s.random(s.n * s.n);
  const Values few_grad = s.random(s.n * s.n);
  return [=, out = s.repeated(is_forward ? model.forward(few) : model.backward(few_grad, few))](DType dtype) {
    const Shape shape{s.tokens, s.n, s.n};
    Instance it;
    const Tensor logits = it.input({dtype, shape}, s.repeated(few));
    const Tensor result = it.output({dtype, shape}, out, kTolerance);
    // A step adds and multiplies each element once, and so does its reverse, which comes after a repeat of the step.
    it.multiply_adds = element_count(shape) * model.iters * (is_forward ? 2 : 4);
    if (is_forward) {
      it.plan = [=] { return plan_sinkhorn({logits, result}); };
    } else {
      it.plan = [=, grad_y = it.input({dtype, shape}, s.repeated(few_grad))] {
        return plan_sinkhorn_backward({grad_y, logits, result});
      };
    }
    return it;
  };
}

}  // namespace

void add_mhc_problems(Pass pass, std::vector<Problem>& list) {
  const std::pair<const char*, Instantiate (*)(Pass, const Streams&)> operators[] = {{"mhc_post", post_problem},
                                                                                     {"mhc_pre", pre_problem<true>},
                                                                                     {"mhc_head", pre_problem<false>},
                                                                                     {"mhc_expand", expand_problem},
                                                                                     {"sinkhorn", sinkhorn_problem}};
  const std::pair<const char*, Shape> shapes[] = {{"large", {1024, 4, 5120}},
                                                  {"large", {1024, 8, 2560}},
                                                  {"awkward", {16384, 6, 130}},
                                                  {"awkward", {1, 4, 7168}},
                                                  {"tiny", {1, 4, 16}}};
  for (const auto& [name, make] : operators) {
    for (const auto& [size, shape] : shapes) {
      const Shape shown{shape[0], shape[1], shape[make == sinkhorn_problem ? 1 : 2]};
      list.push_back({pass_name(name, pass), size, fmt::format("{}", shown),
                      [pass, prepare = make, streams = Streams(shape)] { return prepare(pass, streams); }});
    }
  }
}

}  // namespace pullback::bench
