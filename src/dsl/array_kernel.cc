#include "dsl/array_kernel.h"

#include <algorithm>
#include <ranges>

#include "core/fail.h"

namespace pullback::kernels::detail {

ArrayKernel::ArrayKernel(compiler::Kernel kernel, std::vector<ArrayParameter> arrays,
                         std::vector<std::shared_ptr<runtime::Field>> captured, std::vector<Touches> functions)
    : kernel_(std::move(kernel)),
      arrays_(std::move(arrays)),
      fields_(kernel_.signature.buffers.size()),
      functions_(std::move(functions)) {
  auto next = captured.begin();
  for (size_t buffer = arrays_.size(); buffer < fields_.size(); ++buffer) {
    if (!kernel_.signature.buffers[buffer].is_local) fields_[buffer] = std::move(*next++);
  }
}

void ArrayKernel::check(const ArrayParameter& array, const FieldState& given) const {
  if (std::ssize(given.shape) != array.declared.rank) {
    fail("kernel {}: {} is {}, which has {} axes, but must have {}", name(), array.name, given.field->name(),
         given.shape.size(), array.declared.rank.value_or(0));
  }
  if (!array.derivatives.empty() && (given.plane != Plane::Primal || !given.field->has_gradient())) {
    fail("kernel {} uses the grad() or dual() of {}, which must therefore be a field with {{.needs_grad = true}}",
         name(), array.name);
  }
}

// A function was differentiated before anything was known of the arrays, as if they were separate.
void ArrayKernel::check(const Pattern& pattern) const {
  const auto home_of = [&](int buffer) { return buffer < std::ssize(pattern) ? pattern[buffer].buffer : buffer; };
  for (const Touches& touches : functions_) {
    for (const auto& [buffer, writes] : touches) {
      for (const int other : std::views::keys(touches)) {
        if (!writes || other == buffer || home_of(other) != home_of(buffer)) continue;
        const std::vector<compiler::Buffer>& buffers = kernel_.signature.buffers;
        fail<GradientError>(
            "kernel {} differentiates a function that writes {} and also uses {}, so they must be separate arrays",
            name(), buffers[buffer].name, buffers[other].name);
      }
    }
  }
}

std::shared_ptr<runtime::Program> ArrayKernel::bind(runtime::Session& session, std::span<const AnyField> given) {
  Fields fields = fields_;
  Pattern pattern;
  std::vector<Scalar> lengths;
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const FieldState& state = Access::state(given[i]);
    check(arrays_[i], state);
    for (const Plane plane : arrays_[i].derivatives) state.field->require(plane);
    if (std::ranges::count(fields, state.field) == 0) fields[i] = state.field;
    const auto buffer = static_cast<int>(std::ranges::find(fields, state.field) - fields.begin());
    pattern.push_back({buffer, state.plane, state.field->has_gradient()});
    for (const int64_t length : state.shape) lengths.push_back(Scalar::of_int(Type::I32, length));
  }
  std::shared_ptr<runtime::KernelCode>& code = codes_[pattern];
  if (!code) {
    check(pattern);
    code = session.compile(specialise(pattern, fields));
  }
  std::erase(fields, nullptr);
  return std::make_shared<runtime::Program>(code, std::move(fields), lengths);
}

compiler::Kernel ArrayKernel::specialise(const Pattern& pattern, const Fields& fields) const {
  compiler::Kernel kernel = kernel_;
  for (size_t i = 0; i < pattern.size(); ++i) {
    compiler::Buffer& buffer = kernel.signature.buffers[i];
    if (fields[i]) {
      buffer.layout = fields[i]->layout();
      buffer.has_gradient = pattern[i].has_gradient;
    } else {
      // Nothing will use it, and a local needs no field.
      buffer = {.type = buffer.type, .is_local = true};
    }
  }
  walk(kernel.tasks.front().body, [&](compiler::Instruction& access) {
    if (!is_access(access.op) || access.place.buffer >= std::ssize(pattern)) return;
    const Use& use = pattern[access.place.buffer];
    access.place.buffer = use.buffer;
    if (use.plane != Plane::Primal) access.place.plane = use.plane;
  });
  return kernel;
}

}  // namespace pullback::kernels::detail
