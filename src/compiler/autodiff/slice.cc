#include "compiler/autodiff/slice.h"

#include <algorithm>
#include <functional>

#include "compiler/autodiff/rules.h"
#include "compiler/library/marks.h"

namespace pullback::compiler {
namespace {

using namespace library;

// The two sides of a graft are one number, worked out in two ways, if they differ by less than this part.
constexpr double kSameButForRounding = 1e-5;

// Choices come from the task's own values, the *originals*. Those that a loop makes are gone after each trip, so inside
// a loop they are worked out again beside the samples.
class Copier {
 public:
  Copier(Emitter& emitter, const Downstream& downstream, const ValueMap<Variable>& holders, bool has_noise)
      : emitter_(emitter), downstream_(downstream), holders_(holders), has_noise_(has_noise) {}

  void define(Value value, Sample sample) { samples_[value.id] = sample; }
  // For an entry of a matrix, which must move with its factors if `U' A V` is to stay diagonal.
  void shift(Value value, Number amount) {
    if (!downstream_.is_constant(value)) shifts_.try_emplace(value.id, amount);
  }
  void nudge(int32_t id, double part) { nudges_[id] = part; }

  Sample sample(Value value) {
    if (downstream_.contains(value)) return samples_.at(value.id);
    Number number = original(value).as(Type::F64);
    if (const auto part = nudges_.find(value.id); part != nudges_.end())
      number = number + select(equal(number, 0), 1, number) * part->second;
    const auto shift = shifts_.find(value.id);
    if (shift == shifts_.end()) return {number, has_noise_ ? number.like(0) : Number{}};
    return {number + shift->second, has_noise_ ? abs(number) + abs(shift->second) : Number{}};
  }

  void copy(const Instruction& instruction) {
    const bool is_sampled = downstream_.has_result_of(instruction);
    if (instruction.op == Op::Factor || instruction.results.empty() || (!is_sampled && loops_ == 0)) return;
    emitter_.set_position(instruction.position);
    if (instruction.op == Op::If) return copy_branch(instruction);
    if (instruction.op == Op::Loop) return copy_loop(instruction);
    if (loops_ != 0) {
      Instruction again = instruction;
      for (Value& operand : again.operands) operand = original(operand).value;
      originals_[instruction.result().id] = emitter_.emit(instruction.result().type, std::move(again));
    }
    if (is_sampled) define(instruction.result(), compute(instruction));
  }

 private:
  // What a branch or a loop hands on for one of its results.
  struct Carrier {
    Variable original;
    Variable value;
    Variable noise;
  };

  Number original(Value value) {
    if (const auto found = originals_.find(value.id); found != originals_.end()) {
      value = found->second;
    } else if (holders_.at(value).id >= 0) {
      value = emitter_.get(holders_.at(value));
    }
    const Number number{&emitter_, value};
    return has_noise_ && is_float(value.type) ? detach(number) : number;
  }

  Sample choose(Number condition, Sample a, Sample b) const {
    return {select(condition, a.value, b.value), has_noise_ ? select(condition, a.noise, b.noise) : Number{}};
  }

  Sample compute(const Instruction& instruction) {
    const Value a = instruction.operands.front();
    const Value b = instruction.operands.back();
    switch (instruction.op) {
      case Op::Cast:
      case Op::ToHalf: return sample(a);
      case Op::Select: return choose(original(a), sample(instruction.operands[1]), sample(b));
      case Op::Min: return choose(original(a) < original(b), sample(a), sample(b));
      case Op::Max: return choose(original(b) < original(a), sample(a), sample(b));
      case Op::Abs: {
        const auto [value, noise] = sample(a);
        return {select(equal(original(a), 0), 0, select(original(a) < 0, -value, value)), noise};
      }
      case Op::Graft: return compute_graft(a, b);
      default: return compute_smooth(instruction);
    }
  }

