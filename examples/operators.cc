// Pullback's operators from C++: one call, a plan that is used many times, and a refusal.
//
//   c++ -std=c++20 operators.cc -I$PREFIX/include -L$PREFIX/lib64 -lpullback

#include <pullback/pullback.h>

#include <array>
#include <cstddef>
#include <iostream>
#include <string_view>
#include <vector>

namespace pb = pullback;
using Floats = std::vector<float>;

static bool show(std::string_view name, const Floats& values, const Floats& expected) {
  std::cout << name << " =";
  for (const float value : values) std::cout << ' ' << value;
  std::cout << (values == expected ? "\n" : "  (wrong)\n");
  return values == expected;
}

// A tensor is a pointer and a shape. Only the gradients that are named are computed.
static bool call_once() {
  const Floats x{1, 2, 3, 4, 5, 6};  // Three rows of two columns.
  const Floats scale{0.5F, -1};
  const float one = 1;
  Floats grad_x(6);
  Floats grad_scale(2);
  pb::modulate_backward({
      .grad_y = pb::Tensor(&one, {3, 2}, {0, 0}),  // Strides of zero repeat one element.
      .x = pb::Tensor(x.data(), {3, 2}),
      .scale = pb::Tensor(scale.data(), {2}),
      .grad_x = pb::Tensor(grad_x.data(), {3, 2}),
      .grad_scale = pb::Tensor(grad_scale.data(), {2}),
  });
  return show("grad_x", grad_x, {1.5F, 0, 1.5F, 0, 1.5F, 0}) && show("grad_scale", grad_scale, {9, 12});
}

// A plan needs only layouts. It checks them once, and then runs on any memory.
static bool plan_ahead() {
  const pb::Plan plan = pb::plan_pad_backward({
      .grad_y = pb::Tensor(nullptr, pb::DType::Float32, {5}),
      .pads = {2, -1},  // Two copies of the first element, and the last one cropped.
      .mode = pb::PadMode::Replicate,
      .grad_x = pb::Tensor(nullptr, pb::DType::Float32, {4}),
  });
  std::vector<std::byte> workspace(plan.workspace_size());
  Floats grad_y{1, 2, 3, 4, 5};
  Floats grad_x(4);
  plan.bind(std::array<void*, 2>{grad_y.data(), grad_x.data()}).run(workspace.data());
  return show("gradient of the padding", grad_x, {6, 4, 5, 0});
}

// A mistake is reported before anything is written.
static bool get_refused() {
  const Floats x(10);
  const pb::Slice every_other{.begin = {0}, .end = {10}, .strides = {2}};
  Floats y(4);
  try {
    pb::strided_slice({.x = {x.data(), {10}}, .slice = every_other, .y = {y.data(), {4}}});
  } catch (const pb::InvalidArgument& error) {
    std::cout << error.what() << '\n';
    return true;
  }
  return false;
}

int main() {
  std::cout << "Running on " << pb::vector_target() << " with " << pb::thread_count() << " threads\n";
  return call_once() && plan_ahead() && get_refused() ? 0 : 1;
}
