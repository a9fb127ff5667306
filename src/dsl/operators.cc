#include "pullback/kernels/operators.h"

#include <algorithm>
#include <deque>

#include "core/fail.h"
#include "core/memory.h"
#include "dsl/state.h"
#include "pullback/mhc.h"
#include "pullback/modulate.h"
#include "runtime/storage/host_space.h"

namespace pullback::kernels {
namespace {

using detail::Access;
using detail::Plane;
using Contents = runtime::MemorySpace::Contents;

// A field as a tensor, without its runtime: a tape that held that would keep itself alive. Operators run on the CPU, so
// they see a field that is on a GPU through a copy.
class View {
 public:
  View(const AnyField& field) : View(Access::state(field)) {}

  Tensor over(std::byte* data) const { return {data, dtype_, shape_, strides_}; }
  Tensor values() const { return over(field_->space().is_host ? field_->data() : copy_.data()); }
  void fetch() const {
    if (!field_->space().is_host) field_->space().download(field_->whole(), copy_.data());
  }
  void send() const {
    if (!field_->space().is_host) field_->space().upload(field_->whole(), copy_.data());
  }
  runtime::Field& field() const { return *field_; }

 private:
  explicit View(const detail::FieldState& state) : field_(state.field), dtype_(state.dtype), shape_(state.shape) {
    for (const compiler::Layout::Axis& axis : field_->layout().axes()) strides_.push_back(axis.stride);
    if (!field_->space().is_host) copy_ = runtime::host_space()->allocate(field_->bytes(), Contents::Zeros);
    int64_t stride = field_->layout().elements();
    for (const int64_t length : state.element) {
      shape_.push_back(length);
      strides_.push_back(stride /= length);
    }
  }

  std::shared_ptr<runtime::Field> field_;
  runtime::Block copy_;
  DType dtype_;
  Shape shape_;
  Shape strides_;
};

using OptionalView = std::optional<View>;

std::optional<Tensor> values(const OptionalView& view) { return view ? std::optional(view->values()) : std::nullopt; }

// Backward operators overwrite and a tape adds, so they write here first.
class Gradients {
 public:
  /// Nothing unless the input is there and has a gradient.
  std::optional<Tensor> of(const OptionalView& input) {
    if (!input || !input->field().has_gradient()) return std::nullopt;
    return input->over(parts_.emplace_back(&input->field(), Memory(input->field().bytes())).second.data());
  }

  void add_to_fields() {
    for (auto& [field, memory] : parts_) {
      runtime::MemorySpace& space = field->space();
      const runtime::Block copy = space.is_host ? runtime::Block{} : field->allocate_alike(Contents::Unset);
      if (!space.is_host) space.upload({copy.data(), field->type(), field->layout().elements()}, memory.data());
      space.apply(runtime::BulkOp::Drain, field->gradient().whole(),
                  runtime::Counterpart::packed(space.is_host ? memory.data() : copy.data()));
    }
  }

