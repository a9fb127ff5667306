// How modes begin and end.
#include <algorithm>

#include "core/fail.h"
#include "core/parallel.h"
#include "core/scope_exit.h"
#include "runtime/session/custom_call_mode.h"
#include "runtime/session/forward_mode.h"
#include "runtime/session/session.h"
#include "runtime/session/tape_mode.h"
#include "runtime/storage/page_table.h"
#include "runtime/tape/seeds.h"

namespace pullback::runtime {

void Session::forget_last_tape() {
  if (const std::shared_ptr<Tape> last = last_tape_.lock()) last->forget_gradients();
}

void Session::free_idle_pages() {
  if (!may_free_pages()) return;
  std::set<PageTable*> done;
  for (const std::shared_ptr<Field>& field : live_fields()) {
    if (field->pages && done.insert(field->pages.get()).second) field->pages->collect();
  }
}

void Session::clear_gradients() { clear_gradients(/*keeps_seeds=*/false); }

void Session::clear_gradients(bool keeps_seeds) {
  forget_last_tape();
  settle();
  const ThreadCountScope threads(thread_limit());
  const bool is_reversing = modes_.find<BackwardMode>() != nullptr;
  Lifter top(nesting_, modes_.top(), -1);
  for (const std::shared_ptr<Field>& field : live_fields()) {
    Field::GradientState before = field->gradient_state;
    levels_.empty() ? field->clear_gradient() : nesting_.derivatives.clear_gradient(*field, &top, keeps_seeds);
    // A backward pass has noted in advance all that it will write.
    if (is_reversing) field->gradient_state = std::move(before);
  }
  top.check();
}

// Those of the runtime's own fields are never seeds.
void Session::clear_duals(int duals, bool of_all) {
  const ThreadCountScope threads(thread_limit());
  Lifter top(nesting_, modes_.top(), -1);
  std::vector<std::shared_ptr<Field>> fields = nesting_.workshop.fields();
  if (of_all) std::ranges::copy(live_fields(), std::back_inserter(fields));
  for (const std::shared_ptr<Field>& field : fields) {
    Field* const dual = nesting_.derivatives.find_dual(*field, duals);
    if (dual == nullptr) continue;
    apply(!levels_.empty() && dual->is_internal() ? &top : nullptr, BulkOp::Fill, *dual, Box::whole(dual->layout()),
          nullptr);
  }
  top.check();
}

void Session::begin_custom_call(CustomCall call) {
  if (interceptor_ != nullptr && call.partner)
    interceptor_->refuse("calls " + call.name + ", which has a custom gradient");
  settle();
  if (modes_.top().takes_steps()) observers_.tell(&Observer::on_call, call);
  modes_.top().begin_call(call);
  calls_.push_back({call.shield(), Number::next_serial()});
  modes_.push<CustomCallMode>(std::move(call));
}

void Session::end_custom_call(bool succeeded) {
  const auto* running = modes_.find<CustomCallMode>();
  if (running == nullptr) fail<InternalError>("no custom call is running");
  const std::exception_ptr error = try_settling();
  calls_.pop_back();
  const std::unique_ptr<Mode> ended = modes_.remove(*running);
  if (running->below().takes_steps()) observers_.tell(&Observer::on_return);
  running->below().end_call(running->call(), succeeded);
  if (error) std::rethrow_exception(error);
}

// For what must end even if that fails.
std::exception_ptr Session::try_settling() noexcept {
  try {
    settle();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

void Session::require_idle() const {
  if (!levels_.empty() || modes_.find<BackwardMode>() != nullptr) {
    fail<Unsupported>("{} is already open, and this cannot run inside it",
                      levels_.empty() || levels_.back().tape ? "a tape" : "forward mode");
  }
  if (in_custom_call()) fail<Unsupported>("this cannot run under grad_replaced or no_grad");
}

Session::Level Session::begin_level() {
  if (interceptor_ != nullptr) interceptor_->refuse("begins a tape or forward mode");
  if (modes_.find<BackwardMode>() != nullptr) {
    fail<Unsupported>(
        "a tape or forward mode cannot begin in the backward pass of another; use kernel.grad() in a custom gradient");
  }
  Level level{.calls_outside = calls_.size()};
  if (levels_.empty()) return level;
  if (owner_ != std::this_thread::get_id()) {
    fail<Unsupported>("{} is already open in another thread, and they nest only within one",
                      levels_.back().tape ? "a tape" : "forward mode");
  }
  observers_.tell(&Observer::on_nest);
  settle();
  level.outer = std::make_unique<Lifter>(nesting_, modes_.top(), static_cast<int>(levels_.size()));
  level.cuts = std::make_unique<Cuts>();
  return level;
}

// Its mode has been pushed.
void Session::open_level(Level level) {
  nesting_.cuts.push_back(level.cuts ? level.cuts.get() : &cuts_);
  level.mode = &modes_.top();
  level.cut_mode = &modes_.push<CutMode>(*nesting_.cuts.back(), *device_->space());
  levels_.push_back(std::move(level));
  owner_ = std::this_thread::get_id();
  if (region_ != 0) return;
  region_ = Number::next_serial();
  observers_.tell(&Observer::on_open);
}

Session::Level Session::close_level(bool is_tape) {
  if (levels_.empty() || (levels_.back().tape != nullptr) != is_tape) {
    if (levels_.empty()) fail("no {}", is_tape ? "tape is recording" : "forward mode is open");
    fail("the {} inside must end first", is_tape ? "forward mode" : "tape");
  }
  if (levels_.size() == 1) held_.forget();
  const std::exception_ptr error = try_settling();
  Level level = std::move(levels_.back());
  levels_.pop_back();
  nesting_.cuts.pop_back();
  modes_.remove(*level.cut_mode);
  modes_.remove(*level.mode);
  level.error = error;
  return level;
}

void Session::close_region() {
  if (!levels_.empty() || std::exchange(region_, 0) == 0) return;
  if (nesting_.derivatives.has_tape()) nesting_.derivatives.close_tape();
  held_.forget();
  nesting_.workshop.clear();
  cuts_.clear();
  observers_.tell(&Observer::on_close);
}

void Session::begin_forward_mode(const Field* parameter, bool clear_duals) {
  Level level = begin_level();
  const int duals = nesting_.derivatives.open_forward_mode();
  try {
    this->clear_duals(duals, clear_duals);
  } catch (...) {
    nesting_.derivatives.close_forward_mode();
    throw;
  }
  ForwardMode& mode = modes_.push<ForwardMode>(observers_, *device_->space(), level.outer.get(), duals);
  if (parameter != nullptr) mode.add_parameter(*parameter);
  open_level(std::move(level));
}

void Session::end_forward_mode(std::span<const std::shared_ptr<Field>> results) {
  const Level level = close_level(/*is_tape=*/false);
  nesting_.derivatives.close_forward_mode();
  const ScopeExit finish([&] { close_region(); });
  if (level.error) std::rethrow_exception(level.error);
  for (const std::shared_ptr<Field>& result : results) {
    if (const Cut cut = (level.cuts ? *level.cuts : cuts_).find(*result, Plane::Primal, Box::whole(result->layout())))
      fail<GradientError>("{}", *cut);
  }
}

std::shared_ptr<const Tape> Session::begin_tape(const std::shared_ptr<Field>& loss, TapeOptions options) {
  if (!loss) require_idle();
  Level level = begin_level();
  if (level.outer && options.validate) fail<Unsupported>("a tape inside another mode cannot validate");
  if (loss) {
    close_region();
    if (const int64_t count = loss->layout().cells() * loss->layout().components(); count != 1) {
      fail("the loss, {}, has {} numbers but must be one, such as a field of shape ()", loss->name(), count);
    }
    loss->require(Plane::Gradient);
    if (options.clear_gradients) clear_gradients(/*keeps_seeds=*/true);
    forget_last_tape();
    const Scalar zero;
    store({.field = loss, .plane = Plane::Primal, .cell = 0, .component = 0, .values = {&zero, 1}, .is_literal = true});
  }
  // A training loop may do all its work on tapes, and no page is freed while one is open.
  free_idle_pages();
  options.outer = level.outer.get();
  const auto tape = level.tape = std::make_shared<Tape>(*device_, loss, std::move(options));
  // Deferred tapes that follow one another count as one.
  if (loss || !nesting_.derivatives.has_tape())
    nesting_.derivatives.open_tape(level.outer.get(), /*is_deferred=*/!loss);
  modes_.push<TapeMode>(tape, observers_, level.outer.get());
  open_level(std::move(level));
  return tape;
}

void Session::refuse_cut_gradients(const Level& level) {
  Tape& tape = *level.tape;
  (level.cuts ? *level.cuts : cuts_)
      .for_each([&](const std::shared_ptr<Field>& field, const Box& box, int component, const Cut& cut) {
        if (field->has_gradient() && tape.fields().contains(field)) tape.refuse_gradient(field, box, component, cut);
      });
}

void Session::run_backward(Tape& tape, Lifter* outer, const std::function<void(Launcher&)>& pass) {
  const ThreadCountScope threads(thread_limit());
  const Mode& mode = modes_.push<BackwardMode>(tape, outer);
  const ScopeExit finish([&] { modes_.remove(mode); });
  try {
    pass(outer != nullptr ? static_cast<Launcher&>(*outer) : mode.below());
  } catch (...) {
    // An error of a launch that is still under way came first, and must not be left for the next call.
    device_->catch_up();
    throw;
  }
}

// Whatever modes are open, none differentiates it.
void Session::reverse_alone(Tape& tape, const std::function<void(Launcher&)>& pass) {
  settle();
  nesting_.derivatives.set_aside(true);
  const ScopeExit finish([&, levels = std::make_shared<std::vector<Level>>(std::exchange(levels_, {})),
                          passes = std::exchange(inner_passes_, 0), calls = std::exchange(calls_, {})] {
    levels_ = std::move(*levels);
    inner_passes_ = passes;
    calls_ = calls;
    nesting_.derivatives.set_aside(false);
  });
  run_backward(tape, nullptr, pass);
}

void Session::reverse_inside(Tape& tape, Lifter& outer, const std::set<std::shared_ptr<Field>>& fields) {
  Derivatives& derivatives = nesting_.derivatives;
  derivatives.inner_gradient(*tape.loss(), /*by_hand=*/false);
  // The seeds in cells that the tape never touched stay seeds, for the tape around it.
  std::map<Field*, Field::GradientState> unused;
  for (const auto& [field, history] : tape.histories()) {
    if (!field->has_gradient()) continue;
    derivatives.inner_gradient(*field, /*by_hand=*/false);
    if (field->is_internal()) derivatives.clear_gradient(*field, &outer, /*keeps_seeds=*/false);
    if (field->gradient_state.seeds.empty() || field == tape.loss().get()) continue;
    Field::GradientState& state = unused[field] = field->gradient_state;
    for (const Box& box : history.touched.boxes()) state.use_seeds(box);
  }
  for (const std::shared_ptr<Field>& field : fields) {
    if (!field->gradient_state.computed.empty()) derivatives.state(*field, Plane::Gradient, 0);
  }
  {
    const EarlierGradients earlier(fields, *tape.loss(), &outer);
    observers_.tell(&Observer::on_backward, tape);
    ++inner_passes_;
    const ScopeExit finish([&] { --inner_passes_; });
    run_backward(tape, &outer, [&](Launcher& below) {
      tape.backward(below);
      settle();
    });
  }
  for (auto& [field, state] : unused) field->gradient_state.seeds = std::move(state.seeds);
  outer.check();
}

void Session::end_tape(bool differentiate) {
  const Level level = close_level(/*is_tape=*/true);
  Tape& tape = *level.tape;
  const ScopeExit finish([&] {
    tape.release();
    close_region();
  });
  if (tape.loss()) last_tape_ = level.tape;
  nesting_.derivatives.close_tape();
  if (level.error) std::rethrow_exception(level.error);
  refuse_cut_gradients(level);
  for (const std::shared_ptr<Field>& field : tape.fields()) field->drop_shadow();
  if (!differentiate) return device_->catch_up();
  tape.finish_recording();
  std::set<std::shared_ptr<Field>> fields = tape.fields();
  std::ranges::copy(live_fields(), std::inserter(fields, fields.end()));
  refuse_mixed_seeds(tape);
  if (level.outer) return reverse_inside(tape, *level.outer, fields);
  for (const std::shared_ptr<Field>& field : tape.fields()) {
    if (field->is_internal()) field->clear_gradient();
  }
  {
    const EarlierGradients earlier(fields, *tape.loss(), nullptr);
    observers_.tell(&Observer::on_backward, tape);
    reverse_alone(tape, [&](Launcher& below) { tape.backward(below); });
  }
  device_->wait();
}

std::shared_ptr<DeferredTape> Session::defer_tape() {
  if (levels_.size() > 1) {
    fail<Unsupported>(
        "PyTorch cannot work with what has a derivative while a tape or forward mode is open inside `differentiable`; "
        "move that before or after the `with` block");
  }
  settle();
  const Level level = close_level(/*is_tape=*/true);
  nesting_.derivatives.release_external();
  refuse_cut_gradients(level);
  level.tape->finish_recording();
  return DeferredTape::make(level.tape);
}

void Session::reverse(DeferredTape& deferred, Adjoints& adjoints, NumberAdjoints* numbers) {
  reverse_alone(*deferred.tape(), [&](Launcher& below) { deferred.reverse(below, adjoints, numbers); });
}

}  // namespace pullback::runtime
