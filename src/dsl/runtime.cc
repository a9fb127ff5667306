#include "pullback/kernels/runtime.h"

#include <numeric>

#include "core/fail.h"
#include "dsl/state.h"
#include "runtime/diagnostics/explain.h"
#include "runtime/diagnostics/gradcheck.h"

namespace pullback::kernels {
namespace detail {

struct TapeState {
  std::shared_ptr<RuntimeState> owner;
  std::shared_ptr<const runtime::Tape> tape;
};

}  // namespace detail

namespace {

using detail::own_field;

const std::shared_ptr<runtime::Field>& differentiable(const detail::RuntimeState& owner, std::string_view caller,
                                                      std::string_view argument, const AnyField& field) {
  const std::shared_ptr<runtime::Field>& found = own_field(owner, caller, argument, field);
  if (!found->has_gradient()) {
    fail("{}: {} is {}, which has no gradient; create it with {{.needs_grad = true}}", caller, argument, field.name());
  }
  return found;
}

void require_callable(std::string_view caller, const std::function<void()>& compute) {
  if (!compute) fail("{}: compute is empty but must be a function that launches the kernels", caller);
}

void run_custom_call(runtime::Session& session, runtime::CustomCall call, const std::function<void()>& compute) {
  session.begin_custom_call(std::move(call));
  try {
    compute();
  } catch (...) {
    session.end_custom_call(/*succeeded=*/false);
    throw;
  }
  session.end_custom_call();
}

}  // namespace

size_t Tape::peak_bytes() const { return state_->tape->peak_bytes(); }

Explanation Tape::explain(const AnyField& field) const {
  auto [reaches_loss, text] =
      runtime::explain(state_->owner->runtime, *state_->tape, *own_field(*state_->owner, "explain", "field", field));
  return {reaches_loss, std::move(text)};
}

Runtime::Runtime(const RuntimeOptions& options) : state_(std::make_shared<detail::RuntimeState>(options)) {}

AnyField Runtime::make_field(const std::string& name, const Shape& shape, DType dtype, const Shape& element,
                             const FieldOptions& options) const {
  const auto components = static_cast<int>(std::reduce(element.begin(), element.end(), int64_t{1}, std::multiplies()));
  std::shared_ptr<runtime::Field> field =
      state_->host("field()").make_field(name, detail::type_of(dtype), detail::row_major(shape, components));
  if (options.needs_grad == true) field->add_gradient();
  field->stops_gradient = options.needs_grad == false;
  return detail::Access::make({state_, std::move(field), detail::Plane::Primal, dtype, shape, element});
}

Tape Runtime::tape(const AnyField& loss, const std::function<void()>& compute, const TapeOptions& options) const {
  detail::TapeState recorded{state_};
  recorded.owner->on_host("tape()", [&](runtime::Session& session) {
    require_callable("tape", compute);
    if (options.memory_limit == size_t{0}) fail("tape: memory_limit is 0 but must be at least one byte, or absent");
    recorded.tape =
        session.begin_tape(differentiable(*state_, "tape", "loss", loss), {.clear_gradients = options.clear_gradients,
                                                                           .retain_grad = options.retain_grad,
                                                                           .memory_limit = options.memory_limit});
    try {
      compute();
    } catch (...) {
      session.end_tape(/*differentiate=*/false);
      throw;
    }
    session.end_tape();
  });
  return Tape(std::make_shared<const detail::TapeState>(std::move(recorded)));
}

void Runtime::run_forward_mode(const AnyField& parameter, const void* seed, size_t count,
                               const std::function<void()>& compute) const {
  state_->on_host("forward_mode()", [&](runtime::Session& session) {
    require_callable("forward_mode", compute);
    const std::shared_ptr<runtime::Field>& field = differentiable(*state_, "forward_mode", "parameter", parameter);
    if (count != parameter.size()) {
      fail("forward_mode: seed has {} elements but must have one for each of the {} of {}", count, parameter.size(),
           parameter.name());
    }
    session.begin_forward_mode(field.get());
    try {
      detail::FieldState dual = detail::Access::state(parameter);
      dual.plane = detail::Plane::Dual;
      detail::Access::copy_in(detail::Access::make(std::move(dual)), seed);
      compute();
      session.device().wait();
    } catch (...) {
      session.end_forward_mode();
      throw;
    }
    std::vector<std::shared_ptr<runtime::Field>> results = session.live_fields();
    std::erase_if(results, [](const auto& each) { return !each->has_gradient(); });
    session.end_forward_mode(results);
  });
}

void Runtime::no_grad(const std::function<void()>& compute) const {
  state_->on_host("no_grad()", [&](runtime::Session& session) {
    require_callable("no_grad", compute);
    run_custom_call(session, {.name = "no_grad"}, compute);
  });
}

void detail::call_replaced(RuntimeState& owner, const std::string& name, std::span<const Operand> numbers,
                           const std::function<void()>& compute,
                           const std::function<std::function<void()>()>& make_partner, Where where) {
  owner.on_host(name, [&](runtime::Session& session) {
    const auto partner = std::make_shared<std::function<void()>>();
    runtime::CustomCall call{name, position_of(where), [partner] { (*partner)(); }};
    for (const Operand& argument : numbers) {
      const Type type = type_of(argument.kind.dtype);
      for (int i = 0; i < argument.kind.count; ++i) {
        if (const auto lost = owner.stripping.judge(session, name, type, read_number(type, argument.numbers, i)))
          call.cut = lost->cut;
      }
    }
    run_custom_call(session, std::move(call), [&] {
      compute();
      if (session.region() != 0) *partner = make_partner();
    });
  });
}

void Runtime::gradcheck(const AnyField& loss, const std::function<void()>& compute,
                        const GradcheckOptions& options) const {
  state_->on_host("gradcheck()", [&](runtime::Session& session) {
    require_callable("gradcheck", compute);
    runtime::GradcheckOptions translated{.step = options.step, .tolerance = options.tolerance};
    for (const AnyField& input : options.inputs) {
      translated.inputs.push_back(differentiable(*state_, "gradcheck", "an input", input));
    }
    runtime::gradcheck(session, compute, differentiable(*state_, "gradcheck", "loss", loss), translated);
  });
}

void Runtime::clear_gradients() const { state_->host("clear_gradients()").clear_gradients(); }

void Runtime::sync() const {
  state_->on_host("sync()", [](runtime::Session& session) { session.device().wait(); });
}

std::string Runtime::device_name() const { return state_->runtime.device().name(); }

}  // namespace pullback::kernels
