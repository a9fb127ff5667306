#include "pullback/kernels/operators.h"

#include <algorithm>

#include "core/fail.h"
#include "dsl/host_tensors.h"
#include "pullback/mhc.h"
#include "pullback/modulate.h"

namespace pullback::kernels {
namespace {

using detail::HostTensors;
using detail::OptionalView;
using detail::View;

struct Call {
  std::string name;
  std::vector<std::pair<std::string_view, std::optional<AnyField>>> inputs;
  AnyField y;
  std::function<Plan(const Tensor& y, HostTensors&)> plan;
  /// Called only if `y` and some input have gradients.
  std::function<void(const Tensor& grad_y, HostTensors&)> backward;
};

// Refuses a bad call here, before a tape hears of it.
runtime::Operation make_operation(const detail::RuntimeState& owner, const Call& call, detail::Where where) {
  runtime::Operation operation{.name = call.name, .position = detail::position_of(where)};
  operation.outputs = {own_field(owner, call.name, "y", call.y)};
  for (const auto& [argument, field] : call.inputs) {
    if (!field) continue;
    operation.inputs.push_back(own_field(owner, call.name, argument, *field));
    if (operation.inputs.back() == operation.outputs.front()) {
      fail("{}: {} and y are both {}, but the output must be a field of its own", call.name, argument, field->name());
    }
  }
  const View y = call.y;
  HostTensors trial(HostTensors::Purpose::Check);
  call.plan(trial.output(y), trial);

  operation.forward = [y, plan = call.plan] {
    HostTensors tensors(HostTensors::Purpose::Run);
    plan(tensors.output(y), tensors).run();
    tensors.deliver();
  };
  const bool wanted = call.y.needs_grad() && std::ranges::any_of(operation.inputs, &runtime::Field::has_gradient);
  operation.backward = [y, wanted, backward = call.backward] {
    if (!wanted) return;
    HostTensors tensors(HostTensors::Purpose::Run);
    backward(tensors.input(y, detail::Plane::Gradient), tensors);
    tensors.deliver();
  };
  return operation;
}

void run(const Call& call, detail::Where where) {
  detail::RuntimeState& owner = *detail::Access::state(call.y).owner;
  owner.on_host(call.name, [&](runtime::Session& session) {
    detail::naming_line(where, [&] { session.run(make_operation(owner, call, where)); });
  });
}

}  // namespace

void modulate(const ModulateFields& arguments, detail::Where where) {
  const View x = arguments.x;
  const OptionalView scale = arguments.scale;
  const OptionalView shift = arguments.shift;
  const auto plan = [=](const Tensor& y, HostTensors& host) {
    return plan_modulate({host.input(x), host.optional_input(scale), host.optional_input(shift), y});
  };
  const auto backward = [=](const Tensor& grad_y, HostTensors& host) {
    modulate_backward({.grad_y = grad_y,
                       .x = host.input(x),
                       .scale = host.optional_input(scale),
                       .shift = host.optional_input(shift),
                       .grad_x = host.gradient_for(x),
                       .grad_scale = host.gradient_for(scale),
                       .grad_shift = host.gradient_for(shift)});
  };
  run({"modulate",
       {{"x", arguments.x}, {"scale", arguments.scale}, {"shift", arguments.shift}},
       arguments.y,
       plan,
       backward},
      where);
}

void mhc_post(const MhcPostFields& arguments, detail::Where where) {
  const View x = arguments.x;
  const View h_res = arguments.h_res;
  const OptionalView h_out = arguments.h_out;
  const OptionalView h_post = arguments.h_post;
  const auto plan = [=](const Tensor& y, HostTensors& host) {
    return plan_mhc_post(
        {host.input(x), host.input(h_res), host.optional_input(h_out), host.optional_input(h_post), y});
  };
  const auto backward = [=](const Tensor& grad_y, HostTensors& host) {
    mhc_post_backward({.grad_y = grad_y,
                       .x = host.input(x),
                       .h_res = host.input(h_res),
                       .h_out = host.optional_input(h_out),
                       .h_post = host.optional_input(h_post),
                       .grad_x = host.gradient_for(x),
                       .grad_h_res = host.gradient_for(h_res),
                       .grad_h_out = host.gradient_for(h_out),
                       .grad_h_post = host.gradient_for(h_post)});
  };
  run({"mhc_post",
       {{"x", arguments.x}, {"h_res", arguments.h_res}, {"h_out", arguments.h_out}, {"h_post", arguments.h_post}},
       arguments.y,
       plan,
       backward},
      where);
}

void strided_slice(const StridedSliceFields& arguments, detail::Where where) {
  const View x = arguments.x;
  const Slice& slice = arguments.slice;
  const auto plan = [=](const Tensor& y, HostTensors& host) { return plan_strided_slice({host.input(x), slice, y}); };
  const auto backward = [=](const Tensor& grad_y, HostTensors& host) {
    strided_slice_backward({grad_y, slice, *host.gradient_for(x)});
  };
  run({"strided_slice", {{"x", arguments.x}}, arguments.y, plan, backward}, where);
}

void pad(const PadFields& arguments, detail::Where where) {
  const View x = arguments.x;
  const std::vector<int64_t>& pads = arguments.pads;
  const PadMode mode = arguments.mode;
  // The plan points to `number`.
  const auto plan = [=, given = arguments.value, number = std::make_shared<detail::Scalar>()](const Tensor& y,
                                                                                              HostTensors& host) {
    const Tensor input = host.input(x);
    std::optional<Tensor> value;
    if (given) {
      const detail::Type type = x.field().type();
      *number = detail::Scalar::of_float(type, *given);
      if (!is_float(type) && number->as_double(type) != *given) {
        fail("pad: value is {} but must fit x, which is {}", *given, name_of(type));
      }
      value = Tensor(&number->bits, input.dtype, {});
    }
    return plan_pad({input, pads, mode, value, y});
  };
  const auto backward = [=](const Tensor& grad_y, HostTensors& host) {
    pad_backward({grad_y, pads, mode, *host.gradient_for(x)});
  };
  run({"pad", {{"x", arguments.x}}, arguments.y, plan, backward}, where);
}

}  // namespace pullback::kernels
