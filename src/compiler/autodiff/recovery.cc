#include "compiler/autodiff/recovery.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/extremes.h"
#include "compiler/autodiff/rules.h"
#include "compiler/ir/emitter.h"
#include "compiler/passes/pipeline.h"

namespace pullback::compiler {
namespace {

// The state of a copied element. With none of these, it has only been added to.
constexpr int kStored = 1;
constexpr int kSpoilt = 2;    // A lost value has gone into it since.
constexpr int kCombined = 4;  // By an atomic that cannot be undone.
// In the count of an element that a wild trip writes.
constexpr int kCountless = 1 << 30;

// The work buffers for one field with suspects.
struct Copy {
  int writes;
  int values;
  int states;
  // As the survey left them. The last two only for integers.
  int all_writes;
  int last_values = -1;
  int last_states = -1;
};

// An `I32`, or no value where it is known to be zero.
using Cause = Value;

Value integer(Emitter& e, int number) { return e.number(Type::I32, number); }
Value equals(Emitter& e, Value a, int number) { return e.apply(Op::Eq, a, integer(e, number)); }
Value is_lost(Emitter& e, Cause cause) {
  return cause ? e.apply(Op::Not, equals(e, cause, 0)) : e.number(Type::Bool, 0);
}
Value or_zero(Emitter& e, Cause cause) { return cause ? cause : integer(e, 0); }
Cause join(Emitter& e, Cause a, Cause b) { return a && b && a != b ? e.select(is_lost(e, b), b, a) : a ? a : b; }
void define(Emitter& e, Value result, Value value) {
  e.emit({.op = Op::Cast, .results = {result}, .operands = {value}});
}

// The operands whose values the derivatives by the `varied` ones need, as the rule itself asks for them.
std::vector<Value> needed_operands(const Instruction& instruction, const ValueMap<bool>& varied) {
  const std::vector<Value>& operands = instruction.operands;
  Task scrap;
  Emitter emitter(scrap, scrap.body);
  std::vector<Value> needed;
  Site site{.seed = {&emitter, instruction.result()},
            .input = [&](size_t i) { return Term{&emitter, needed.emplace_back(operands[i])}; },
            .output =
                [&] {
                  needed.insert(needed.end(), operands.begin(), operands.end());
                  return Term{&emitter, instruction.result()};
                }};
  for (site.operand = 0; site.operand < operands.size(); ++site.operand) {
    if (varied.at(operands[site.operand])) find_rule(instruction.op)->apply(site);
  }
  return needed;
}

class TaskRecoverer {
 public:
  TaskRecoverer(Kernel& kernel, size_t number, const Suspects& suspects, RecoveryOptions options, Recovery& recovery,
                const std::map<int, Copy>& copies)
      : signature_(kernel.signature),
        task_(kernel.tasks[number]),
        number_(static_cast<int>(number)),
        suspects_(suspects),
        options_(options),
        recovery_(recovery),
        copies_(copies),
        varied_(find_varied(signature_, task_)) {
    walk(task_.body, [&](const Instruction& each) {
      if (is_access(each.op) && !each.results.empty() && is_differentiable(signature_, each)) read_.insert(each.place);
    });
  }

  void run() {
    Block prologue;
    Emitter top(task_, prologue);
    for (const auto& [begin, end] : task_.axes) {
      for (const Bound bound : {begin, end}) {
        if (bound.kind == Bound::Kind::Local) wild_ = join(top, wild_, entry(top, recovery_.local_causes, bound.value));
      }
    }
    control_ = wild_;
    for (const Value index : task_.body.arguments) causes_[index] = wild_;
    rewrite(task_.body);
    task_.body.insert(0, std::move(prologue));
    // What runs although it may not have must not fail for its indices.
    task_.is_from_reverse = true;
    clean_up(signature_, task_);
  }

 private:
  static Value entry(Emitter& e, int table, int index) {
    return e.load(Type::I32, {table}, std::array{integer(e, index)});
  }

  static void note(Emitter& e, Cause cause, int table, std::span<const Value> indices = {}) {
    if (cause) e.when(is_lost(e, cause), [&] { e.atomic(Op::Max, {table}, indices, cause); });
  }

  Cause cause_of(Emitter& e, std::span<const Value> values) const {
    Cause cause;
    for (const Value value : values) cause = join(e, cause, causes_.at(value));
    return cause;
  }

