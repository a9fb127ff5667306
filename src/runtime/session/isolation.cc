#include "runtime/session/isolation.h"

#include "core/fail.h"

namespace pullback::runtime {
namespace {

constexpr int kMaxBlindReads = 4096;

int host_threads(Device& device) {
  return device.space()->is_host ? static_cast<int>(device.most_threads()) : threads_here();
}

class SkippingMode final : public Mode {
 public:
  void launch(const KernelCall& call) override {
    if (!call.program->signature().results.empty()) count_read();
  }
  void run(Runnable& /*runnable*/, const Launch& /*launch*/) override {}
  void operate(Operation /*operation*/) override {}
  void track(const HostRead& read, Number& number) override {
    count_read();
    below().track(read, number);
  }

 private:
  void count_read() {
    if (++reads_ > kMaxBlindReads) fail<Unsupported>("the program may be waiting for kernels that are being skipped");
  }

  int reads_ = 0;
};

}  // namespace

Isolation::Isolation(Session& session, const IsolationOptions& options)
    : session_(session), threads_(host_threads(session.device())), repetition_(session.repetition()) {
  if (session.region() != 0 || session.in_custom_call()) {
    fail<Unsupported>(
        "this call puts all fields back at its end, so it cannot be made inside a tape, forward mode, a custom "
        "gradient or a differentiable function, even by another thread");
  }
  const std::vector<std::shared_ptr<Field>> fields = session.live_fields();
  values_ = Moment::make(fields);
  for (const std::shared_ptr<Field>& field : fields) {
    const Field::GradientState& state = fields_.emplace_back(field, field->gradient_state).second;
    if (!field->has_gradient()) continue;
    for (const Box& box : state.computed.boxes()) gradients_.save(field->gradient(), box);
    for (const Box& box : state.seeds) gradients_.save(field->gradient(), box);
  }
  if (options.skips_kernels) skipping_ = &session.push_mode<SkippingMode>();
  session.set_repetition({.draws = options.draws.value_or(repetition_.draws),
                          .deterministic = repetition_.deterministic || options.deterministic,
                          .muted = repetition_.muted || options.muted});
}

Isolation::~Isolation() {
  if (skipping_ != nullptr) session_.remove_mode(*skipping_);
  session_.set_repetition(repetition_);
  values_->restore();
  for (auto& [field, state] : fields_) {
    field->clear_gradient();
    field->gradient_state = std::move(state);
  }
  gradients_.restore();
}

}  // namespace pullback::runtime