 private:
  std::deque<std::pair<runtime::Field*, Memory>> parts_;
};

struct Call {
  std::string name;
  std::vector<std::pair<std::string_view, std::optional<AnyField>>> inputs;
  AnyField y;
  std::vector<OptionalView> views;  ///< Of the inputs, and last of `y`.
  std::function<Plan()> plan;
  /// Called only if `y` and some input have gradients.
  std::function<void(const Tensor& grad_y, Gradients&)> backward;
};

void run(const Call& call, detail::Where where) {
  detail::RuntimeState& owner = *Access::state(call.y).owner;
  runtime::Session& runtime = owner.host(call.name);
  runtime::Operation operation{.name = call.name, .position = detail::position_of(where)};
  detail::naming_line(where, [&] {
    operation.outputs = {own_field(owner, call.name, "y", call.y)};
    for (const auto& [argument, field] : call.inputs) {
      if (!field) continue;
      operation.inputs.push_back(own_field(owner, call.name, argument, *field));
      if (operation.inputs.back() == operation.outputs.front()) {
        fail("{}: {} and y are both {}, but the output must be a field of its own", call.name, argument, field->name());
      }
    }
    // `call.plan` may own memory that the plan points to.
    const auto fetch_inputs = [views = call.views] {
      for (const OptionalView& view : std::span(views).first(views.size() - 1)) {
        if (view) view->fetch();
      }
    };
    const View y = *call.views.back();
    operation.forward = [plan = call.plan(), keep_alive = call.plan, fetch_inputs, y] {
      fetch_inputs();
      plan.run();
      y.send();
    };
    const bool wanted = call.y.needs_grad() && std::ranges::any_of(operation.inputs, &runtime::Field::has_gradient);
    operation.backward = [wanted, y, fetch_inputs, backward = call.backward] {
      if (!wanted) return;
      fetch_inputs();
      const runtime::Field& grad_y = y.field().gradient();
      const Memory copy(grad_y.space().is_host ? 0 : grad_y.bytes());
      if (copy.size() != 0) grad_y.space().download(grad_y.whole(), copy.data());
      Gradients gradients;
      backward(y.over(copy.size() != 0 ? copy.data() : grad_y.data()), gradients);
      gradients.add_to_fields();
    };
    runtime.run(std::move(operation));
  });
  owner.show_warnings();
}

}  // namespace

void modulate(const ModulateFields& arguments, detail::Where where) {
  const View x = arguments.x;
  const OptionalView scale = arguments.scale;
  const OptionalView shift = arguments.shift;
  const View y = arguments.y;
  const auto plan = [=] { return plan_modulate({x.values(), values(scale), values(shift), y.values()}); };
  const auto backward = [=](const Tensor& grad_y, Gradients& gradients) {
    modulate_backward({.grad_y = grad_y,
                       .x = x.values(),
                       .scale = values(scale),
                       .shift = values(shift),
                       .grad_x = gradients.of(x),
                       .grad_scale = gradients.of(scale),
                       .grad_shift = gradients.of(shift)});
  };
  run({"modulate",
       {{"x", arguments.x}, {"scale", arguments.scale}, {"shift", arguments.shift}},
       arguments.y,
       {x, scale, shift, y},
       plan,
       backward},
      where);
}

void mhc_post(const MhcPostFields& arguments, detail::Where where) {
  const View x = arguments.x;
  const View h_res = arguments.h_res;
  const OptionalView h_out = arguments.h_out;
  const OptionalView h_post = arguments.h_post;
  const View y = arguments.y;
  const auto plan = [=] {
    return plan_mhc_post({x.values(), h_res.values(), values(h_out), values(h_post), y.values()});
  };
  const auto backward = [=](const Tensor& grad_y, Gradients& gradients) {
    mhc_post_backward({.grad_y = grad_y,
                       .x = x.values(),
                       .h_res = h_res.values(),
                       .h_out = values(h_out),
                       .h_post = values(h_post),
                       .grad_x = gradients.of(x),
                       .grad_h_res = gradients.of(h_res),
                       .grad_h_out = gradients.of(h_out),
                       .grad_h_post = gradients.of(h_post)});
  };
  run({"mhc_post",
       {{"x", arguments.x}, {"h_res", arguments.h_res}, {"h_out", arguments.h_out}, {"h_post", arguments.h_post}},
       arguments.y,
       {x, h_res, h_out, h_post, y},
       plan,
       backward},
      where);
}

void strided_slice(const StridedSliceFields& arguments, detail::Where where) {
  const View x = arguments.x;
  const View y = arguments.y;
  const Slice& slice = arguments.slice;
  const auto plan = [=] { return plan_strided_slice({x.values(), slice, y.values()}); };
  const auto backward = [=](const Tensor& grad_y, Gradients& gradients) {
    strided_slice_backward({grad_y, slice, *gradients.of(x)});
  };
  run({"strided_slice", {{"x", arguments.x}}, arguments.y, {x, y}, plan, backward}, where);
}

void pad(const PadFields& arguments, detail::Where where) {
  const View x = arguments.x;
  const View y = arguments.y;
  const std::vector<int64_t>& pads = arguments.pads;
  const PadMode mode = arguments.mode;
  const auto plan = [=, given = arguments.value, number = std::make_shared<detail::Scalar>()] {
    std::optional<Tensor> value;
    if (given) {
      const detail::Type type = x.field().type();
      *number = detail::Scalar::of_float(type, *given);
      if (!is_float(type) && number->as_double(type) != *given) {
        fail("pad: value is {} but must fit x, which is {}", *given, name_of(type));
      }
      value = Tensor(&number->bits, x.values().dtype, {});
    }
    return plan_pad({x.values(), pads, mode, value, y.values()});
  };
  const auto backward = [=](const Tensor& grad_y, Gradients& gradients) {
    pad_backward({grad_y, pads, mode, *gradients.of(x)});
  };
  run({"pad", {{"x", arguments.x}}, arguments.y, {x, y}, plan, backward}, where);
}

}  // namespace pullback::kernels