  Cause new_cause(Emitter& e, Loss loss) {
    std::vector<Loss>& losses = recovery_.losses;
    const auto number = std::ranges::find(losses, loss) - losses.begin();
    if (number == std::ssize(losses)) losses.push_back(loss);
    return integer(e, static_cast<int>(number) + 1);
  }

  Value guarded(Emitter& e, Value value, Cause cause) const {
    if (options_.is_strict) note(e, cause, recovery_.alarm);
    if (options_.is_strict || !cause) return value;
    return e.emit(value.type, {.op = Op::Lost, .operands = {value, cause}, .place = {recovery_.alarm}});
  }

  // Defines `result` as `value`, with a guard if it has a derivative.
  void give(Emitter& e, Value result, Value value, Cause cause) const {
    define(e, result, varied_.at(result) ? guarded(e, value, cause) : value);
  }

  void rewrite(Block& block) {
    rewrite_block(task_, block, [&](Emitter& e, Instruction& instruction) {
      if (instruction.op == Op::If)
        return causes_.at(instruction.operands[0]) ? split(e, instruction) : branch(e, instruction);
      if (instruction.op == Op::Loop) return loop(e, instruction);
      if (is_access(instruction.op)) return access(e, instruction);
      if (is_arithmetic(instruction.op)) return arithmetic(e, instruction);
      if (instruction.op == Op::Param && options_.lost_draws &&
          std::cmp_equal(instruction.immediate, signature_.seed_parameter))
        is_seed_[instruction.result()] = true;
      if (instruction.op != Op::Report) e.append(std::move(instruction));
    });
  }

  Cause cause_of_arithmetic(Emitter& e, const Instruction& instruction) {
    const Op op = instruction.op;
    const std::vector<Value>& operands = instruction.operands;
    if (is_seed_.at(operands[0])) return new_cause(e, {Loss::Kind::Random, -1, instruction.position});
    if (op == Op::Graft) return causes_.at(operands[0]);
    if (op == Op::Select && (causes_.at(operands[1]) || causes_.at(operands[2]))) {
      const Cause chosen =
          e.select(operands[0], or_zero(e, causes_.at(operands[1])), or_zero(e, causes_.at(operands[2])));
      return join(e, chosen, causes_.at(operands[0]));
    }
    Cause cause = cause_of(e, operands);
    if (!cause || operands[0].type != Type::Bool || (op != Op::And && op != Op::Or)) return cause;
    // One operand may settle it.
    for (const Value operand : operands) {
      const Value leaves_open = op == Op::And ? operand : e.apply(Op::Not, operand);
      cause = e.select(e.apply(Op::Or, leaves_open, is_lost(e, causes_.at(operand))), cause, integer(e, 0));
    }
    return cause;
  }

  void arithmetic(Emitter& e, Instruction& instruction) {
    const Value result = instruction.result();
    causes_[result] = cause_of_arithmetic(e, instruction);
    if (!causes_.at(result) || !varied_.at(result)) return e.append(std::move(instruction));
    const Cause needed = cause_of(e, needed_operands(instruction, varied_));
    give(e, result, e.emit(result.type, std::move(instruction)), needed);
  }

  void branch(Emitter& e, Instruction& branch) {
    for (Block& arm : branch.regions) rewrite(arm);
    for (size_t i = 0, count = branch.results.size(); i < count; ++i) {
      if (std::ranges::none_of(branch.regions, [&](const Block& arm) { return !!causes_.at(arm.yields[i]); })) continue;
      for (Block& arm : branch.regions) {
        Emitter inside(task_, arm);
        arm.yields.push_back(or_zero(inside, causes_.at(arm.yields[i])));
      }
      branch.results.push_back(causes_[branch.results[i]] = task_.new_value(Type::I32));
    }
    e.append(std::move(branch));
  }

