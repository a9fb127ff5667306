#include "problems.h"

#include <fmt/ranges.h>

#include <random>

#include "core/fail.h"
#include "ops/mhc/reference.h"
#include "ops/modulate/reference.h"
#include "ops/pad/reference.h"
#include "ops/slice/reference.h"
#include "pullback/pullback.h"

namespace pullback::bench {
namespace {

enum class Pass { Forward, Backward };
enum class Layout { Dense, ChannelsLast, ColumnSlices };

// Sixteenths below 1. Every dtype holds them, and float32 holds every sum of their products here, so the one right
// answer is known whatever the order of the additions.
Values random_values(int64_t count) {
  static std::mt19937_64 engine;
  Values values(count);
  uint64_t bits = 0;
  for (int64_t i = 0; i < count; ++i, bits >>= 8) {
    if (i % 8 == 0) bits = engine();
    values[i] = (static_cast<double>((bits & 0xFF) % 31) - 15) / 16;
  }
  return values;
}

Instantiate modulate_problem(Pass pass, const Shape& shape, Layout layout) {
  const reference::Modulate model{shape[0], shape[1], shape[2]};
  const auto column_array = [=](DType dtype) {
    return Array(dtype, {shape[0], shape[2]}, {(layout == Layout::ColumnSlices ? 6 : 1) * shape[2], 1});
  };
  Values x = random_values(element_count(shape));
  Values scale = random_values(shape[0] * shape[2]);
  if (pass == Pass::Forward) {
    Values shift = random_values(std::ssize(scale));
    return [=, y = model.forward(x, scale, shift)](DType dtype) {
      Instance it;
      it.plan = [arguments = ModulateArguments{it.input({dtype, shape}, x), it.input(column_array(dtype), scale),
                                               it.input(column_array(dtype), shift), it.output({dtype, shape}, y)}] {
        return plan_modulate(arguments);
      };
      it.multiply_adds = element_count(shape);
      return it;
    };
  }
  Values grad_y = random_values(std::ssize(x));
  return [=, grad = model.backward(grad_y, x, scale)](DType dtype) {
    Instance it;
    const ModulateBackwardArguments arguments{.grad_y = it.input({dtype, shape}, grad_y),
                                              .x = it.input({dtype, shape}, x),
                                              .scale = it.input(column_array(dtype), scale),
                                              .grad_x = it.output({dtype, shape}, grad.x),
                                              .grad_scale = it.output(column_array(dtype), grad.scale),
                                              .grad_shift = it.output(column_array(dtype), grad.shift)};
    it.plan = [=] { return plan_modulate_backward(arguments); };
    it.multiply_adds = 3 * element_count(shape);
    return it;
  };
}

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

// An operator that copies elements of x to y. `planner` takes the input and the output of the pass.
Instantiate copy_problem(Pass pass, const Shape& x_shape, const Shape& y_shape, const Origins& origins, Layout layout,
                         const std::function<Plan(const Tensor&, const Tensor&)>& planner) {
  const bool is_forward = pass == Pass::Forward;
  const Values input = random_values(element_count(is_forward ? x_shape : y_shape));
  return [=, output = is_forward ? gather(input, origins)
                                 : scatter_add(input, origins, element_count(x_shape))](DType dtype) {
    const auto array = [&](const Shape& shape) {
      return Array(dtype, shape, layout == Layout::ChannelsLast ? strides_for(shape, {0, 2, 3, 4, 1}) : Shape());
    };
    Instance it;
    const Tensor from = it.input(array(is_forward ? x_shape : y_shape), input, is_forward ? &origins : nullptr);
    const Tensor to = it.output(array(is_forward ? y_shape : x_shape), output);
    it.plan = [=] { return planner(from, to); };
    return it;
  };
}

Instantiate pad_problem(Pass pass, const Shape& shape, const std::vector<int64_t>& pads, Layout layout) {
  constexpr PadMode kMode = PadMode::Replicate;
  return copy_problem(pass, shape, padded_shape(shape, pads, kMode), reference::pad_origins(shape, pads, kMode), layout,
                      [=](const Tensor& from, const Tensor& to) {
                        return pass == Pass::Forward ? plan_pad({.x = from, .pads = pads, .mode = kMode, .y = to})
                                                     : plan_pad_backward({from, pads, kMode, to});
                      });
}

Instantiate slice_problem(Pass pass, const Shape& shape, const Slice& slice) {
  return copy_problem(pass, shape, sliced_shape(shape, slice), reference::slice_origins(shape, slice), Layout::Dense,
                      [=](const Tensor& from, const Tensor& to) {
                        return pass == Pass::Forward ? plan_strided_slice({from, slice, to})
                                                     : plan_strided_slice_backward({from, slice, to});
                      });
}

void add_problems(Pass pass, std::vector<Problem>& list) {
  const std::string suffix = pass == Pass::Forward ? "" : "_backward";
  const auto modulate = [&](const char* size, const Shape& shape, Layout layout = Layout::Dense) {
    list.push_back({"modulate" + suffix, size,
                    fmt::format("{}{}", shape, layout == Layout::Dense ? "" : " column slices"),
                    [=] { return modulate_problem(pass, shape, layout); }});
  };
  modulate("large", {2, 4096, 3072});
  modulate("awkward", {1, 65536, 72});
  modulate("awkward", {256, 16, 1152});
  modulate("awkward", {2, 77, 1153});
  modulate("awkward", {2, 4096, 3072}, Layout::ColumnSlices);
  modulate("tiny", {2, 1, 1});

  const auto mhc = [&](const char* size, const Shape& shape) {
    list.push_back({"mhc_post" + suffix, size, fmt::format("{}", shape), [=] { return mhc_problem(pass, shape); }});
  };
  mhc("large", {1024, 4, 5120});
  mhc("large", {1024, 8, 2560});
  mhc("awkward", {16384, 6, 130});
  mhc("awkward", {1, 4, 7168});
  mhc("tiny", {1, 4, 16});

  const auto pad = [&](const char* size, const Shape& shape, const std::vector<int64_t>& pads,
                       Layout layout = Layout::Dense) {
    list.push_back(
        {"pad" + suffix, size,
         fmt::format("{} ({}){}", shape, fmt::join(pads, ","), layout == Layout::Dense ? "" : " channels-last"),
         [=] { return pad_problem(pass, shape, pads, layout); }});
  };
  pad("large", {1, 64, 16, 128, 128}, {1, 1, 1, 1, 2, 0});
  pad("large", {1, 64, 16, 128, 128}, {-1, 1, 0, 2, 1, 0});
  pad("awkward", {8, 512, 4, 7, 7}, {1, 1, 1, 1, 1, 1});
  pad("awkward", {1, 64, 16, 128, 128}, {1, 1, 1, 1, 2, 0}, Layout::ChannelsLast);
  pad("tiny", {1, 1, 4, 5, 6}, {-1, 1, 0, 2, 1, 0});

  const auto slice = [&](const char* size, const Shape& shape, const char* subscript, const Slice& ranges) {
    list.push_back({"strided_slice" + suffix, size, fmt::format("{} {}", shape, subscript),
                    [=] { return slice_problem(pass, shape, ranges); }});
  };
  const Shape images{8, 64, 256, 256};
  slice("large", images, "[:, :, ::2, 1::2]", {{0, 0, 0, 1}, images, {1, 1, 2, 2}});
  slice("large", images, "[:, 8:56]", {{0, 8}, {8, 56}, {1, 1}});
  slice("awkward", images, "[..., ::-1]", {{0, 0, 0, -1}, {8, 64, 256, -257}, {1, 1, 1, -1}});
  slice("awkward", {4000000, 3}, "[:, 1:2]", {{0, 1}, {4000000, 2}, {1, 1}});
  slice("tiny", {3, 4, 5}, "[0:2, 1:3, 2:4]", {{0, 1, 2}, {2, 3, 4}, {1, 1, 1}});
}

}  // namespace

Tensor Instance::input(Array array, const Values& values, const Origins* only) {
  array.assign(values);
  bytes += only != nullptr ? array.line_bytes(*only) : array.line_bytes();
  return inputs_.emplace_back(std::move(array));
}

Tensor Instance::output(Array array, const Values& expected) {
  bytes += array.line_bytes();
  return outputs_.emplace_back(std::move(array), &expected).first;
}

void Instance::check() const {
  for (const auto& [array, expected] : outputs_) {
    const Values values = array.values();
    for (size_t i = 0; i < values.size(); ++i) {
      const double exact = (*expected)[i];
      if (values[i] != exact && values[i] != rounded(array.tensor().dtype, exact)) {
        fail<InternalError>("element {} of the output of shape {} is {} but the reference gives {}", i,
                            array.tensor().shape, values[i], exact);
      }
    }
  }
}

std::vector<Problem> problems() {
  std::vector<Problem> list;
  add_problems(Pass::Backward, list);
  add_problems(Pass::Forward, list);
  return list;
}

}  // namespace pullback::bench
