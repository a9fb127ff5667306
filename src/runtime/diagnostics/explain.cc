#include "runtime/diagnostics/explain.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "compiler/autodiff/activity.h"
#include "runtime/diagnostics/kinks.h"

namespace pullback::runtime {
namespace {

using compiler::Access;
using compiler::Instruction;
using compiler::Op;

// Why a chain ends, from the most to the least likely to be the user's question.
enum class Cause : uint8_t { NoGradient, Skipped, Returned, CastToInteger, Overwritten, Rounded, Compared };

constexpr size_t kMaxEndings = 5;

class Tracer {
 public:
  Tracer(const Tape& tape, const Field& source) : tape_(tape), source_(source) {
    reach(source, Box::whole(source.layout()), -1);
    std::span<const NumberStep> numbers = tape.number_steps();
    const auto trace_numbers = [&](size_t position) {
      for (; !numbers.empty() && numbers.front().position <= position; numbers = numbers.subspan(1))
        trace(numbers.front());
    };
    for (const Step& step : tape.steps()) {
      trace_numbers(step.number);
      enter(step.launch);
      std::visit([&](const auto& action) { trace(action); }, step.action);
    }
    trace_numbers(tape.steps().size());
    for (const auto& [result, ending] : unused_results_) endings_.emplace(Cause::Returned, ending);
  }

  bool reaches_loss() { return is_reached(*tape_.loss(), Box::whole(tape_.loss()->layout()), 0); }
  /// Those that the source has any part in.
  const std::set<int64_t>& launches() const { return launches_; }
  const std::string& first_read() const { return first_read_; }

  std::string describe_endings() const {
    std::string text;
    size_t count = 0;
    for (const auto& [cause, ending] : endings_) {
      if (count++ < kMaxEndings) text += "\n" + ending;
    }
    return text;
  }

  std::string describe_last_fields() const {
    if (unread_.empty()) return "";
    std::string text = "\nIt gets as far as fields that nothing then carries on to the loss:";
    for (const auto& [name, where] : unread_) text += fmt::format("\n{} is written by {}", name, where);
    return text;
  }

 private:
  void enter(int64_t launch) {
    if (std::exchange(launch_, launch) != launch) reached_locals_.clear();
  }

  bool is_reached(const Field& field, const Box& box, int component) { return cells_[{&field, component}].meets(box); }

  template <class Visit>
  static void for_components(const Field& field, int only, const Visit& visit) {
    for (int component = std::max(only, 0); component < (only < 0 ? field.layout().components() : only + 1);
         ++component) {
      visit(component);
    }
  }

  void reach(const Field& field, const Box& box, int component) {
    for_components(field, component, [&](int each) { cells_[{&field, each}].add(box); });
  }

  // `who` is a name, and `where` its line or nothing.
  void note_read(const Field& field, const std::string& who, const std::string& where) {
    if (first_read_.empty() && &field == &source_) first_read_ = fmt::format("{}:\n{}", who, where);
    unread_.erase(field.name());
  }

  void note_write(const Field& field, const Box& box, int component, const std::string& who, const std::string& where) {
    if (!field.has_gradient()) {
      endings_.emplace(Cause::NoGradient,
                       fmt::format("The chain ends in {}, at {}, a field without a gradient; create it "
                                   "with needs_grad=True:\n{}",
                                   who, field.name(), where));
      return;
    }
    reach(field, box, component);
    if (&field != tape_.loss().get()) unread_[field.name()] = fmt::format("{}:\n{}", who, where);
  }

  void note_overwrite(const Field& field, const Box& box, int component, const std::string& who,
                      const std::string& where) {
    // Its gradient is by the first value that is read, whoever stored that.
    if (&field == &source_ && first_read_.empty() && tape_.retains_grad()) return;
    for_components(field, component, [&](int each) {
      BoxSet& cells = cells_[{&field, each}];
      const size_t before = cells.boxes().size();
      cells.remove_within(box);
      if (cells.boxes().size() == before) return;
      const bool was_wanted =
          unread_.contains(field.name()) || &field == tape_.loss().get() || (&field == &source_ && first_read_.empty());
      if (!was_wanted) return;
      unread_.erase(field.name());
      endings_.emplace(Cause::Overwritten,
                       fmt::format("The chain ends where {} overwrites {} before anything reads it{}{}", who,
                                   field.name(), where.empty() ? "." : ":\n", where));
    });
  }

