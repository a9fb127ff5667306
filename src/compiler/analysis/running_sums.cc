#include "compiler/analysis/running_sums.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <unordered_map>

#include "compiler/analysis/cost.h"

namespace pullback::compiler {
namespace {

// So many trips, those of inner loops included, cost a sum at most a few units in its sixth digit.
constexpr double kTripsPerPeriod = 256;
// An inner loop of unknown length looks after its own sums if it is long.
constexpr double kUnknownTrips = 16;

// Follows each carried `F32` through the body of one loop.
class Follower {
 public:
  struct Sum {
    bool is_observed = false;
    double inner_trips = 1;
    /// Each with the bit that, in its `immediate`, pins it for this loop.
    std::vector<std::pair<Value, uint64_t>> additions;
  };

  Follower(const Instruction& loop, const ValueMap<const Instruction*>& definitions)
      : sums(loop.results.size()), definitions_(definitions) {
    const Block& body = loop.regions[0];
    for (size_t i = 0; i < sums.size(); ++i) {
      if (loop.results[i].type == Type::F32) owners_[body.arguments[i + 1].id] = i;
    }
    if (owners_.empty()) return;
    visit(body, 1, 1);
    for (size_t i = 0; i < sums.size(); ++i) join(body.arguments[i + 1], body.yields[i + 1]);
  }

  std::vector<Sum> sums;

 private:
  using Owner = std::optional<size_t>;

  Owner owner_of(Value value) const {
    const auto found = owners_.find(value.id);
    return found != owners_.end() ? Owner(found->second) : std::nullopt;
  }

  void observe(Value value) {
    if (const Owner owner = owner_of(value)) sums[*owner].is_observed = true;
  }

  void define(Value value, Owner owner) {
    if (owner) owners_[value.id] = *owner;
  }

  bool is_undefined(Value value) const {
    return definitions_.at(value) != nullptr && definitions_.at(value)->op == Op::Undef;
  }

  // Of a value that is either of the two.
  Owner join(Value a, Value b) {
    if (owner_of(a) == owner_of(b) || is_undefined(b)) return owner_of(a);
    if (is_undefined(a)) return owner_of(b);
    observe(a);
    observe(b);
    return owner_of(a) ? owner_of(a) : owner_of(b);
  }

  void visit(const Block& block, double trips, uint64_t pin) {
    for (const Instruction& instruction : block.instructions) {
      const std::vector<Value>& operands = instruction.operands;
      if (instruction.op == Op::Add || instruction.op == Op::Sub) {
        visit_addition(instruction, trips, pin);
      } else if (instruction.op == Op::Select) {
        define(instruction.result(), join(operands[1], operands[2]));
      } else if (instruction.op == Op::If) {
        for (const Block& arm : instruction.regions) visit(arm, trips, pin);
        for (size_t i = 0; i < instruction.results.size(); ++i)
          define(instruction.results[i], join(instruction.regions[0].yields[i], instruction.regions[1].yields[i]));
      } else if (instruction.op == Op::Loop) {
        visit_loop(instruction, trips, pin);
      } else {
        for (const Value operand : operands) observe(operand);
      }
    }
  }

  void visit_addition(const Instruction& addition, double trips, uint64_t pin) {
    const Owner first = owner_of(addition.operands[0]);
    const Owner second = owner_of(addition.operands[1]);
    if (second && (first || addition.op == Op::Sub)) {
      for (const Value operand : addition.operands) observe(operand);
    }
    for (const Owner owner : {first, second}) {
      if (!owner) continue;
      Sum& sum = sums[*owner];
      sum.is_observed = sum.is_observed || (addition.immediate & pin) != 0;
      sum.inner_trips = std::max(sum.inner_trips, trips);
      sum.additions.emplace_back(addition.result(), pin);
    }
    define(addition.result(), first ? first : second);
  }

  void visit_loop(const Instruction& loop, double trips, uint64_t pin) {
    const Block& body = loop.regions[0];
    for (size_t i = 0; i < loop.results.size(); ++i) define(body.arguments[i + 1], owner_of(loop.initial()[i]));
    visit(body, trips * std::max(1.0, trips_of(loop, definitions_).value_or(kUnknownTrips)), pin << 1);
    for (size_t i = 0; i < loop.results.size(); ++i)
      define(loop.results[i], join(body.arguments[i + 1], body.yields[i + 1]));
  }

  const ValueMap<const Instruction*>& definitions_;
  std::unordered_map<int32_t, size_t> owners_;  // By id: the sum of which a value is the latest.
};

}  // namespace

RunningSums find_running_sums(const Instruction& loop, const ValueMap<const Instruction*>& definitions) {
  const std::vector<Follower::Sum> sums = Follower(loop, definitions).sums;
  const double trips = trips_of(loop, definitions).value_or(HUGE_VAL);
  RunningSums running;
  for (size_t i = 0; i < sums.size(); ++i) {
    if (sums[i].is_observed || sums[i].additions.empty()) continue;
    const unsigned period = std::bit_floor(static_cast<unsigned>(std::max(1.0, kTripsPerPeriod / sums[i].inner_trips)));
    if (trips > period) running[static_cast<int>(period)].push_back(i);
  }
  return running;
}

void pin_observed_sums(Task& task) {
  const ValueMap<const Instruction*> definitions = find_definitions(task);
  ValueMap<uint64_t> pins;
  walk(task.body, [&](Instruction& instruction) {
    if (instruction.op == Op::Add || instruction.op == Op::Sub) instruction.immediate = pins.at(instruction.result());
    if (instruction.op != Op::Loop) return;
    const Follower follower(instruction, definitions);
    for (const Follower::Sum& sum : follower.sums) {
      for (const auto& [result, pin] : sum.additions) pins[result] |= sum.is_observed ? pin : 0;
    }
  });
}

}  // namespace pullback::compiler
