#include "compiler/analysis/cost.h"

#include <algorithm>
#include <limits>

#include "compiler/ir/loops.h"

namespace pullback::compiler {
namespace {

// Guessing too many trips wastes microseconds on waking threads; guessing too few can waste seconds.
constexpr double kUnknownTrips = 256;
constexpr double kMaxTimes = 1e12;

// `times` is how often the block runs, as each of the two costs counts that.
void add_cost(const Block& block, Cost times, const ValueMap<const Instruction*>& definitions, Cost& cost) {
  for (const Instruction& instruction : block.instructions) {
    cost.operations += times.operations * info(instruction.op).cost;
    if (is_write(instruction.op)) cost.writes += times.writes;
    Cost inner = times;
    if (instruction.op == Op::Loop && instruction.immediate != kOverStretches) {
      const std::optional<double> trips = trips_of(instruction, definitions);
      const bool runs_out = definitions.at(instruction.regions[0].yields[0])->op == Op::Const;
      inner = {std::min(times.operations * trips.value_or(kUnknownTrips), kMaxTimes),
               std::min(times.writes * (runs_out ? trips.value_or(1) : 1), kMaxTimes)};
    }
    for (const Block& region : instruction.regions) add_cost(region, inner, definitions, cost);
  }
}

}  // namespace

std::optional<double> trips_of(const Instruction& loop, const ValueMap<const Instruction*>& definitions) {
  const Instruction* begin = definitions.at(loop.operands[0]);
  const Instruction* end = definitions.at(loop.operands[1]);
  const bool known = begin != nullptr && end != nullptr && begin->op == Op::Const && end->op == Op::Const &&
                     loop.operands[0].type == Type::I32;
  if (!known) return std::nullopt;
  return static_cast<double>(std::max<int64_t>(0, Scalar{end->immediate - begin->immediate}.as_int()));
}

double most_trips(const Instruction& owner, const ValueMap<const Instruction*>& definitions) {
  double inner = 0;
  for (const Block& region : owner.regions) {
    for (const Instruction& instruction : region.instructions) inner += most_trips(instruction, definitions);
  }
  if (owner.op != Op::Loop) return inner;
  return std::max(1.0, trips_of(owner, definitions).value_or(std::numeric_limits<double>::infinity())) * (1 + inner);
}

Cost estimate_cost(const Task& task) {
  Cost cost;
  add_cost(task.body, {1, 1}, find_definitions(task), cost);
  return cost;
}

}  // namespace pullback::compiler
