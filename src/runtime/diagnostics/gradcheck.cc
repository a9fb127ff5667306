// Move the inputs along a direction. Before any launch, the rate at which the fields then change, dotted with their
// gradients at that point, is the derivative of the loss: the same number all along the tape if every launch is
// differentiated rightly. Before the first launch it is what the tape says, and after the last it is the finite
// difference. Where those two differ, bisection finds the launch at which the number jumps.
#include "runtime/diagnostics/gradcheck.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "compiler/sparse/node.h"
#include "core/fail.h"
#include "core/scope_exit.h"
#include "runtime/diagnostics/kinks.h"

namespace pullback::runtime {
namespace {

// A field up to this size is checked number by number, and a larger one along a few random directions.
constexpr int64_t kMaxSingleNumbers = 24;
constexpr int kRandomDirections = 3;

using Numbers = std::vector<double>;  // By element of a plane.
using State = std::map<Field*, Numbers>;

struct Direction {
  Field* field;
  Numbers along;
  std::string label;
};

std::string name_element(const Field& field, int64_t cell, int component) {
  if (field.pages) return "an element of " + field.name();
  const compiler::Layout& layout = field.layout();
  const Box box = Box::of_cell(layout, cell);
  std::vector<int64_t> indices;
  for (const compiler::Layout::Axis& axis : layout.axes())
    indices.push_back(int64_t{box.sides[indices.size()].begin} + axis.first);
  return fmt::format("{}{}{}", field.name(), indices.empty() ? "" : fmt::format("{}", indices),
                     layout.components() > 1 ? fmt::format(", component {}", component) : "");
}

std::vector<Direction> directions_for(Field& field) {
  const compiler::Layout& layout = field.layout();
  const bool singly = layout.cells() * layout.components() <= kMaxSingleNumbers;
  std::vector<Direction> directions;
  if (!singly)
    directions.assign(kRandomDirections,
                      {&field, Numbers(layout.elements()), field.name() + " along a random direction"});
  std::minstd_rand random;  // The same directions on every run.
  for (int component = 0; component < layout.components(); ++component) {
    for (int64_t cell = field.pages ? compiler::kFirstSlot * layout.axes()[0].stride : 0; cell < layout.cells();
         ++cell) {
      const int64_t element = component * layout.plane() + cell;
      if (singly) {
        directions.push_back({&field, Numbers(layout.elements()), name_element(field, cell, component)});
        directions.back().along[element] = 1;
        continue;
      }
      for (Direction& direction : directions)
        direction.along[element] = std::uniform_real_distribution(-1.0, 1.0)(random);
    }
  }
  return directions;
}

// Looks for kinks in each launch that would be differentiated.
class KinkMode final : public Mode {
 public:
  explicit KinkMode(KinkFinder& finder) : finder_(finder) {}

  void launch(const KernelCall& call) override {
    if (call.shield == Shield::None) finder_.look_ahead(*call.program, call.parameters);
    below().launch(call);
  }

 private:
  KinkFinder& finder_;
};

// What suits the narrowest type that has a gradient.
struct Precision {
  double rounding;
  double step;
  double tolerance;
};

Precision precision_of(Type type) {
  if (type == Type::F16) return {0x1p-10, 0.1, 0.1};
  if (type == Type::F32) return {std::numeric_limits<float>::epsilon(), 4e-3, 1e-2};
  return {std::numeric_limits<double>::epsilon(), 1e-6, 1e-5};
}

class Checker final : Observer {
 public:
  Checker(Session& session, const std::function<void()>& compute, std::shared_ptr<Field> loss,
          const GradcheckOptions& options)
      : Observer(session.observers()),
        session_(session),
        compute_(compute),
        loss_(std::move(loss)),
        options_(options),
        before_(session.repetition()) {
    for (std::shared_ptr<Field>& field : session.live_fields()) {
      field->prepare_to_change();
      initial_.save(*field, Box::whole(field->layout()));
      if (field->has_gradient()) {
        narrowest_ = std::min(narrowest_, field->type());
        gradients_.save(field->gradient(), Box::whole(field->layout()));
        gradient_states_.emplace_back(field.get(), field->gradient_state);
      }
      fields_.push_back(std::move(field));
    }
  }

  void put_back() {
    restore_fields();
    gradients_.restore();
    for (const auto& [field, state] : gradient_states_) field->gradient_state = state;
    session_.set_repetition(before_);
  }

