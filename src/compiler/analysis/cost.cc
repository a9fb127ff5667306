#include "compiler/analysis/cost.h"

#include <algorithm>

namespace pullback::compiler {
namespace {

// Guessing too many trips wastes microseconds on waking threads; guessing too few can waste seconds.
constexpr double kUnknownTrips = 256;

double trips_of(const Instruction& loop, const ValueMap<const Instruction*>& definitions) {
  const Instruction* begin = definitions.at(loop.operands[0]);
  const Instruction* end = definitions.at(loop.operands[1]);
  const bool known = begin != nullptr && end != nullptr && begin->op == Op::Const && end->op == Op::Const &&
                     loop.operands[0].type == Type::I32;
  return known ? static_cast<double>(std::max<int64_t>(0, Scalar{end->immediate - begin->immediate}.as_int()))
               : kUnknownTrips;
}

void add_cost(const Block& block, double times, const ValueMap<const Instruction*>& definitions, Cost& cost) {
  for (const Instruction& instruction : block.instructions) {
    cost.operations += times * info(instruction.op).cost;
    if (instruction.op == Op::Store || instruction.op == Op::Atomic) cost.writes += times;
    const double trips = instruction.op == Op::Loop ? trips_of(instruction, definitions) : 1;
    for (const Block& region : instruction.regions) add_cost(region, std::min(times * trips, 1e12), definitions, cost);
  }
}

}  // namespace

Cost estimate_cost(const Task& task) {
  Cost cost;
  add_cost(task.body, 1, find_definitions(task), cost);
  return cost;
}

}  // namespace pullback::compiler