  // For a condition that may be lost: the arms follow one another.
  void split(Emitter& e, Instruction& branch) {
    const Value condition = branch.operands[0];
    const Cause doubt = causes_.at(condition);
    std::vector<std::pair<Variable, Variable>> results;
    results.reserve(branch.results.size());
    for (const Value result : branch.results)
      results.emplace_back(e.declare(e.number(result.type, 0)), e.declare(integer(e, 0)));
    const Cause outer = std::exchange(control_, join(e, control_, doubt));
    for (Block& arm : branch.regions) {
      rewrite(arm);
      Emitter inside(task_, arm);
      for (size_t i = 0; i < results.size(); ++i) {
        inside.set(results[i].first, arm.yields[i]);
        inside.set(results[i].second, or_zero(inside, causes_.at(arm.yields[i])));
      }
      arm.yields.clear();
      const Value taken = &arm == &branch.regions.front() ? condition : e.apply(Op::Not, condition);
      e.branch(e.apply(Op::Or, taken, is_lost(e, doubt)), std::move(arm), {});
    }
    control_ = outer;
    for (size_t i = 0; i < results.size(); ++i) {
      causes_[branch.results[i]] = join(e, e.get(results[i].second), doubt);
      give(e, branch.results[i], e.get(results[i].first), doubt);
    }
  }

  // Once it is lost whether a loop has been left, it goes on to its end. A `while` has none, and so a wild trip.
  void loop(Emitter& e, Instruction& loop) {
    Block& body = loop.regions[0];
    const Value index = body.arguments[0];
    const Cause bounds = cause_of(e, std::span(loop.operands).first(2));
    for (int end = 0; bounds && end < 2; ++end)
      loop.operands[end] = e.select(is_lost(e, bounds), e.number(index.type, end), loop.operands[end]);
    const Variable doubt = e.declare(or_zero(e, bounds));
    std::vector<Variable> carried;
    for (const Value initial : loop.initial()) carried.push_back(e.declare(or_zero(e, causes_.at(initial))));

    Block head;
    Emitter top(task_, head);
    const Cause wild = causes_[index] = index.type == Type::I64 ? top.get(doubt) : bounds;
    for (size_t i = 0; i < carried.size(); ++i) causes_[body.arguments[i + 1]] = join(top, top.get(carried[i]), wild);
    const Cause outer_control = std::exchange(control_, join(top, control_, top.get(doubt)));
    const Cause outer_wild = std::exchange(wild_, join(top, wild_, wild));
    rewrite(body);
    control_ = outer_control;
    wild_ = outer_wild;
    body.insert(0, std::move(head));

    Emitter tail(task_, body);
    for (size_t i = 0; i < carried.size(); ++i) tail.set(carried[i], or_zero(tail, causes_.at(body.yields[i + 1])));
    const Cause exit = causes_.at(body.yields[0]);
    tail.set(doubt, join(tail, tail.get(doubt), exit));
    body.yields[0] = tail.apply(Op::And, tail.apply(Op::Or, body.yields[0], is_lost(tail, exit)),
                                tail.apply(Op::Not, is_lost(tail, wild)));

    const std::vector<Value> results = loop.results;
    for (Value& result : loop.results) result = task_.new_value(result.type);
    const std::vector<Value> unguarded = loop.results;
    e.append(std::move(loop));
    for (size_t i = 0; i < results.size(); ++i) {
      causes_[results[i]] = join(e, e.get(carried[i]), e.get(doubt));
      give(e, results[i], unguarded[i], e.get(doubt));
    }
  }

  void access(Emitter& e, Instruction& access) {
    if (is_rehearsed(signature_.buffers[access.place.buffer])) return access_local(e, access);
    const Cause address = cause_of(e, access.indices());
    if (access.results.empty()) return void(write(e, access, address));
    const Value result = access.result();
    const std::span<const Value> indices = access.indices();
    Value value = e.emit(result.type, {.op = Op::Load,
                                       .operands = {indices.begin(), indices.end()},
                                       .immediate = access.immediate,
                                       .place = access.place});
    Cause cause = address;
    if (const std::optional<Loss>& loss = suspects_.overwritten.at(result)) {
      const auto [recovered, is_found] = recover(e, access, value, address);
      value = varied_.at(result) ? e.apply(Op::Graft, recovered, value) : recovered;
      cause = join(e, join(e, cause, wild_), e.select(is_found, integer(e, 0), new_cause(e, *loss)));
    } else if (access.op == Op::Atomic) {
      write(e, access, address);
    }
    causes_[result] = join(e, cause, order_cause(e, access));
    give(e, result, value, join(e, address, order_cause(e, access)));
  }

