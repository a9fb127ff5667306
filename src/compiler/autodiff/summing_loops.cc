#include "compiler/autodiff/summing_loops.h"

#include <algorithm>
#include <unordered_map>

namespace pullback::compiler {
namespace {

class SumChecker {
 public:
  explicit SumChecker(const ValueMap<bool>& varied) : varied_(varied) {}

  bool check(const Instruction& loop) {
    const Block& body = loop.regions[0];
    for (const Value carried : body.arguments) {
      if (varied_.at(carried)) sums_[carried.id] = carried;
    }
    return check_trip(body);
  }

 private:
  // The carried value of which this is the latest, if any.
  Value sum_of(Value value) const {
    const auto found = sums_.find(value.id);
    return found != sums_.end() ? found->second : Value{};
  }

  bool define(Value value, Value sum) {
    if (sum) sums_[value.id] = sum;
    return true;
  }

  bool join(Value value, Value a, Value b) { return sum_of(a) == sum_of(b) && define(value, sum_of(a)); }

  bool check_trip(const Block& body) {
    const auto sum = [&](Value value) { return sum_of(value); };
    return check_block(body) &&
           std::ranges::equal(std::span(body.arguments).subspan(1), std::span(body.yields).subspan(1), {}, sum, sum);
  }

  bool check_block(const Block& block) {
    return std::ranges::all_of(block.instructions, [&](const Instruction& each) { return check_instruction(each); });
  }

  bool check_instruction(const Instruction& instruction) {
    const std::vector<Value>& results = instruction.results;
    const std::vector<Value>& operands = instruction.operands;
    const std::vector<Block>& regions = instruction.regions;
    if (std::ranges::none_of(results, [&](Value result) { return varied_.at(result); })) return true;
    switch (instruction.op) {
      case Op::Cast: return define(results[0], sum_of(operands[0]));
      case Op::Add:
        if (!sum_of(operands[0])) return define(results[0], sum_of(operands[1]));
        [[fallthrough]];
      case Op::Sub: return !sum_of(operands[1]) && define(results[0], sum_of(operands[0]));
      case Op::Select: return join(results[0], operands[1], operands[2]);
      case Op::If:
        if (!check_block(regions[0]) || !check_block(regions[1])) return false;
        for (size_t i = 0; i < results.size(); ++i) {
          if (!join(results[i], regions[0].yields[i], regions[1].yields[i])) return false;
        }
        return true;
      case Op::Loop:
        for (size_t i = 0; i < results.size(); ++i) {
          for (const Value each : {regions[0].arguments[i + 1], results[i]})
            define(each, sum_of(instruction.initial()[i]));
        }
        return check_trip(regions[0]);
      default: return std::ranges::none_of(operands, [&](Value operand) { return static_cast<bool>(sum_of(operand)); });
    }
  }

  const ValueMap<bool>& varied_;
  std::unordered_map<int32_t, Value> sums_;
};

}  // namespace

bool only_sums(const Instruction& loop, const ValueMap<bool>& varied) { return SumChecker(varied).check(loop); }

}  // namespace pullback::compiler
