// The reverse of an iteration *replays* it without its stores, then *sweeps* back through it.
//
// Straight-line code is replayed once, and the sweep uses its values directly. Values made in a branch reach the
// sweep's matching branch through variables. A loop is replayed pushing what it carries at each trip; its reverse
// pops that, replays the one trip and sweeps it. Adjoints are variables. Everything is emitted, needed or not, and
// `clean_up` leaves what the gradient depends on.
#include "compiler/autodiff/reverse.h"

#include <ranges>
#include <unordered_map>

#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/rules.h"
#include "compiler/autodiff/stretches.h"
#include "compiler/passes/pipeline.h"

namespace pullback::compiler {
namespace {

class Reverser {
 public:
  Reverser(const Signature& signature, Task& forward, std::span<const StoreRule> rules)
      : signature_(signature),
        forward_(forward),
        rules_(rules),
        reverse_{.axes = forward.axes,
                 .ordered = forward.ordered,
                 .slot_size = forward.slot_size,
                 .joins_rows = forward.joins_rows,
                 .is_reverse = true,
                 .is_from_reverse = forward.is_from_reverse} {}

  Task run(LongLoops long_loops) {
    track_early_exits();
    if (long_loops == LongLoops::Recomputed) recomputed_ = find_long_loops(forward_);
    varied_ = find_varied(signature_, forward_);
    for (const Value index : forward_.body.arguments) reverse_.body.arguments.push_back(rename(index));
    replay(forward_.body, Purpose::Sweep);
    begin_adjoints(forward_.body);
    sweep(forward_.body);
    return std::move(reverse_);
  }

 private:
  // A replay that is followed by a sweep leaves behind what the sweep needs.
  enum class Purpose { Results, Sweep };

  // A forward value as the reverse task has it: directly, or in a variable once its branch has ended.
  struct Primal {
    Value value;
    Variable holder;
  };

  // Finds where each loop stopped: at its end, or at a new carried value if it can leave early.
  void track_early_exits() {
    ValueMap<bool> always_true;
    walk(forward_.body, [&](Instruction& instruction) {
      if (instruction.op == Op::Const) always_true[instruction.result()] = instruction.immediate == 1;
      if (instruction.op != Op::Loop) return;
      Block& body = instruction.regions[0];
      const Value index = body.arguments[0];
      if (always_true.at(body.yields[0])) {
        stops_[index] = instruction.operands[1];
        return;
      }
      Emitter emitter(forward_, body);
      instruction.operands.push_back(instruction.operands[0]);
      body.arguments.push_back(forward_.new_value(index.type));
      body.yields.push_back(emitter.apply(Op::Add, index, emitter.number(index.type, 1)));
      stops_[index] = instruction.results.emplace_back(forward_.new_value(index.type));
    });
  }

  Value rename(Value value) {
    primals_[value] = {.value = reverse_.new_value(value.type)};
    return primals_[value].value;
  }

  Value primal(Value value) {
    const Primal known = primals_.at(value);
    return known.value ? known.value : emitter_.get(known.holder);
  }

  std::vector<Value> primals(std::span<const Value> values) {
    std::vector<Value> found;
    for (const Value value : values) found.push_back(primal(value));
    return found;
  }

  void replay(const Block& block, Purpose purpose) {
    for (const Instruction& instruction : block.instructions) {
      emitter_.set_position(instruction.position);
      if (instruction.results.empty() && instruction.regions.empty()) continue;
      Instruction copy{.op = instruction.op, .immediate = instruction.immediate, .place = instruction.place};
      if (instruction.op == Op::Atomic) {
        copy.op = Op::Undef;  // The `Keep` that follows has the result, if it is needed.
      } else if (instruction.op == Op::Keep) {
        copy.op = Op::Restore;
        copy.operands = {primal(instruction.operands[1])};
      } else if (instruction.op == Op::Lost) {
        copy = {.op = Op::Cast, .operands = {primal(instruction.operands[0])}};
      } else {
        copy.operands = primals(instruction.operands);
      }
      for (const Block& region : instruction.regions) {
        copy.regions.push_back(emitter_.region([&] {
          if (instruction.op == Op::If) replay_arm(region, purpose);
          if (instruction.op == Op::Loop) replay_trip(region, is_recomputed(instruction) ? Purpose::Results : purpose);
          emitter_.block().yields = primals(region.yields);
        }));
      }
      for (const Value result : instruction.results) copy.results.push_back(rename(result));
      emitter_.emit(std::move(copy));
    }
  }

