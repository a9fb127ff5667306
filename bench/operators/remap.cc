#include <fmt/ranges.h>

#include "ops/pad/reference.h"
#include "ops/slice/reference.h"
#include "problems.h"

namespace pullback::bench {
namespace {

enum class Layout { Dense, ChannelsLast };

constexpr std::pair<PadMode, const char*> kModes[] = {{PadMode::Replicate, "replicate"},
                                                      {PadMode::Constant, "constant"},
                                                      {PadMode::Reflect, "reflect"},
                                                      {PadMode::Circular, "circular"}};

// An operator that copies elements of x to y. `planner` takes the input and the output of the pass.
Instantiate copy_problem(Pass pass, const Shape& x_shape, const Shape& y_shape, Origins origins, Layout layout,
                         const std::function<Plan(const Tensor&, const Tensor&)>& planner) {
  const bool is_forward = pass == Pass::Forward;
  Values values = random_values(element_count(is_forward ? x_shape : y_shape));
  Values results = is_forward ? gather(values, origins) : scatter_add(values, origins, element_count(x_shape));
  return [=, input = std::move(values), output = std::move(results), origins = std::move(origins)](DType dtype) {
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

Instantiate pad_problem(Pass pass, const Shape& shape, const std::vector<int64_t>& pads, PadMode mode, Layout layout) {
  return copy_problem(pass, shape, padded_shape(shape, pads, mode), reference::pad_origins(shape, pads, mode), layout,
                      [=](const Tensor& from, const Tensor& to) {
                        return pass == Pass::Forward ? plan_pad({.x = from, .pads = pads, .mode = mode, .y = to})
                                                     : plan_pad_backward({from, pads, mode, to});
                      });
}

Instantiate slice_problem(Pass pass, const Shape& shape, const Slice& slice) {
  return copy_problem(pass, shape, sliced_shape(shape, slice), reference::slice_origins(shape, slice), Layout::Dense,
                      [=](const Tensor& from, const Tensor& to) {
                        return pass == Pass::Forward ? plan_strided_slice({from, slice, to})
                                                     : plan_strided_slice_backward({from, slice, to});
                      });
}

}  // namespace

void add_remap_problems(Pass pass, std::vector<Problem>& list) {
  const auto pad = [&](const char* size, const Shape& shape, const std::vector<int64_t>& pads,
                       Layout layout = Layout::Dense) {
    for (const auto& [mode, name] : kModes) {
      list.push_back({pass_name("pad", pass), size,
                      fmt::format("{} {} ({}){}", name, shape, fmt::join(pads, ","),
                                  layout == Layout::Dense ? "" : " channels-last"),
                      [=, chosen = mode] { return pad_problem(pass, shape, pads, chosen, layout); }});
    }
  };
  pad("large", {1, 64, 16, 128, 128}, {1, 1, 1, 1, 2, 0});
  pad("large", {1, 64, 16, 128, 128}, {-1, 1, 0, 2, 1, 0});
  pad("awkward", {8, 512, 4, 7, 7}, {1, 1, 1, 1, 1, 1});
  pad("awkward", {1, 64, 16, 128, 128}, {1, 1, 1, 1, 2, 0}, Layout::ChannelsLast);
  pad("tiny", {1, 1, 4, 5, 6}, {-1, 1, 0, 2, 1, 0});

  const auto slice = [&](const char* size, const Shape& shape, const char* subscript, const Slice& ranges) {
    list.push_back({pass_name("strided_slice", pass), size, fmt::format("{} {}", shape, subscript),
                    [=] { return slice_problem(pass, shape, ranges); }});
  };
  const Shape images{8, 64, 256, 256};
  slice("large", images, "[:, :, ::2, 1::2]", {{0, 0, 0, 1}, images, {1, 1, 2, 2}});
  slice("large", images, "[:, 8:56]", {{0, 8}, {8, 56}, {1, 1}});
  slice("awkward", images, "[..., ::-1]", {{0, 0, 0, -1}, {8, 64, 256, -257}, {1, 1, 1, -1}});
  slice("awkward", {4000000, 3}, "[:, 1]",
        {.begin = {0, 1}, .end = {4000000, 2}, .strides = {1, 1}, .shrink_axis_mask = 2});
  slice("tiny", {3, 4, 5}, "[0:2, 1:3, 2:4]", {{0, 1, 2}, {2, 3, 4}, {1, 1, 1}});
}

}  // namespace pullback::bench