  void check() {
    const State gradients = run_on_tape(std::nullopt);
    std::vector<std::shared_ptr<Field>> inputs = options_.inputs;
    if (inputs.empty()) {
      std::ranges::copy_if(fields_, std::back_inserter(inputs),
                           [&](const auto& field) { return field->has_gradient() && field != loss_; });
    }
    if (inputs.empty()) fail("gradcheck: no field but the loss has a gradient; create the inputs with needs_grad=True");
    for (const std::shared_ptr<Field>& input : inputs) {
      input->require(Plane::Gradient);
      for (const Direction& direction : directions_for(*input)) check(direction, gradients.at(input.get()));
    }
    if (!saw_a_derivative_ && !options_.accept_constant_loss) {
      fail<GradientError>(
          "gradcheck: the loss does not change with any input, so nothing was checked. Set the inputs before calling "
          "gradcheck, not in the function that it calls.");
    }
  }

 private:
  using BeforeStep = std::function<void(const std::string& name, const compiler::SourcePosition&)>;

  struct Estimate {
    double value;
    double noise;  // What rounding alone could contribute.
  };

  bool agree(double expected, Estimate estimate) const {
    const double tolerance = options_.tolerance.value_or(precision_of(narrowest_).tolerance);
    const double error = std::abs(expected - estimate.value);
    return std::isfinite(error) &&
           error <= tolerance * std::max(std::abs(expected), std::abs(estimate.value)) + estimate.noise;
  }

  void restore_fields() {
    initial_.restore();
    std::exchange(borrowed_, {}).restore();
    borrowed_fields_.clear();
  }

  void on_launch(const std::shared_ptr<Program>& program, std::span<const Scalar> /*arguments*/,
                 bool is_step) override {
    save_borrowed(*program);
    const compiler::Signature& signature = program->signature();
    if (is_step)
      before_step_("kernel " + signature.name,
                   signature.positions[std::min<size_t>(1, signature.positions.size() - 1)]);
  }
  void on_hand_reverse(const Program& program) override { save_borrowed(program); }
  void on_operation(const Operation& operation) override {
    if (session_.takes_steps()) before_step_(operation.name, operation.position);
  }
  void on_call(const CustomCall& call) override { before_step_(call.name, call.position); }

  // Borrowed memory becomes known only when a kernel is about to use it.
  void save_borrowed(const Program& program) {
    const auto save = [&](const std::shared_ptr<Field>& field, Plane plane) {
      Field& array = *field->find(plane);
      if (field->is_external() && borrowed_fields_.try_emplace({array.data(), array.bytes()}, field).second)
        borrowed_.save(array, Box::whole(field->layout()));
    };
    for (const int buffer : program.code().written_buffers()) save(program.field(buffer), Plane::Primal);
    for (int buffer = 0; buffer < std::ssize(program.fields()); ++buffer) {
      if (program.field(buffer) && program.field(buffer)->has_gradient()) save(program.field(buffer), Plane::Gradient);
    }
  }

  State read_state(Plane plane) const {
    State state;
    for (const std::shared_ptr<Field>& field : fields_) {
      if (field->has_gradient()) state[field.get()] = field->find(plane)->numbers();
    }
    return state;
  }

  void restart(BeforeStep before_step) {
    restore_fields();
    before_step_ = std::move(before_step);
    session_.set_repetition({.draws = before_.draws, .deterministic = true, .muted = true});
  }

  // The gradients just before a launch, or on entry.
  State run_on_tape(std::optional<int64_t> launch) {
    launches_.clear();
    restart([&](const std::string& name, const compiler::SourcePosition& position) {
      launches_.emplace_back(name, position);
    });
    State state;
    const auto watch = [&](int64_t reversed) {
      if (reversed == launch) state = read_state(Plane::Gradient);
    };
    for (const std::shared_ptr<Field>& field : fields_) field->clear_gradient();
    session_.begin_tape(loss_, {.retain_grad = false, .host_writes_inputs = false, .after_reversing = watch});
    try {
      compute_();
    } catch (...) {
      session_.end_tape(/*differentiate=*/false);
      throw;
    }
    session_.end_tape();
    return launch ? state : read_state(Plane::Gradient);
  }

  // The fields just before a launch; past the last one, the loss alone.
  State run_moved(const Direction& direction, double distance, int64_t launch) {
    State state;
    int64_t count = 0;
    restart([&](const std::string&, const compiler::SourcePosition&) {
      if (count++ == launch) state = read_state(Plane::Primal);
    });
    Field& field = *direction.field;
    const Numbers start = field.numbers();
    std::vector<std::byte> moved(field.bytes());
    // The pool of a sparse field may have grown.
    for (size_t i = 0; i < start.size(); ++i) {
      Scalar::of_float(field.type(), start[i] + (i < direction.along.size() ? distance * direction.along[i] : 0))
          .write(field.type(), &moved[i * size_of(field.type())]);
    }
    field.space().upload(field.whole(), moved.data());
    loss_->write(0, 0, {});
    compute_();
    if (state.empty()) state[loss_.get()] = loss_->numbers();
    return state;
  }