  void note_dead_end(const Instruction& instruction, const std::string& who, const std::string& where) {
    const auto [cause, what] =
        instruction.op == Op::Cast
            ? std::pair(Cause::CastToInteger, std::string("a cast to integer, which has no derivative"))
        : is_comparison(instruction.op)
            ? std::pair(Cause::Compared, std::string("a comparison, which has no derivative"))
            : std::pair(Cause::Rounded, fmt::format("{}, whose derivative is zero", info(instruction.op).name));
    endings_.emplace(cause, fmt::format("The chain ends in {}, at {}:\n{}", who, what, where));
  }

  void trace(const TaskStep& step) {
    const compiler::Signature& signature = step.program->signature();
    Flows& flows = step.program->code().flows(step.task);
    flows.find_boxes(step.parameters, step.range);
    const std::vector<Access>& accesses = flows.accesses();
    const std::string who = "kernel " + signature.name;
    const auto where = [&](const Instruction& instruction) {
      return signature.positions[instruction.position].to_string();
    };

    // In a loop, a write can reach an earlier load on the next trip.
    std::vector<bool> carries(accesses.size());
    for (bool first_round = true, changed = true; std::exchange(changed, false); first_round = false) {
      for (const Access& access : accesses) {
        const auto [buffer, component, plane] = access.place();
        if (plane != Plane::Primal ||
            (!first_round && access.loops.empty() && !access.writes() && step.range.rank != 0))
          continue;
        const Field* field = step.program->fields()[buffer];
        const Box& box = flows.box_of(access);
        const Instruction& instruction = *access.instruction;
        const bool is_skipped = step.shield == Shield::NoGradient || instruction.immediate == compiler::kPassesGradient;
        if (!instruction.results.empty() &&
            (field != nullptr ? is_reached(*field, box, component) : reached_locals_.contains(buffer))) {
          if (field != nullptr) note_read(*field, who, where(instruction));
          if (is_skipped) {
            endings_.emplace(Cause::Skipped, fmt::format("The chain ends in {}, which runs under no_grad:\n{}", who,
                                                         where(instruction)));
            continue;
          }
          launches_.insert(launch_);
          for (const Instruction* end : flows.dead_ends_of(access)) note_dead_end(*end, who, where(*end));
          for (const int write : flows.derivatives_of(access)) {
            changed = changed || (!carries[write] && !accesses[write].loops.empty());
            carries[write] = true;
          }
        }
        if (!carries[access.number]) {
          if (field != nullptr && first_round && instruction.op == Op::Store && step.shield == Shield::None &&
              !is_skipped && flows.fills_box(access)) {
            note_overwrite(*field, box, component, who, where(instruction));
          }
        } else if (field != nullptr) {
          note_write(*field, box, component, who, where(instruction));
        } else {
          reached_locals_.insert(buffer);
          if (std::ranges::count(signature.results, buffer) == 0) continue;
          unused_results_[{launch_, buffer}] = fmt::format(
              "The chain ends in the return value of {}, which its caller does not hand back with its "
              "derivative:\n{}",
              who, where(instruction));
        }
      }
    }
  }

  void trace(const NumberStep& step) {
    const auto is_reached_number = [&](const Number::Operand& each) { return numbers_.contains(each.number.get()); };
    bool reached = std::ranges::any_of(step.number->operands, is_reached_number);
    if (step.kind == NumberStep::Kind::Argument) {
      enter(step.launch);
      if (numbers_.contains(step.number.get())) reached_locals_.insert(step.part);
      return;
    }
    if (step.kind == NumberStep::Kind::Result) reached = unused_results_.erase({step.launch, step.part}) != 0;
    if (step.kind == NumberStep::Kind::Read) {
      reached = is_reached(*step.field, Box::of_cell(step.field->layout(), step.cell), step.part);
      if (reached) note_read(*step.field, "the host", "");
    }
    if (reached) numbers_.insert(step.number.get());
  }

