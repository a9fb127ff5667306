#include "compiler/autodiff/stretches.h"

#include <cmath>
#include <limits>

#include "compiler/analysis/cost.h"
#include "compiler/ir/loops.h"

namespace pullback::compiler {
namespace {

constexpr int kBitsPerLevel = 6;
constexpr int64_t kStretchesPerLevel = int64_t{1} << kBitsPerLevel;
// Only the outermost level may have more stretches, of 2^24 trips each.
constexpr int kOutermostLevel = 4;

using Values = std::vector<Value>;

class Walker {
 public:
  Walker(Emitter& emitter, const Trips& trips) : emitter_(emitter), trips_(trips) {}

  // `length` trips from `first` on, in at most `most` stretches.
  void visit(Value first, Value length, std::span<const Value> initial, int level, int64_t most) {
    const int bits = level * kBitsPerLevel;
    const int64_t size = int64_t{1} << bits;
    const Value rounded_up = emitter_.apply(Op::Add, length, wide(size - 1));
    const Value count = at_most(emitter_.apply(Op::Shr, rounded_up, wide(bits)), most);
    const auto offset_of = [&](Value stretch) {
      return emitter_.apply(Op::Mul, emitter_.cast(stretch, Type::I64), wide(size));
    };
    const auto start_of = [&](Value stretch) { return after(first, level == 0 ? stretch : offset_of(stretch)); };
    const uint64_t kind = level == 0 ? 0 : kOverStretches;

    std::vector<uint64_t> keys;
    repeat({.immediate = kind}, count, initial, [&](Value stretch, std::span<const Value> carried) {
      for (const Value value : carried)
        emitter_.emit({.op = Op::Push, .operands = {value}, .immediate = keys.emplace_back(trips_.new_key())});
      const Value start = start_of(stretch);
      if (level == 0) return trips_.advance(start, carried);
      const Value has_next = emitter_.apply(Op::Lt, emitter_.apply(Op::Add, stretch, narrow(1)), count);
      const Value steps = emitter_.select(has_next, narrow(size), narrow(0));
      return repeat({}, steps, carried, [&](Value step, std::span<const Value> inner) {
        return trips_.advance(after(start, step), inner);
      });
    });
    repeat({.immediate = kind, .descending = true}, count, {}, [&](Value stretch, std::span<const Value> /*none*/) {
      Values carried(initial.size());
      for (size_t i = carried.size(); i-- > 0;)
        carried[i] = emitter_.emit(initial[i].type, {.op = Op::Pop, .immediate = keys[i]});
      if (level == 0) {
        trips_.visit(start_of(stretch), carried);
      } else {
        const Value left = emitter_.apply(Op::Sub, length, offset_of(stretch));
        visit(start_of(stretch), emitter_.apply(Op::Min, left, wide(size)), carried, level - 1, kStretchesPerLevel);
      }
      return Values{};
    });
  }

 private:
  Value wide(int64_t number) { return emitter_.constant(Type::I64, Scalar::of_int(Type::I64, number)); }
  Value narrow(int64_t number) { return emitter_.constant(Type::I32, Scalar::of_int(Type::I32, number)); }
  Value after(Value index, Value steps) { return emitter_.apply(Op::Add, index, emitter_.cast(steps, index.type)); }

  // The minimum changes nothing, but lets a launch bound the stack.
  Value at_most(Value count, int64_t most) {
    return emitter_.apply(Op::Min, emitter_.cast(count, Type::I32), narrow(most));
  }

  // Makes `loop` count from zero. `trip` gives what it carries on.
  Values repeat(Instruction loop, Value count, std::span<const Value> initial,
                const std::function<Values(Value, std::span<const Value>)>& trip) {
    loop.op = Op::Loop;
    loop.operands = {narrow(0), count};
    Values arguments = {emitter_.task().new_value(Type::I32)};
    for (const Value value : initial) {
      loop.operands.push_back(value);
      arguments.push_back(emitter_.task().new_value(value.type));
      loop.results.push_back(emitter_.task().new_value(value.type));
    }
    loop.regions.push_back(emitter_.region([&] {
      Values yields = trip(arguments[0], std::span(arguments).subspan(1));
      yields.insert(yields.begin(), emitter_.number(Type::Bool, 1));
      emitter_.block().arguments = arguments;
      emitter_.block().yields = std::move(yields);
    }));
    Values results = loop.results;
    emitter_.emit(std::move(loop));
    return results;
  }

  Emitter& emitter_;
  const Trips& trips_;
};

}  // namespace

ValueMap<bool> find_long_loops(const Task& task) {
  const ValueMap<const Instruction*> definitions = find_definitions(task);
  ValueMap<bool> found;
  walk(task.body, [&](const Instruction& loop) {
    if (loop.op != Op::Loop || loop.results.empty() || loop.descending) return;
    found[loop.regions[0].arguments[0]] = trips_of(loop, definitions).value_or(HUGE_VAL) > kStretchesPerLevel;
  });
  return found;
}

void visit_backwards(Emitter& emitter, Value begin, Value stop, std::span<const Value> initial, const Trips& trips) {
  const Value length = emitter.apply(Op::Sub, emitter.cast(stop, Type::I64), emitter.cast(begin, Type::I64));
  const int64_t most = begin.type == Type::I32 ? int64_t{1} << (32 - kOutermostLevel * kBitsPerLevel)
                                               : std::numeric_limits<int32_t>::max();
  Walker(emitter, trips).visit(begin, length, initial, kOutermostLevel, most);
}

}  // namespace pullback::compiler