  // The function whose derivatives the graft stands for.
  Sample compute_graft(Value a, Value b) {
    const Sample base = sample(a);
    const Sample source = sample(b);
    const Number at_first = detach(original(b)).as(Type::F64);
    Number value = base.value + (source.value - at_first);
    if (!downstream_.contains(a)) {
      // Rounding would set the functions of tied values apart.
      const Number offset = base.value - at_first;
      const Number is_rounding = abs(offset) <= kSameButForRounding * abs(at_first);
      value = source.value + (offset - select(is_rounding, detach(offset), 0));
    }
    return {value, has_noise_ ? base.noise + source.noise + abs(value) : Number{}};
  }

  Sample compute_smooth(const Instruction& instruction) {
    std::vector<Sample> inputs;
    Instruction wide{.op = instruction.op};
    for (const Value operand : instruction.operands)
      wide.operands.push_back(inputs.emplace_back(sample(operand)).value.value);
    const Number value{&emitter_, emitter_.emit(Type::F64, std::move(wide))};
    if (!has_noise_) return {value};
    Number noise = abs(value);
    Site site{.is_forward = true,
              .input = [&](size_t i) { return Term{&emitter_, inputs[i].value.value}; },
              .output = [&] { return Term{&emitter_, value.value}; }};
    for (site.operand = 0; site.operand < inputs.size(); ++site.operand) {
      const Value operand = instruction.operands[site.operand];
      if (!downstream_.contains(operand) && !shifts_.contains(operand.id)) continue;
      site.seed = {&emitter_, inputs[site.operand].noise.value};
      noise = noise + abs(value.with(find_rule(instruction.op)->apply(site).value));
    }
    // All that is left if both factors have cancelled to zero.
    if (instruction.op == Op::Mul &&
        std::ranges::all_of(instruction.operands, [&](Value each) { return downstream_.contains(each); }))
      noise = noise + inputs[0].noise * epsilon_of(Type::F64) * inputs[1].noise;
    return {value, noise};
  }

  std::vector<Carrier> make_carriers(const Instruction& owner) {
    std::vector<Carrier> carriers(owner.results.size());
    for (size_t i = 0; i < carriers.size(); ++i) {
      if (loops_ != 0) carriers[i].original = emitter_.new_variable(owner.results[i].type);
      if (!downstream_.contains(owner.results[i])) continue;
      carriers[i].value = emitter_.new_variable(Type::F64);
      if (has_noise_) carriers[i].noise = emitter_.new_variable(Type::F64);
    }
    return carriers;
  }

  void put(std::span<const Carrier> carriers, std::span<const Value> values) {
    for (size_t i = 0; i < carriers.size(); ++i) {
      const Carrier& carrier = carriers[i];
      if (carrier.original.id >= 0) emitter_.set(carrier.original, original(values[i]).value);
      if (carrier.value.id >= 0) emitter_.set(carrier.value, sample(values[i]).value.value);
      if (carrier.noise.id >= 0) emitter_.set(carrier.noise, sample(values[i]).noise.value);
    }
  }

  void take(std::span<const Carrier> carriers, std::span<const Value> values) {
    const auto read = [&](Variable variable) {
      return Number{&emitter_, variable.id >= 0 ? emitter_.get(variable) : Value{}};
    };
    for (size_t i = 0; i < carriers.size(); ++i) {
      const Carrier& carrier = carriers[i];
      if (carrier.original.id >= 0) originals_[values[i].id] = emitter_.get(carrier.original);
      if (carrier.value.id >= 0) define(values[i], {read(carrier.value), read(carrier.noise)});
    }
  }

  void copy_branch(const Instruction& branch) {
    const std::vector<Carrier> carriers = make_carriers(branch);
    const auto copy_arm = [&](const Block& arm) {
      return emitter_.region([&] {
        for (const Instruction& instruction : arm.instructions) copy(instruction);
        put(carriers, arm.yields);
      });
    };
    const Value condition = original(branch.operands[0]).value;
    Block then_block = copy_arm(branch.regions[0]);
    emitter_.branch(condition, std::move(then_block), copy_arm(branch.regions[1]));
    take(carriers, branch.results);
  }