  void replay_arm(const Block& arm, Purpose purpose) {
    replay(arm, purpose);
    if (purpose != Purpose::Sweep) return;
    for (const Instruction& instruction : arm.instructions) {
      for (const Value result : instruction.results) primals_[result] = {.holder = emitter_.declare(primal(result))};
    }
  }

  void replay_trip(const Block& body, Purpose purpose) {
    for (const Value argument : body.arguments) emitter_.block().arguments.push_back(rename(argument));
    if (purpose == Purpose::Sweep) {
      for (const Value carried : std::span(body.arguments).subspan(1)) {
        emitter_.emit({.op = Op::Push, .operands = {primal(carried)}, .immediate = static_cast<uint64_t>(carried.id)});
      }
    }
    replay(body, Purpose::Results);
  }

  bool is_recomputed(const Instruction& loop) const { return recomputed_.at(loop.regions[0].arguments[0]); }

  void begin_adjoints(const Block& block) {
    const auto begin = [&](Value value) {
      if (varied_.at(value)) adjoints_[value] = emitter_.declare(emitter_.number(value.type, 0));
    };
    for (const Value argument : block.arguments) begin(argument);
    for (const Instruction& instruction : block.instructions) {
      for (const Value result : instruction.results) begin(result);
    }
  }

  Value adjoint(Value value) { return emitter_.get(adjoints_.at(value)); }

  void add_to_adjoint(Value value, Value amount) {
    if (!varied_.at(value)) return;
    emitter_.set(adjoints_.at(value), emitter_.apply(Op::Add, adjoint(value), emitter_.cast(amount, value.type)));
  }

  void sweep(const Block& block) {
    for (const Instruction& instruction : std::views::reverse(block.instructions)) {
      emitter_.set_position(instruction.position);
      if (instruction.op == Op::If) {
        sweep_branch(instruction);
      } else if (instruction.op == Op::Loop) {
        sweep_loop(instruction);
      } else if (is_access(instruction.op)) {
        if (is_differentiable(signature_, instruction)) sweep_access(instruction);
      } else if (instruction.op == Op::Lost) {
        sweep_lost(instruction);
      } else if (instruction.op != Op::Report && varied_.at(instruction.result())) {
        sweep_arithmetic(instruction);
      }
    }
  }

  void sweep_arithmetic(const Instruction& instruction) {
    Site site{.seed = {&emitter_, adjoint(instruction.result())},
              .input = [&](size_t i) { return Term{&emitter_, primal(instruction.operands[i])}; },
              .output = [&] { return Term{&emitter_, primal(instruction.result())}; }};
    for (site.operand = 0; site.operand < instruction.operands.size(); ++site.operand) {
      const Value operand = instruction.operands[site.operand];
      if (varied_.at(operand)) add_to_adjoint(operand, find_rule(instruction.op)->apply(site).value);
    }
  }

  void sweep_lost(const Instruction& lost) {
    const Value seed = adjoint(lost.result());
    const Value cause = primal(lost.operands[1]);
    const auto is_set = [&](Value value) { return emitter_.cast(value, Type::Bool); };
    add_to_adjoint(lost.operands[0], seed);
    emitter_.when(emitter_.apply(Op::And, is_set(seed), is_set(cause)),
                  [&] { emitter_.atomic(Op::Max, lost.place, {}, cause); });
  }

  void sweep_access(const Instruction& access) {
    const Type type = working_type(signature_.buffers[access.place.buffer].type);
    const StoreRule rule = rules_[access.place.buffer];
    const Place gradient = access.place.on(Plane::Gradient);
    const Place shadow = access.place.on(Plane::Shadow);
    const std::vector<Value> indices = primals(access.indices());
    const Value zero = emitter_.number(type, 0);
    const Value mark = emitter_.number(type, kReadMark);
    if (access.op != Op::Load) {
      const Value incoming = emitter_.load(type, gradient, indices);
      add_to_adjoint(access.operands.back(), incoming);
      if (access.op == Op::Store && rule == StoreRule::Shadow) {
        // A gradient that is there without a mark was seeded, which counts as a read.
        const Value marked = emitter_.apply(Op::Eq, emitter_.load(type, shadow, indices), mark);
        emitter_.when(emitter_.apply(Op::Or, marked, emitter_.apply(Op::Ne, incoming, zero)),
                      [&] { emitter_.store(shadow, indices, incoming); });
      }
      if (access.op == Op::Store && rule != StoreRule::Leave) emitter_.store(gradient, indices, zero);
    }
    if (!access.results.empty()) {
      emitter_.atomic(Op::Add, gradient, indices, adjoint(access.result()));
      if (rule == StoreRule::Shadow) emitter_.store(shadow, indices, mark);
    }
  }