  Cause order_cause(Emitter& e, const Instruction& access) {
    if (!suspects_.unordered.at(access.result())) return {};
    return e.select(equals(e, entry(e, recovery_.repeats, number_), 0),
                    new_cause(e, {Loss::Kind::Order, access.place.buffer, access.position}), integer(e, 0));
  }

  // A rehearsal writes the locals themselves, and the scratch of blocks.
  void access_local(Emitter& e, Instruction& access) {
    const int buffer = access.place.buffer;
    const Cause address = cause_of(e, access.indices());
    const Cause before = join(e, entry(e, recovery_.local_causes, buffer), join(e, wild_, address));
    if (access.op != Op::Load) {
      Value& value = access.operands.back();
      // No guard can stand where the gradient of a lost address is.
      if (is_differentiable(signature_, access)) note(e, address, recovery_.alarm);
      note(e, join(e, join(e, control_, address), causes_.at(value)), recovery_.local_causes,
           std::array{integer(e, buffer)});
      if (is_differentiable(signature_, access)) value = guarded(e, value, control_);
    }
    if (access.results.empty()) return e.append(std::move(access));
    const Value result = access.result();
    const Cause order = order_cause(e, access);
    // Another iteration may add what is lost just before this one looks.
    const bool is_shared = suspects_.unordered.at(result);
    const Value value = e.emit(result.type, std::move(access));
    causes_[result] = join(e, join(e, before, order), is_shared ? entry(e, recovery_.local_causes, buffer) : Cause{});
    give(e, result, value, join(e, order, address));
  }

  // Gives what a suspect read, and whether that is right. For an atomic it also writes.
  std::pair<Value, Value> recover(Emitter& e, const Instruction& access, Value in_memory, Cause address) {
    const Copy& copy = copies_.at(access.place.buffer);
    const Type type = in_memory.type;
    const auto read = [&](Type of, int buffer) {
      return e.load(of, {buffer, access.place.component}, access.indices());
    };
    const Value trust = entry(e, recovery_.trust, access.place.buffer);
    const Value all_writes = read(Type::I32, copy.all_writes);
    const Value is_counted = e.apply(Op::And, equals(e, trust, static_cast<int>(Recovery::Trust::Counts)),
                                     e.apply(Op::Lt, all_writes, integer(e, kCountless)));
    const Value is_final = e.apply(Op::And, is_counted, e.apply(Op::Eq, read(Type::I32, copy.writes), all_writes));
    const Value state = read(Type::I32, copy.states);
    Value value = access.op == Op::Atomic ? write(e, access, address) : read(type, copy.values);
    if (is_float(type)) in_memory = e.emit(type, {.op = Op::Bitcast, .operands = {in_memory}});
    if (options_.is_strict) return {in_memory, is_final};

    Value is_found = e.apply(Op::And, e.apply(Op::Not, equals(e, trust, static_cast<int>(Recovery::Trust::Nothing))),
                             equals(e, e.apply(Op::And, state, integer(e, kStored | kSpoilt)), kStored));
    if (copy.last_states >= 0) {
      const Value is_sum = e.apply(Op::And, is_counted, equals(e, read(Type::I32, copy.last_states), 0));
      const Value first = e.apply(Op::Sub, in_memory, read(type, copy.last_values));
      value = e.select(is_sum, e.apply(Op::Add, first, value), value);
      is_found = e.apply(Op::Or, is_found, is_sum);
    }
    return {e.select(is_final, in_memory, value), e.apply(Op::Or, is_final, is_found)};
  }

  // Gives what an atomic found in the copy.
  Value write(Emitter& e, Instruction access, Cause address) {
    const Place place = access.place;
    const Value value = access.operands.back();
    const bool carries = is_differentiable(signature_, access);
    const bool is_copied =
        place.plane == Plane::Primal && copies_.contains(place.buffer) && access.immediate != kCredit;
    if (place.plane == Plane::Primal && (carries || is_copied)) {
      note(e, address, recovery_.blind, std::array{integer(e, number_), integer(e, place.buffer)});
      // The host looks for the adjoints of later tasks, but would miss those of this one.
      if (carries && (options_.is_strict || read_.contains(place))) note(e, address, recovery_.alarm);
    }
    const Variable found = e.declare(e.number(value.type, 0));
    e.when(e.apply(Op::Not, is_lost(e, address)), [&] {
      if (const Value old = is_copied ? write_copy(e, access) : Value{}) e.set(found, old);
      if (carries) access.operands.back() = guarded(e, value, control_);
      access.results.clear();
      e.append(std::move(access));
    });
    return e.get(found);
  }

