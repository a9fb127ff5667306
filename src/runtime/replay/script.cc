#include "runtime/replay/script.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "compiler/ir/evaluate.h"
#include "core/fail.h"

namespace pullback::runtime {
namespace {

// Otherwise the launch may touch cells outside the ports.
bool have_same_bounds(const Program& program, std::span<const Scalar> recorded, std::span<const Scalar> arguments) {
  std::vector<Scalar> old;
  std::vector<Scalar> parameters;
  program.bind(recorded, 0, old);
  program.bind(arguments, 0, parameters);
  for (size_t i = 0; i < old.size(); ++i) {
    if (!is_float(program.signature().parameters[i]) && old[i].bits != parameters[i].bits) return false;
  }
  return true;
}

class Player {
 public:
  Player(const Script& script, Session& session, const Script::Conditions& conditions, Script::Values& values)
      : script_(script), session_(session), conditions_(conditions), values_(values) {}

  void operator()(const Script::Launch& launch) {
    Session::Repetition repetition = session_.repetition();
    repetition.draws = launch.draws + conditions_.draw_offset;
    session_.set_repetition(repetition);
    if (!launch.extras) return void(session_.launch(launch.program, launch.arguments));

    const Script::Extras& extras = *launch.extras;
    const compiler::Signature& signature = launch.program->signature();
    for (const auto& [field, copy] : std::views::reverse(extras.borrowed)) copy.put_in(*field, field->memory());
    std::vector<Scalar> arguments(launch.arguments.begin(), launch.arguments.end());
    CallNumbers numbers;
    for (const auto& [parameter, slot] : extras.arguments) {
      const auto& [value, number] = values_.at(slot);
      arguments[parameter] = Scalar::of_float(signature.parameters[parameter], value);
      if (number) numbers.arguments.push_back({parameter, number});
    }
    if (conditions_.may_differ && !have_same_bounds(*launch.program, launch.arguments, arguments))
      refuse("a number that sets a loop's bounds or an index in kernel " + signature.name);
    const std::vector<Scalar> results = session_.launch(launch.program, arguments, &numbers);
    numbers.results.resize(results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      if (i < extras.results.size() && extras.results[i] != Script::kNoSlot) {
        const Type type = signature.buffers[signature.results[i]].type;
        values_[extras.results[i]] = {results[i].as_double(type), numbers.results[i]};
      } else if (conditions_.may_differ && results[i].bits != extras.seen[i].bits) {
        refuse("the result of kernel " + signature.name);
      }
    }
  }

  void operator()(const Script::Read& read) {
    const Field& field = *read.field;
    if (read.cell == kAllCells) {
      session_.note_copy(read.field, Plane::Primal, read.component);
      const Region cells = field.region(Box::whole(field.layout()));
      if (conditions_.may_differ && field.space().differs(cells, Counterpart::packed(read.all_seen.data())))
        refuse("a copy of " + field.name());
      return;
    }
    NumberPointer number;
    const Scalar value = session_.read(read.field, Plane::Primal, read.cell, read.component, &number);
    if (read.slot != Script::kNoSlot) {
      values_[read.slot] = {value.as_double(field.type()), std::move(number)};
    } else if (conditions_.may_differ && value.bits != read.seen.bits) {
      refuse("an element of " + field.name());
    }
  }

  void operator()(const Script::Write& write) {
    HostWrite again{.field = write.field,
                    .plane = Plane::Primal,
                    .cell = write.cell,
                    .component = write.component,
                    .values = write.values,
                    .is_literal = write.is_literal};
    if (write.values.empty() && write.is_on_host) again.array = write.array.data();
    if (write.values.empty() && !write.is_on_host) again.dense = &write.array;
    Scalar stored;
    if (write.slot != Script::kNoSlot) {
      const auto& [value, number] = values_.at(write.slot);
      stored = Scalar::of_float(write.field->type(), value);
      again.values = {&stored, 1};
      again.number = number;
    }
    session_.write(again);
  }

  void operator()(const Script::Arithmetic& arithmetic) {
    std::array<Number::Operand, 2> operands;
    for (size_t i = 0; i < operands.size(); ++i) {
      const auto& [slot, constant] = arithmetic.operands.at(i);
      const Script::Value known = slot == Script::kNoSlot ? Script::Value{constant} : values_.at(slot);
      operands.at(i) = {known.number, known.value};
    }
    const auto scalar = [&](size_t i) { return Scalar::of_float(Type::F64, operands.at(i).value); };
    const double value = evaluate(arithmetic.op, Type::F64, scalar(0), scalar(1)).as_double(Type::F64);
    values_[arithmetic.slot] = {value, derive(arithmetic.op, value, operands)};
  }

  void operator()(const Script::Look& look) const {
    // Python's arithmetic and ours may differ in the last place.
    constexpr double kSlack = 1e-14;
    if (conditions_.may_differ && std::abs(values_.at(look.slot).value - look.seen) > kSlack * std::abs(look.seen))
      refuse("the value of a number from a kernel");
  }

  void operator()(const std::unique_ptr<Script::Call>& call) {
    in_call_ = call->cuts_tangents || conditions_.has_tape;
    if (in_call_) session_.begin_custom_call(call->call);
  }

  void operator()(const Script::Return& /*end*/) { end_call(true); }
  void operator()(const std::unique_ptr<Operation>& operation) { session_.run(*operation); }

  void operator()(const Script::Corrected& end) {
    for (int order = session_.depth(); order > 1; --order) {
      for (size_t k = end.first_action; !std::holds_alternative<Script::Corrected>(script_.actions[k]); ++k)
        std::visit(*this, script_.actions[k]);
    }
  }

  void end_call(bool succeeded) {
    if (std::exchange(in_call_, false)) session_.end_custom_call(succeeded);
  }

 private:
  [[noreturn]] static void refuse(const std::string& what) {
    fail<Unsupported>(
        "Python looked at {}, which now has another value. Under vmap and in a traced graph, the Python of a "
        "differentiable function runs once, so it cannot depend on the data; do that part in a kernel or with tensors",
        what);
  }

  const Script& script_;
  Session& session_;
  const Script::Conditions& conditions_;
  Script::Values& values_;
  bool in_call_ = false;
};

}  // namespace

void Script::play(Session& session, const Conditions& conditions, Values& values) const {
  Player player(*this, session, conditions, values);
  try {
    for (const Action& action : actions) std::visit(player, action);
  } catch (...) {
    player.end_call(false);
    throw;
  }
}

}  // namespace pullback::runtime