  void trace(const HostStep& step) {
    if (numbers_.contains(step.number.get())) return note_write(*step.field, step.box, step.component, "the host", "");
    if (!step.passes_gradient) note_overwrite(*step.field, step.box, step.component, "the host", "");
  }

  // A custom gradient is taken to follow the kernels of its call.
  void trace(const PartnerStep& /*step*/) {}

  void trace(const std::shared_ptr<const Operation>& recorded) {
    const Operation& operation = *recorded;
    const std::string where = operation.position.to_string();
    bool carries = false;
    for (const std::shared_ptr<Field>& input : operation.inputs) {
      for_components(*input, -1, [&](int component) {
        if (!is_reached(*input, Box::whole(input->layout()), component)) return;
        carries = true;
        note_read(*input, operation.name, where);
      });
    }
    for (const std::shared_ptr<Field>& output : operation.outputs) {
      (this->*(carries ? &Tracer::note_write : &Tracer::note_overwrite))(*output, Box::whole(output->layout()), -1,
                                                                         operation.name, where);
    }
  }

  const Tape& tape_;
  const Field& source_;
  int64_t launch_ = -1;
  std::map<std::pair<const Field*, int>, BoxSet> cells_;  // Those that the source reaches, by component.
  std::set<int> reached_locals_;
  std::set<const Number*> numbers_;
  std::map<std::pair<int64_t, int>, std::string> unused_results_;  // By launch and buffer.
  std::set<int64_t> launches_;
  std::set<std::pair<Cause, std::string>> endings_;
  std::map<std::string, std::string> unread_;  // Reached fields that nothing has read since, and who wrote them.
  std::string first_read_;
};

std::string describe_gradient(const Field& field, const Tracer& tracer) {
  int64_t nonzero = 0;
  int64_t non_finite = 0;
  for (const double value : field.gradient().numbers()) {
    nonzero += value != 0 ? 1 : 0;
    non_finite += std::isfinite(value) ? 0 : 1;
  }
  if (non_finite != 0) {
    return fmt::format(" {} numbers of its gradient are NaN or infinite; debug=True names the line where that begins.",
                       non_finite);
  }
  if (nonzero != 0) {
    return fmt::format(" {} of the {} numbers of its gradient are not zero.", nonzero,
                       field.layout().cells() * field.layout().components());
  }
  return " Yet its gradient is zero here: a branch was not taken, a min, max or select chose the other side, a factor "
         "is "
         "zero, or the elements that matter were overwritten." +
         tracer.describe_endings();
}

}  // namespace

Explanation explain(Session& session, const Tape& tape, const Field& field) {
  // The tape may know it only by its outline.
  const auto known =
      std::ranges::find(tape.fields(), &field.buffer(), [](const auto& each) { return &each->buffer(); });
  Tracer tracer(tape, known != tape.fields().end() ? **known : field);
  const std::string heading = fmt::format("{} does not reach the loss", field.name());
  if (!field.has_gradient()) {
    const std::string reason = is_float(field.type())
                                   ? "it is a field without a gradient; create it with needs_grad=True"
                                   : "it is an integer field, which has no gradient";
    return {false, fmt::format("{}: {}.{}{}", heading, reason,
                               tracer.first_read().empty() ? "" : " It is first read by ", tracer.first_read())};
  }
  KinkFinder kinks(session.device());
  kinks.look_back(tape, tracer.launches(), session.live_fields());
  if (tracer.reaches_loss()) {
    return {true, fmt::format("{} reaches the loss.{}{}", field.name(),
                              tape.has_gradients() ? describe_gradient(field, tracer) : "", kinks.describe())};
  }
  const std::string endings = tracer.describe_endings() + tracer.describe_last_fields();
  if (!endings.empty()) return {false, heading + "." + endings + kinks.describe()};
  if (tracer.first_read().empty()) return {false, heading + ": nothing on the tape reads it."};
  return {false, heading + ": what is computed from it only feeds itself. It is first read by " + tracer.first_read()};
}

}  // namespace pullback::runtime
