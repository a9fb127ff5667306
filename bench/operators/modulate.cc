#include <fmt/ranges.h>

#include "ops/modulate/reference.h"
#include "problems.h"
#include "pullback/modulate.h"

namespace pullback::bench {
namespace {

enum class Layout { Dense, ColumnSlices };

// A norm's results are not exact, but they are this close in float32.
constexpr double kNormTolerance = 1e-5;

Array per_column(DType dtype, const Shape& shape, Layout layout) {
  return {dtype, {shape[0], shape[2]}, {(layout == Layout::ColumnSlices ? 6 : 1) * shape[2], 1}};
}

Instantiate modulate_problem(Pass pass, const Shape& shape, Layout layout) {
  const reference::Modulate model{shape[0], shape[1], shape[2]};
  Values x = random_values(element_count(shape));
  Values scale = random_values(shape[0] * shape[2]);
  if (pass == Pass::Forward) {
    Values shift = random_values(std::ssize(scale));
    return [=, y = model.forward(x, scale, shift)](DType dtype) {
      Instance it;
      it.plan = [arguments =
                     ModulateArguments{it.input({dtype, shape}, x), it.input(per_column(dtype, shape, layout), scale),
                                       it.input(per_column(dtype, shape, layout), shift),
                                       it.output({dtype, shape}, y)}] { return plan_modulate(arguments); };
      it.multiply_adds = element_count(shape);
      return it;
    };
  }
  Values grad_y = random_values(std::ssize(x));
  return [=, grad = model.backward(grad_y, x, scale)](DType dtype) {
    Instance it;
    const ModulateBackwardArguments arguments{.grad_y = it.input({dtype, shape}, grad_y),
                                              .x = it.input({dtype, shape}, x),
                                              .scale = it.input(per_column(dtype, shape, layout), scale),
                                              .grad_x = it.output({dtype, shape}, grad.x),
                                              .grad_scale = it.output(per_column(dtype, shape, layout), grad.scale),
                                              .grad_shift = it.output(per_column(dtype, shape, layout), grad.shift)};
    it.plan = [=] { return plan_modulate_backward(arguments); };
    it.multiply_adds = 3 * element_count(shape);
    return it;
  };
}

Instantiate gated_residual_problem(Pass pass, const Shape& shape, Layout layout) {
  const reference::GatedResidual model{{shape[0], shape[1], shape[2]}};
  Values x = random_values(element_count(shape));  // Or grad_y.
  Values gate = random_values(shape[0] * shape[2]);
  Values branch = random_values(std::ssize(x));
  if (pass == Pass::Forward) {
    return [=, y = model.forward(x, gate, branch)](DType dtype) {
      Instance it;
      const GatedResidualArguments arguments{it.input({dtype, shape}, x),
                                             it.input(per_column(dtype, shape, layout), gate),
                                             it.input({dtype, shape}, branch), it.output({dtype, shape}, y)};
      it.plan = [=] { return plan_gated_residual(arguments); };
      it.multiply_adds = element_count(shape);
      return it;
    };
  }
  return [=, grad = model.backward(x, gate, branch)](DType dtype) {
    Instance it;
    const GatedResidualBackwardArguments arguments{
        it.input({dtype, shape}, x), it.input(per_column(dtype, shape, layout), gate), it.input({dtype, shape}, branch),
        it.output(per_column(dtype, shape, layout), grad.gate), it.output({dtype, shape}, grad.branch)};
    it.plan = [=] { return plan_gated_residual_backward(arguments); };
    it.multiply_adds = 2 * element_count(shape);
    return it;
  };
}

// As models use them: a layer norm without weights, and an RMS norm with a weight.
template <Normalization kKind>
Instantiate ada_norm_problem(Pass pass, const Shape& shape, Layout layout) {
  constexpr bool kIsLayer = kKind == Normalization::Layer;
  const reference::AdaNorm model{{shape[0], shape[1], shape[2]}, kIsLayer};
  Values x = random_values(element_count(shape));
  const reference::AdaNorm::Coefficients c{random_values(shape[0] * shape[2]), random_values(shape[0] * shape[2]),
                                           kIsLayer ? Values(shape[2], 1) : random_values(shape[2]), Values(shape[2])};
  if (pass == Pass::Forward) {
    return [=, y = model.forward(model.normalize(x), c)](DType dtype) {
      Instance it;
      AdaNormArguments arguments{.x = it.input({dtype, shape}, x),
                                 .scale = it.input(per_column(dtype, shape, layout), c.scale),
                                 .shift = it.input(per_column(dtype, shape, layout), c.shift),
                                 .y = it.output({dtype, shape}, y, kNormTolerance),
                                 .normalization = kKind};
      if (!kIsLayer) arguments.weight = it.input({dtype, {shape[2]}}, c.weight);
      it.plan = [=] { return plan_ada_norm(arguments); };
      it.multiply_adds = 3 * element_count(shape);
      return it;
    };
  }
  Values grad_y = random_values(std::ssize(x));
  return [=, grad = model.backward(grad_y, model.normalize(x), c)](DType dtype) {
    Instance it;
    AdaNormBackwardArguments arguments{
        .grad_y = it.input({dtype, shape}, grad_y),
        .x = it.input({dtype, shape}, x),
        .scale = it.input(per_column(dtype, shape, layout), c.scale),
        .grad_x = it.output({dtype, shape}, grad.x, kNormTolerance),
        .grad_scale = it.output(per_column(dtype, shape, layout), grad.of.scale, kNormTolerance),
        .grad_shift = it.output(per_column(dtype, shape, layout), grad.of.shift),
        .normalization = kKind};
    if (!kIsLayer) {
      arguments.weight = it.input({dtype, {shape[2]}}, c.weight);
      arguments.grad_weight = it.output({dtype, {shape[2]}}, grad.of.weight, kNormTolerance);
    }
    it.plan = [=] { return plan_ada_norm_backward(arguments); };
    it.multiply_adds = 7 * element_count(shape);
    return it;
  };
}

}  // namespace

void add_modulate_problems(Pass pass, std::vector<Problem>& list) {
  const auto add_all = [&](const char* name, Instantiate (*prepare)(Pass, const Shape&, Layout),
                           const char* note = "") {
    const auto add = [&](const char* size, const Shape& shape, Layout layout = Layout::Dense) {
      list.push_back({pass_name(name, pass), size,
                      fmt::format("{}{}{}", shape, note, layout == Layout::Dense ? "" : " column slices"),
                      [=] { return prepare(pass, shape, layout); }});
    };
    add("large", {2, 4096, 3072});
    if (*note != '\0') return;
    add("awkward", {1, 65536, 72});
    add("awkward", {256, 16, 1152});
    add("awkward", {2, 77, 1153});
    add("awkward", {2, 4096, 3072}, Layout::ColumnSlices);
    add("tiny", {2, 1, 1});
  };
  add_all("modulate", modulate_problem);
  add_all("gated_residual", gated_residual_problem);
  add_all("ada_norm", ada_norm_problem<Normalization::Layer>);
  // It shares the layer norm's kernel, so one shape will do.
  add_all("ada_norm", ada_norm_problem<Normalization::Rms>, " RMS with a weight");
}

}  // namespace pullback::bench
