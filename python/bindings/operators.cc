// Each operator is one entry here: the names of its parameters and results, and how they fill its C++ arguments.
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "core/parallel.h"
#include "invocation.h"
#include "operators.h"
#include "pullback/pullback.h"

namespace pullback::python {
namespace {

/// Adds functions to a module.
struct Table {
  void add(Interface interface, Plan (*plan)(Invocation&)) {
    const char* name = interface.name;
    module.def(name, [interface = std::move(interface), plan](const nb::args& arguments) {
      Invocation call(interface, arguments);
      return call.run(plan(call));
    });
  }

  /// For front ends that allocate the result themselves.
  void add_shape(const char* name, Interface interface, Shape (*shape)(Invocation&)) {
    module.def(name, [interface = std::move(interface), shape](const nb::args& arguments) {
      Invocation call(interface, arguments);
      return to_tuple(shape(call));
    });
  }

  nb::module_& module;
};

/// An axis counted from the end. A missing one is for the plan to refuse.
int64_t length_of(const Tensor& tensor, size_t from_end) {
  return from_end <= tensor.shape.size() ? tensor.shape[tensor.shape.size() - from_end] : 1;
}

/// The shape of `tensor` with its last `count` axes replaced.
Shape with_tail(const Tensor& tensor, size_t count, std::initializer_list<int64_t> tail) {
  Shape shape = tensor.shape;
  shape.resize(shape.size() - std::min(count, shape.size()));
  shape.insert(shape.end(), tail);
  return shape;
}

Normalization normalization_of(const Invocation& call) {
  return static_cast<Normalization>(call.choice("normalization", {"layer", "rms"}));
}

void add_modulation(Table table) {
  table.add({"modulate", {"x", "scale", "shift"}, {"y"}}, [](Invocation& call) {
    const Tensor x = call.input("x");
    return plan_modulate({x, call.optional_input("scale"), call.optional_input("shift"), call.output("y", x)},
                         call.spelling());
  });
  table.add({"modulate_backward", {"grad_y", "x", "scale", "shift", "wrt"}, {"grad_x", "grad_scale", "grad_shift"}},
            [](Invocation& call) {
              ModulateBackwardArguments it{call.input("grad_y"), call.optional_input("x"), call.optional_input("scale"),
                                           call.optional_input("shift")};
              it.grad_x = call.gradient("grad_x", it.x, it.grad_y);
              it.grad_scale = call.gradient("grad_scale", it.scale);
              it.grad_shift = call.gradient("grad_shift", it.shift);
              return plan_modulate_backward(it, call.spelling());
            });
  table.add({"ada_norm", {"x", "scale", "shift", "weight", "bias", "eps", "normalization"}, {"y"}},
            [](Invocation& call) {
              const Tensor x = call.input("x");
              return plan_ada_norm({.x = x,
                                    .scale = call.optional_input("scale"),
                                    .shift = call.optional_input("shift"),
                                    .weight = call.optional_input("weight"),
                                    .bias = call.optional_input("bias"),
                                    .y = call.output("y", x),
                                    .eps = call.real("eps"),
                                    .normalization = normalization_of(call)},
                                   call.spelling());
            });
  table.add({"ada_norm_backward",
             {"grad_y", "x", "scale", "shift", "weight", "bias", "eps", "normalization", "grad_residual", "wrt"},
             {"grad_x", "grad_scale", "grad_shift", "grad_weight", "grad_bias"}},
            [](Invocation& call) {
              AdaNormBackwardArguments it{.grad_y = call.input("grad_y"),
                                          .x = call.input("x"),
                                          .scale = call.optional_input("scale"),
                                          .shift = call.optional_input("shift"),
                                          .weight = call.optional_input("weight"),
                                          .bias = call.optional_input("bias"),
                                          .grad_residual = call.optional_input("grad_residual"),
                                          .eps = call.real("eps"),
                                          .normalization = normalization_of(call)};
              it.grad_x = call.gradient("grad_x", it.x);
              it.grad_scale = call.gradient("grad_scale", it.scale);
              it.grad_shift = call.gradient("grad_shift", it.shift);
              it.grad_weight = call.gradient("grad_weight", it.weight);
              it.grad_bias = call.gradient("grad_bias", it.bias);
              return plan_ada_norm_backward(it, call.spelling());
            });
  table.add({"gated_residual", {"x", "gate", "branch"}, {"y"}}, [](Invocation& call) {
    const Tensor x = call.input("x");
    return plan_gated_residual({x, call.input("gate"), call.input("branch"), call.output("y", x)}, call.spelling());
  });
  table.add({"gated_residual_backward", {"grad_y", "gate", "branch", "wrt"}, {"grad_gate", "grad_branch"}},
            [](Invocation& call) {
              GatedResidualBackwardArguments it{call.input("grad_y"), call.optional_input("gate"),
                                                call.optional_input("branch")};
              it.grad_gate = call.gradient("grad_gate", it.gate);
              it.grad_branch = call.gradient("grad_branch", it.branch, it.grad_y);
              return plan_gated_residual_backward(it, call.spelling());
            });
}

DType coefficient_dtype(const Tensor& streams) {
  return streams.dtype == DType::Float64 ? DType::Float64 : DType::Float32;
}

void add_mhc(Table table) {
  table.add({"mhc_expand", {"x", "streams"}, {"y"}}, [](Invocation& call) {
    const Tensor x = call.input("x");
    const int64_t streams = call.integer("streams");
    if (streams < 0) call.refuse(fmt::format("streams is {} but must not be negative", streams));
    const Tensor y = call.output("y", x.dtype, with_tail(x, 1, {streams, length_of(x, 1)}));
    if (length_of(y, 2) != streams) {
      call.refuse(fmt::format("out has {} streams but streams is {}", length_of(y, 2), streams));
    }
    return plan_mhc_expand({x, y}, call.spelling());
  });
  table.add({"mhc_expand_backward", {"grad_y"}, {"grad_x"}}, [](Invocation& call) {
    const Tensor grad_y = call.input("grad_y");
    return plan_mhc_expand_backward(
        {grad_y, call.output("grad_x", grad_y.dtype, with_tail(grad_y, 2, {length_of(grad_y, 1)}))}, call.spelling());
  });
  table.add({"sinkhorn", {"logits", "iters", "eps"}, {"y"}}, [](Invocation& call) {
    const Tensor logits = call.input("logits");
    return plan_sinkhorn({logits, call.output("y", logits), call.integer("iters"), call.real("eps")}, call.spelling());
  });
  table.add({"sinkhorn_backward", {"grad_y", "logits", "iters", "eps"}, {"grad_logits"}}, [](Invocation& call) {
    const Tensor logits = call.input("logits");
    return plan_sinkhorn_backward(
        {call.input("grad_y"), logits, call.output("grad_logits", logits), call.integer("iters"), call.real("eps")},
        call.spelling());
  });
  table.add({"mhc_pre",
             {"x", "fn", "scale", "base", "gamma", "iters", "eps", "norm_eps"},
             {"h_in", "h_post", "h_res", "h_mix", "inv_rms"}},
            [](Invocation& call) {
              const Tensor x = call.input("x");
              const Tensor fn = call.input("fn");
              const int64_t streams = length_of(x, 2);
              const DType wide = coefficient_dtype(x);
              return plan_mhc_pre({.x = x,
                                   .fn = fn,
                                   .scale = call.input("scale"),
                                   .base = call.input("base"),
                                   .gamma = call.optional_input("gamma"),
                                   .h_in = call.output("h_in", x.dtype, with_tail(x, 2, {length_of(x, 1)})),
                                   .h_post = call.output("h_post", wide, with_tail(x, 2, {streams})),
                                   .h_res = call.output("h_res", wide, with_tail(x, 2, {streams, streams})),
                                   .h_mix = call.output("h_mix", wide, with_tail(x, 2, {length_of(fn, 2)})),
                                   .inv_rms = call.output("inv_rms", wide, with_tail(x, 2, {})),
                                   .iters = call.integer("iters"),
                                   .eps = call.real("eps"),
                                   .norm_eps = call.real("norm_eps")},
                                  call.spelling());
            });
  table.add({"mhc_pre_backward",
             {"grad_h_in", "grad_h_post", "grad_h_res", "x", "fn", "scale", "base", "gamma", "h_mix", "inv_rms",
              "iters", "eps", "grad_residual", "h_res", "wrt"},
             {"grad_x", "grad_fn", "grad_scale", "grad_base", "grad_gamma"}},
            [](Invocation& call) {
              MhcPreBackwardArguments it{.grad_h_in = call.optional_input("grad_h_in"),
                                         .grad_h_post = call.optional_input("grad_h_post"),
                                         .grad_h_res = call.optional_input("grad_h_res"),
                                         .x = call.input("x"),
                                         .fn = call.input("fn"),
                                         .scale = call.input("scale"),
                                         .base = call.input("base"),
                                         .gamma = call.optional_input("gamma"),
                                         .h_mix = call.input("h_mix"),
                                         .inv_rms = call.input("inv_rms"),
                                         .grad_residual = call.optional_input("grad_residual"),
                                         .h_res = call.optional_input("h_res"),
                                         .iters = call.integer("iters"),
                                         .eps = call.real("eps")};
              it.grad_x = call.gradient("grad_x", it.x);
              it.grad_fn = call.gradient("grad_fn", it.fn);
              it.grad_scale = call.gradient("grad_scale", it.scale);
              it.grad_base = call.gradient("grad_base", it.base);
              it.grad_gamma = call.gradient("grad_gamma", it.gamma);
              return plan_mhc_pre_backward(it, call.spelling());
            });
  table.add({"mhc_head", {"x", "fn", "scale", "base", "eps", "norm_eps"}, {"y", "h_mix", "inv_rms"}},
            [](Invocation& call) {
              const Tensor x = call.input("x");
              const DType wide = coefficient_dtype(x);
              return plan_mhc_head(
                  {x, call.input("fn"), call.input("scale"), call.input("base"),
                   call.output("y", x.dtype, with_tail(x, 2, {length_of(x, 1)})),
                   call.output("h_mix", wide, with_tail(x, 1, {})), call.output("inv_rms", wide, with_tail(x, 2, {})),
                   call.real("eps"), call.real("norm_eps")},
                  call.spelling());
            });
  table.add({"mhc_head_backward",
             {"grad_y", "x", "fn", "scale", "base", "h_mix", "inv_rms", "eps", "wrt"},
             {"grad_x", "grad_fn", "grad_scale", "grad_base"}},
            [](Invocation& call) {
              MhcHeadBackwardArguments it{call.input("grad_y"), call.input("x"),    call.input("fn"),
                                          call.input("scale"),  call.input("base"), call.input("h_mix"),
                                          call.input("inv_rms")};
              it.grad_x = call.gradient("grad_x", it.x);
              it.grad_fn = call.gradient("grad_fn", it.fn);
              it.grad_scale = call.gradient("grad_scale", it.scale);
              it.grad_base = call.gradient("grad_base", it.base);
              it.eps = call.real("eps");
              return plan_mhc_head_backward(it, call.spelling());
            });
  table.add({"mhc_post", {"x", "h_res", "h_out", "h_post"}, {"y"}}, [](Invocation& call) {
    const Tensor x = call.input("x");
    return plan_mhc_post(
        {x, call.input("h_res"), call.optional_input("h_out"), call.optional_input("h_post"), call.output("y", x)},
        call.spelling());
  });
  table.add({"mhc_post_backward",
             {"grad_y", "x", "h_res", "h_out", "h_post", "wrt"},
             {"grad_x", "grad_h_res", "grad_h_out", "grad_h_post"}},
            [](Invocation& call) {
              MhcPostBackwardArguments it{call.input("grad_y"), call.optional_input("x"), call.optional_input("h_res"),
                                          call.optional_input("h_out"), call.optional_input("h_post")};
              it.grad_x = call.gradient("grad_x", it.x, it.grad_y);
              it.grad_h_res = call.gradient("grad_h_res", it.h_res);
              it.grad_h_out = call.gradient("grad_h_out", it.h_out);
              it.grad_h_post = call.gradient("grad_h_post", it.h_post);
              return plan_mhc_post_backward(it, call.spelling());
            });
}

PadMode mode_of(const Invocation& call) {
  return static_cast<PadMode>(call.choice("mode", {"constant", "replicate", "reflect", "circular"}));
}

/// The gradient of a copying operator, whose `x` is known by its shape alone.
Tensor gradient_of_shape(Invocation& call, const Tensor& grad_y) {
  const Shape shape = call.integers("shape");
  Tensor grad_x = call.output("grad_x", grad_y.dtype, shape, &grad_y);
  if (grad_x.shape != shape) {
    call.refuse(fmt::format("out has shape {} but shape is {}", grad_x.shape, shape));
  }
  call.respell("grad_x", "x");
  return grad_x;
}

void add_padding(Table table) {
  table.add({"pad", {"x", "pads", "mode", "value"}, {"y"}}, [](Invocation& call) {
    Tensor x = call.input("x");
    Shape pads = call.integers("pads");
    const PadMode mode = mode_of(call);
    std::optional<Tensor> value = call.optional_scalar("value", x.dtype);
    Tensor y = call.output("y", x.dtype, padded_shape(x.shape, pads, mode, call.spelling()), &x);
    return plan_pad({std::move(x), std::move(pads), mode, std::move(value), std::move(y)}, call.spelling());
  });
  table.add({"pad_backward", {"grad_y", "shape", "pads", "mode"}, {"grad_x"}}, [](Invocation& call) {
    Tensor grad_y = call.input("grad_y");
    Tensor grad_x = gradient_of_shape(call, grad_y);
    return plan_pad_backward({std::move(grad_y), call.integers("pads"), mode_of(call), std::move(grad_x)},
                             call.spelling());
  });
  table.add_shape("torch_padded_shape", {"pad", {"shape", "pad", "mode"}}, [](Invocation& call) {
    call.respell("x", "input");
    call.respell("pads", "pad");
    return padded_shape(call.integers("shape"), call.integers("pad"), mode_of(call), call.spelling());
  });
}

Ranges ranges_of(const Invocation& call) {
  return {call.integers("starts"), call.integers("ends"), call.optional_integers("axes"),
          call.optional_integers("steps")};
}

/// A bound or a step of a Python slice. Those beyond 64 bits mean the same as the nearest within.
int64_t bound_of(const Invocation& call, nb::handle bound, int64_t absent) {
  if (bound.is_none()) return absent;
  if (PyIndex_Check(bound.ptr()) == 0) call.refuse_type("a part of a slice in subscript", bound, "an integer or None");
  const Py_ssize_t value = PyNumber_AsSsize_t(bound.ptr(), nullptr);
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

void encode_item(const Invocation& call, nb::handle item, size_t entry, Slice& slice) {
  const auto bit = static_cast<int64_t>(uint64_t{1} << entry);
  if (PySlice_Check(item.ptr())) {
    const auto* range = reinterpret_cast<const PySliceObject*>(item.ptr());
    const int64_t step = slice.strides[entry] = bound_of(call, range->step, 1);
    if (step == 0) call.refuse(fmt::format("subscript[{}] has a step of 0 but a step must not be zero", entry));
    slice.begin[entry] = bound_of(call, range->start, step > 0 ? INT64_MIN : INT64_MAX);
    slice.end[entry] = bound_of(call, range->stop, step > 0 ? INT64_MAX : INT64_MIN);
  } else if (item.is_none()) {
    slice.new_axis_mask |= bit;
  } else if (item.ptr() == Py_Ellipsis) {
    if (slice.ellipsis_mask != 0) call.refuse("subscript has a second ellipsis but may have one at most");
    slice.ellipsis_mask = bit;
  } else if (PyIndex_Check(item.ptr()) != 0 && !PyBool_Check(item.ptr())) {
    slice.begin[entry] = call.integer(fmt::format("subscript[{}]", entry), item);
    slice.shrink_axis_mask |= bit;
  } else {
    call.refuse_type(fmt::format("subscript[{}]", entry), item, "an integer, a slice, None or ...");
  }
}

/// From a `pullback.Slice`, or from what Python passes to `__getitem__`.
Slice slice_of(Invocation& call) {
  const nb::handle subscript = call["subscript"];
  if (!PyTuple_CheckExact(subscript.ptr()) && nb::hasattr(subscript, "shrink_axis_mask")) {
    const auto list = [&](const char* name) { return call.integers(name, nb::getattr(subscript, name)); };
    const auto mask = [&](const char* name) { return call.integer(name, nb::getattr(subscript, name)); };
    return {list("begin"),    list("end"),           list("strides"),       mask("begin_mask"),
            mask("end_mask"), mask("ellipsis_mask"), mask("new_axis_mask"), mask("shrink_axis_mask")};
  }
  call.respell("begin", "subscript");
  const auto items = PyTuple_Check(subscript.ptr()) ? nb::borrow<nb::tuple>(subscript) : nb::make_tuple(subscript);
  const size_t count = items.size();
  if (count > 64) call.refuse(fmt::format("subscript has {} items but may have 64 at most", count));
  Slice slice{Shape(count), Shape(count), Shape(count, 1)};
  for (size_t entry = 0; entry < count; ++entry) encode_item(call, items[entry], entry, slice);
  return slice;
}

void add_slicing(Table table) {
  table.add({"slice", {"x", "starts", "ends", "axes", "steps"}, {"y"}}, [](Invocation& call) {
    Tensor x = call.input("x");
    Ranges ranges = ranges_of(call);
    Tensor y = call.output("y", x.dtype, sliced_shape(x.shape, ranges, call.spelling()), &x);
    return plan_slice({std::move(x), std::move(ranges), std::move(y)}, call.spelling());
  });
  table.add({"slice_backward", {"grad_y", "shape", "starts", "ends", "axes", "steps"}, {"grad_x"}},
            [](Invocation& call) {
              Tensor grad_y = call.input("grad_y");
              Tensor grad_x = gradient_of_shape(call, grad_y);
              return plan_slice_backward({std::move(grad_y), ranges_of(call), std::move(grad_x)}, call.spelling());
            });
  table.add({"strided_slice", {"x", "subscript"}, {"y"}}, [](Invocation& call) {
    Tensor x = call.input("x");
    Slice slice = slice_of(call);
    Tensor y = call.output("y", x.dtype, sliced_shape(x.shape, slice, call.spelling()), &x);
    return plan_strided_slice({std::move(x), std::move(slice), std::move(y)}, call.spelling());
  });
  table.add({"strided_slice_backward", {"grad_y", "shape", "subscript"}, {"grad_x"}}, [](Invocation& call) {
    Tensor grad_y = call.input("grad_y");
    Tensor grad_x = gradient_of_shape(call, grad_y);
    return plan_strided_slice_backward({std::move(grad_y), slice_of(call), std::move(grad_x)}, call.spelling());
  });
  table.add_shape("sliced_shape", {"strided_slice", {"shape", "subscript"}}, [](Invocation& call) {
    const Slice slice = slice_of(call);
    return sliced_shape(call.integers("shape"), slice, call.spelling());
  });
}

}  // namespace

void bind_operators() {
  auto module = nb::borrow<nb::module_>(PyImport_AddModule("pullback._native"));
  if (!module.is_valid()) throw nb::python_error();
  for (const auto add : {add_modulation, add_mhc, add_padding, add_slicing}) add({module});
  module.def("vector_target", [] { return nb::str(vector_target().data(), vector_target().size()); });
  module.def("call_with_threads", [](int count, const nb::callable& function, const nb::args& arguments) {
    const ThreadCountScope scope(count);
    return function(*arguments);
  });
}

}  // namespace pullback::python
