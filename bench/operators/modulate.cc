#include <fmt/ranges.h>

#include "ops/modulate/reference.h"
#include "problems.h"
#include "pullback/modulate.h"

namespace pullback::bench {
namespace {

enum class Layout { Dense, ColumnSlices };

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

}  // namespace

void add_modulate_problems(Pass pass, std::vector<Problem>& list) {
  const auto modulate = [&](const char* size, const Shape& shape, Layout layout = Layout::Dense) {
    list.push_back({pass_name("modulate", pass), size,
                    fmt::format("{}{}", shape, layout == Layout::Dense ? "" : " column slices"),
                    [=] { return modulate_problem(pass, shape, layout); }});
  };
  modulate("large", {2, 4096, 3072});
  modulate("awkward", {1, 65536, 72});
  modulate("awkward", {256, 16, 1152});
  modulate("awkward", {2, 77, 1153});
  modulate("awkward", {2, 4096, 3072}, Layout::ColumnSlices);
  modulate("tiny", {2, 1, 1});
}

}  // namespace pullback::bench
