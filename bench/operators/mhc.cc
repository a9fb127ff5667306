#include <fmt/ranges.h>

#include "ops/mhc/reference.h"
#include "problems.h"
#include "pullback/mhc.h"

namespace pullback::bench {
namespace {

Instantiate mhc_problem(Pass pass, const Shape& shape) {
  const reference::MhcPost model{shape[0], shape[1], shape[2]};
  const Shape res{shape[0], shape[1], shape[1]};
  const Shape out{shape[0], shape[2]};
  const Shape post{shape[0], shape[1]};
  const reference::MhcPost::Tensors in{random_values(element_count(shape)), random_values(element_count(res)),
                                       random_values(element_count(out)), random_values(element_count(post))};
  const bool is_forward = pass == Pass::Forward;
  Values y = is_forward ? model.forward(in) : random_values(element_count(shape));
  return [=, grad = is_forward ? reference::MhcPost::Tensors() : model.backward(y, in)](DType dtype) {
    Instance it;
    const Tensor x = it.input({dtype, shape}, in.x);
    const Tensor h_res = it.input({DType::Float32, res}, in.h_res);
    const Tensor h_out = it.input({dtype, out}, in.h_out);
    const Tensor h_post = it.input({DType::Float32, post}, in.h_post);
    it.multiply_adds = (is_forward ? 1 : 2) * (shape[1] + 1) * element_count(shape);
    if (is_forward) {
      const MhcPostArguments arguments{x, h_res, h_out, h_post, it.output({dtype, shape}, y)};
      it.plan = [=] { return plan_mhc_post(arguments); };
    } else {
      const MhcPostBackwardArguments arguments{it.input({dtype, shape}, y),
                                               x,
                                               h_res,
                                               h_out,
                                               h_post,
                                               it.output({dtype, shape}, grad.x),
                                               it.output({DType::Float32, res}, grad.h_res),
                                               it.output({dtype, out}, grad.h_out),
                                               it.output({DType::Float32, post}, grad.h_post)};
      it.plan = [=] { return plan_mhc_post_backward(arguments); };
    }
    return it;
  };
}

}  // namespace

void add_mhc_problems(Pass pass, std::vector<Problem>& list) {
  const auto mhc = [&](const char* size, const Shape& shape) {
    list.push_back(
        {pass_name("mhc_post", pass), size, fmt::format("{}", shape), [=] { return mhc_problem(pass, shape); }});
  };
  mhc("large", {1024, 4, 5120});
  mhc("large", {1024, 8, 2560});
  mhc("awkward", {16384, 6, 130});
  mhc("awkward", {1, 4, 7168});
  mhc("tiny", {1, 4, 16});
}

}  // namespace pullback::bench