  Value write_copy(Emitter& e, const Instruction& write) const {
    const Copy& copy = copies_.at(write.place.buffer);
    const auto in = [&](int buffer) { return Place{buffer, write.place.component}; };
    const std::span<const Value> indices = write.indices();
    const Value value = write.operands.back();
    const Value spoils = is_lost(e, join(e, control_, causes_.at(value)));
    e.atomic(Op::Add, in(copy.writes), indices, integer(e, 1));
    if (wild_) e.when(is_lost(e, wild_), [&] { e.atomic(Op::Or, in(copy.writes), indices, integer(e, kCountless)); });
    if (write.op == Op::Store) {
      e.store(in(copy.states), indices, e.select(spoils, integer(e, kSpoilt), integer(e, kStored)));
      e.store(in(copy.values), indices, value);
      return {};
    }
    e.when(spoils, [&] { e.atomic(Op::Or, in(copy.states), indices, integer(e, kSpoilt)); });
    if (write.combine != Op::Add) e.atomic(Op::Or, in(copy.states), indices, integer(e, kCombined));
    const Value old = e.atomic(write.combine, in(copy.values), indices, value);
    return write.results.empty() ? Value{} : old;
  }

  const Signature& signature_;
  Task& task_;
  int number_;
  const Suspects& suspects_;
  RecoveryOptions options_;
  Recovery& recovery_;
  const std::map<int, Copy>& copies_;
  ValueMap<bool> varied_;
  std::set<Place> read_;  // With their gradients.
  ValueMap<bool> is_seed_;
  ValueMap<Cause> causes_;
  Cause control_;  // Of whether the present code ran at all.
  Cause wild_;     // Of how often it did.
};

Layout table_of(const std::vector<int64_t>& shape) {
  return {shape, std::vector<int64_t>(shape.size()), std::span<const int>(std::array{0, 1}).first(shape.size()), 1};
}

Copy add_copy(int buffer, Type type, WorkBuffers& work) {
  Copy copy{work.add_like(buffer, Type::I32), work.add_like(buffer, type), work.add_like(buffer, Type::I32), -1};
  copy.all_writes = work.add_like(buffer, Type::I32, copy.writes);
  if (accepts(Domain::Integers, type)) {
    copy.last_values = work.add_like(buffer, type, copy.values);
    copy.last_states = work.add_like(buffer, Type::I32, copy.states);
  }
  return copy;
}

}  // namespace

Recovery add_recovery(Kernel& kernel, std::span<const Suspects> suspects, RecoveryOptions options, WorkBuffers& work) {
  const int64_t buffers = std::ssize(kernel.signature.buffers) - std::ssize(work.all());
  const int64_t tasks = std::ssize(kernel.tasks);
  Recovery recovery{.trust = work.add(Type::I32, table_of({buffers})),
                    .repeats = work.add(Type::I32, table_of({tasks})),
                    .local_causes = work.add(Type::I32, table_of({buffers})),
                    .blind = work.add(Type::I32, table_of({tasks, buffers})),
                    .alarm = work.add(Type::I32)};
  recovery.changing = {recovery.local_causes};
  std::map<int, Copy> copies;
  for (size_t task = 0; task < kernel.tasks.size(); ++task) {
    walk(kernel.tasks[task].body, [&](const Instruction& access) {
      const int buffer = access.place.buffer;
      if (!is_access(access.op) || access.results.empty() || !suspects[task].overwritten.at(access.result()) ||
          copies.contains(buffer))
        return;
      const Copy& copy = copies[buffer] = add_copy(buffer, kernel.signature.buffers[buffer].type, work);
      recovery.changing.insert(recovery.changing.end(), {copy.writes, copy.values, copy.states});
    });
  }
  for (size_t task = 0; task < kernel.tasks.size(); ++task)
    TaskRecoverer(kernel, task, suspects[task], options, recovery, copies).run();
  return recovery;
}

}  // namespace pullback::compiler