  void copy_loop(const Instruction& loop) {
    const Block& body = loop.regions[0];
    ++loops_;
    const std::vector<Carrier> carriers = make_carriers(loop);
    put(carriers, loop.initial());
    const Value begin = original(loop.operands[0]).value;
    const Value end = original(loop.operands[1]).value;
    Block trip = emitter_.region([&] {
      const Value index = originals_[body.arguments[0].id] = emitter_.task().new_value(begin.type);
      take(carriers, std::span(body.arguments).subspan(1));
      for (const Instruction& instruction : body.instructions) copy(instruction);
      put(carriers, std::span(body.yields).subspan(1));
      const Value go_on = original(body.yields[0]).value;
      emitter_.block().arguments = {index};
      emitter_.block().yields = {go_on};
    });
    emitter_.loop(begin, end, std::move(trip), loop.descending);
    take(carriers, loop.results);
    --loops_;
  }

  Emitter& emitter_;
  const Downstream& downstream_;
  const ValueMap<Variable>& holders_;
  bool has_noise_;
  int loops_ = 0;
  std::unordered_map<int32_t, Sample> samples_;
  std::unordered_map<int32_t, Number> shifts_;
  std::unordered_map<int32_t, double> nudges_;
  std::unordered_map<int32_t, Value> originals_;
};

}  // namespace

Slice::Slice(const Downstream& downstream, const ValueMap<Variable>& holders, const ValueMap<bool>& varied,
             std::vector<Value> outlets)
    : downstream_(downstream), holders_(holders), outlets_(std::move(outlets)) {
  std::unordered_set<const Instruction*> seen;
  std::vector<Value> pending = outlets_;
  const std::function<void(const Instruction&)> include = [&](const Instruction& instruction) {
    seen.insert(&instruction);
    if (instruction.op == Op::Factor) {
      factors_.push_back(&instruction);
      if (std::ranges::count(marks_, instruction.operands[1]) == 0) marks_.push_back(instruction.operands[1]);
      return;
    }
    std::ranges::copy(instruction.operands, std::back_inserter(pending));
    for (const Block& region : instruction.regions) {
      std::ranges::copy(region.yields, std::back_inserter(pending));
      for (const Instruction& inner : region.instructions) {
        if (downstream.has_result_of(inner) || (!inner.regions.empty() && !downstream.is_sealed(inner))) include(inner);
      }
    }
  };
  while (!pending.empty()) {
    const Value value = pending.back();
    pending.pop_back();
    if (!downstream.contains(value) && varied.at(value)) other_inputs_.insert(value.id);
    if (!downstream.contains(value) || seen.contains(&downstream.definition(value))) continue;
    include(*instructions_.emplace_back(&downstream.definition(value)));
  }
  for (const Value mark : marks_) {
    const Instruction& definition = downstream.definition(mark);
    for (size_t k = 0; k < count_entries(definition); ++k) other_inputs_.erase(definition.operands[k].id);
  }
  std::ranges::sort(instructions_, {}, [&](const Instruction* each) { return downstream.place_of(*each); });
}

std::vector<Sample> Slice::evaluate(Emitter& emitter, std::span<const StandIn> stand_ins, double nudge) const {
  const int32_t position = emitter.position();
  Copier copier(emitter, downstream_, holders_, static_cast<bool>(stand_ins.front().results.front().noise.value));
  for (const Instruction* factor : factors_) {
    const auto mark = std::ranges::find(marks_, factor->operands[1]) - marks_.begin();
    copier.define(factor->result(), stand_ins[mark].results[factor->immediate]);
  }
  for (size_t mark = 0; mark < marks_.size(); ++mark) {
    const Numbers& shifts = stand_ins[mark].shift.entries;
    for (size_t k = 0; k < shifts.size(); ++k)
      copier.shift(downstream_.definition(marks_[mark]).operands[k], shifts[k]);
  }
  if (nudge != 0) {
    for (size_t k = 0; const int32_t input : other_inputs_) copier.nudge(input, nudge * unlikely_weight(k++));
  }
  for (const Instruction* instruction : instructions_) copier.copy(*instruction);
  emitter.set_position(position);
  std::vector<Sample> samples;
  samples.reserve(outlets_.size());
  for (const Value outlet : outlets_) samples.push_back(copier.sample(outlet));
  return samples;
}

}  // namespace pullback::compiler