  void sweep_branch(const Instruction& branch) {
    const auto sweep_arm = [&](const Block& arm) {
      return emitter_.region([&] {
        begin_adjoints(arm);
        for (size_t i = 0; i < arm.yields.size(); ++i) {
          if (varied_.at(branch.results[i])) add_to_adjoint(arm.yields[i], adjoint(branch.results[i]));
        }
        sweep(arm);
      });
    };
    const Value condition = primal(branch.operands[0]);
    Block then_block = sweep_arm(branch.regions[0]);
    Block else_block = sweep_arm(branch.regions[1]);
    emitter_.branch(condition, std::move(then_block), std::move(else_block));
  }

  // The adjoints of the results double as those of the carried values between trips.
  void sweep_loop(const Instruction& loop) {
    const Block& body = loop.regions[0];
    const auto for_varied = [&](const auto& visit) {
      for (size_t i = 0; i < loop.results.size(); ++i) {
        if (varied_.at(loop.results[i])) visit(i, loop.results[i]);
      }
    };
    const auto sweep_trip = [&] {
      replay(body, Purpose::Sweep);
      begin_adjoints(body);
      for_varied([&](size_t i, Value result) { add_to_adjoint(body.yields[i + 1], adjoint(result)); });
      sweep(body);
      for_varied([&](size_t i, Value result) { emitter_.set(adjoints_.at(result), adjoint(body.arguments[i + 1])); });
    };
    is_recomputed(loop) ? sweep_recomputed_trips(loop, sweep_trip) : sweep_saved_trips(loop, sweep_trip);
    for_varied([&](size_t i, Value result) { add_to_adjoint(loop.initial()[i], adjoint(result)); });
  }

  void sweep_saved_trips(const Instruction& loop, const std::function<void()>& sweep_trip) {
    const Block& body = loop.regions[0];
    const Value begin = primal(loop.operands[0]);
    const Value stop = primal(stops_.at(body.arguments[0]));
    Block trip = emitter_.region([&] {
      emitter_.block().arguments = {rename(body.arguments[0])};
      for (const Value carried : std::views::reverse(std::span(body.arguments).subspan(1))) {
        emitter_.emit({.op = Op::Pop, .results = {rename(carried)}, .immediate = static_cast<uint64_t>(carried.id)});
      }
      sweep_trip();
      emitter_.block().yields = {emitter_.number(Type::Bool, 1)};
    });
    emitter_.loop(begin, stop, std::move(trip), /*descending=*/true);
  }

  void sweep_recomputed_trips(const Instruction& loop, const std::function<void()>& sweep_trip) {
    const Block& body = loop.regions[0];
    const auto enter = [&](Value index, std::span<const Value> carried) {
      primals_[body.arguments[0]] = {.value = index};
      for (size_t i = 0; i < carried.size(); ++i) primals_[body.arguments[i + 1]] = {.value = carried[i]};
    };
    const Trips trips{.advance =
                          [&](Value index, std::span<const Value> carried) {
                            enter(index, carried);
                            replay(body, Purpose::Results);
                            return primals(std::span(body.yields).subspan(1));
                          },
                      .visit =
                          [&](Value index, std::span<const Value> carried) {
                            enter(index, carried);
                            sweep_trip();
                          },
                      .new_key = [&] { return static_cast<uint64_t>(forward_.value_count++); }};
    const Value begin = primal(loop.operands[0]);
    const Value stop = primal(stops_.at(body.arguments[0]));
    visit_backwards(emitter_, begin, stop, primals(loop.initial()), trips);
  }

  const Signature& signature_;
  Task& forward_;
  std::span<const StoreRule> rules_;
  Task reverse_;
  Emitter emitter_{reverse_, reverse_.body};
  ValueMap<bool> varied_;
  ValueMap<Value> stops_;      // By the loop's index.
  ValueMap<bool> recomputed_;  // Likewise.
  ValueMap<Primal> primals_;
  ValueMap<Variable> adjoints_;
};

}  // namespace

Task reverse(const Signature& signature, Task taped, std::span<const StoreRule> rules, LongLoops long_loops) {
  Task task = Reverser(signature, taped, rules).run(long_loops);
  clean_up(signature, task);
  return task;
}

}  // namespace pullback::compiler