  Estimate differentiate(const Direction& direction, double step, int64_t launch, const State& gradients) {
    const State ahead = run_moved(direction, step, launch);
    const State behind = run_moved(direction, -step, launch);
    const double precision = precision_of(narrowest_).rounding;
    Estimate estimate{0, 0};
    for (const auto& [field, high] : ahead) {
      if (!behind.contains(field) || !gradients.contains(field)) continue;
      const Numbers& low = behind.at(field);
      const Numbers& gradient = gradients.at(field);
      for (size_t i = 0; i < std::min({high.size(), low.size(), gradient.size()}); ++i) {
        if (gradient[i] == 0) continue;
        estimate.value += gradient[i] * (high[i] - low[i]) / (2 * step);
        estimate.noise += precision * std::abs(gradient[i] * high[i]) / step;
      }
    }
    return estimate;
  }

  double step_for(const Field& input) const {
    initial_.restore();
    double squares = 0;
    for (const double value : input.numbers()) squares += value * value;
    const double size = std::sqrt(squares / static_cast<double>(input.layout().elements()));
    return options_.step.value_or(precision_of(narrowest_).step) * (size > 0 && std::isfinite(size) ? size : 1);
  }

  void check(const Direction& direction, const Numbers& gradient) {
    double claimed = 0;
    for (size_t i = 0; i < gradient.size(); ++i)
      claimed += direction.along[i] == 0 ? 0 : gradient[i] * direction.along[i];
    const double step = step_for(*direction.field);
    const State of_loss = {{loss_.get(), {1}}};
    const auto at_end = [&](double length) {
      return differentiate(direction, length, std::numeric_limits<int64_t>::max(), of_loss);
    };
    const Estimate measured = at_end(step);
    saw_a_derivative_ = saw_a_derivative_ || claimed != 0 || measured.value != 0;
    if (agree(claimed, measured)) return;
    // Curvature or a kink nearby spoils one step, and rounding in a long sum another. A wrong gradient fails with all.
    for (const double other : {step / 8, step * 8}) {
      if (!options_.step && agree(claimed, {at_end(other).value, measured.noise})) return;
    }
    const std::string culprit = blame(direction, step, claimed);
    fail<GradientError>("gradcheck: by {}, the tape gives {:.8g} but finite differences give {:.8g}. {}{}",
                        direction.label, claimed, measured.value, culprit, describe_kinks(direction));
  }

  std::string describe_kinks(const Direction& direction) {
    KinkFinder finder(session_.device());
    const Mode& mode = session_.push_mode<KinkMode>(finder);
    const ScopeExit remove([&] { session_.remove_mode(mode); });
    run_moved(direction, 0, std::numeric_limits<int64_t>::max());
    return finder.describe();
  }

  std::string blame(const Direction& direction, double step, double claimed) {
    const auto count = std::ssize(launches_);
    // Before launch `good` the number is still the tape's; before launch `bad` it is not.
    int64_t good = -1;
    int64_t bad = count;
    while (bad - good > 1) {
      const int64_t middle = (good + bad) / 2;
      const Estimate estimate = differentiate(direction, step, middle, run_on_tape(middle));
      (agree(claimed, estimate) || (!std::isfinite(claimed) && !std::isfinite(estimate.value)) ? good : bad) = middle;
    }
    if (good < 0)
      return "They disagree before the first launch, so the host computes with the input outside any kernel.";
    const auto& [name, position] = launches_[good];
    return fmt::format(
        "The first launch that disagrees is number {} of {}, {}. Look there for a value that came through a field "
        "without a gradient, a return value or the host; for a kink, a jump or a singular point; or for a race.\n{}",
        good + 1, count, name, position.to_string());
  }

  Session& session_;
  const std::function<void()>& compute_;
  std::shared_ptr<Field> loss_;
  const GradcheckOptions& options_;
  Session::Repetition before_;
  std::vector<std::shared_ptr<Field>> fields_;
  BeforeStep before_step_;
  Snapshot initial_;
  Snapshot gradients_;
  Snapshot borrowed_;
  std::map<std::pair<std::byte*, size_t>, std::shared_ptr<Field>> borrowed_fields_;
  Type narrowest_ = Type::F64;
  bool saw_a_derivative_ = false;
  std::vector<std::pair<Field*, Field::GradientState>> gradient_states_;
  std::vector<std::pair<std::string, compiler::SourcePosition>> launches_;
};

}  // namespace

void gradcheck(Session& session, const std::function<void()>& compute, const std::shared_ptr<Field>& loss,
               const GradcheckOptions& options) {
  for (const auto& [name, value] : {std::pair("step", options.step), std::pair("tolerance", options.tolerance)}) {
    if (value && (std::isnan(*value) || *value <= 0 || *value >= 1))
      fail("gradcheck: {} is {} but must be between 0 and 1", name, *value);
  }
  session.require_idle();
  Checker checker(session, compute, loss, options);
  const ScopeExit put_back([&] { checker.put_back(); });
  checker.check();
}

}  // namespace pullback::runtime
