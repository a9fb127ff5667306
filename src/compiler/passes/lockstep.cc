// The code between two meetings is a *phase*, and becomes a loop over the threads. A branch or a loop with a meeting
// in it stays outside those loops: it runs if any thread takes it, and a mask says which do. A value that a later phase
// needs is computed again if that is cheap, and otherwise waits in a *slot*, which has an element for each thread.
#include <algorithm>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "compiler/ir/blocks.h"
#include "compiler/passes/thread_code.h"

namespace pullback::compiler {
namespace {

// The cost of a value that is computed again.
constexpr int kMaxRecipeCost = 40;
// These stand for buffers until it is known how many components those need.
constexpr int32_t kSlots = -1;
constexpr int32_t kWords = -2;

class Lockstep {
 public:
  Lockstep(Signature& signature, Emitter& emitter, WorkerMemory& memory, ThreadCode code)
      : signature_(signature),
        e_(emitter),
        memory_(memory),
        code_(std::move(code)),
        warps_((code_.block_size + kWarpSize - 1) / kWarpSize) {}

  void run() {
    homes_[code_.thread].varies = true;
    Block block = e_.region([&] {
      emit_counted_loop(e_, whole(warps_),
                        [&](Value warp) { e_.store({kWords, missed_}, memory_.indices(warp), bits(0)); });
      spread(code_.body, {}, [] {});
    });
    assign_memory(block);
    append(std::move(block));
  }

 private:
  using Code = std::function<void()>;

  // Some threads of the block, as a word of bits for each warp. Without one, all of them.
  struct Mask {
    int word = -1;
    Variable anyone;
  };
  // Where the phases get a value from. One from outside the threads' code has neither.
  struct Home {
    std::optional<Instruction> recipe;
    int slot = -1;
    int cost = 0;
    bool varies = false;
  };
  struct Slot {
    Type type;
    int first_phase;
    int last_phase;
    bool is_read = false;
  };
  // The threads come to a meeting at the end of the phase.
  struct Arrival {
    Variable awaited;  // By those of one warp.
    bool awaits_all;
    int32_t position;
  };
  struct Phase {
    Value warp;
    Value lane;
    Value present;
    std::map<int32_t, Value> values;
    std::vector<std::pair<Mask, Variable>> ballots;
    std::optional<Arrival> arrival;
  };

  void append(Block block) { e_.block().insert(e_.block().instructions.size(), std::move(block)); }
  Value whole(int number) { return e_.number(Type::I32, number); }
  Value bits(uint32_t number) { return e_.number(Type::U32, number); }
  Value is_set(Value word) { return e_.apply(Op::Ne, word, bits(0)); }
  Value bit_of(Value lane) { return e_.apply(Op::Shl, bits(1), e_.cast(lane, Type::U32)); }
  Value is_present(Value lane) { return is_set(e_.apply(Op::And, phase_.present, bit_of(lane))); }
  Value thread_in(Value lane) { return e_.apply(Op::Add, e_.apply(Op::Mul, phase_.warp, whole(kWarpSize)), lane); }
  void include(Variable word, Value more) { e_.set(word, e_.apply(Op::Or, e_.get(word), more)); }
  Value load_word(int word) { return e_.load(Type::U32, {kWords, word}, memory_.indices(phase_.warp)); }
  void store_word(int word, Value value) { e_.store({kWords, word}, memory_.indices(phase_.warp), value); }
  Mask new_mask() { return {word_count_++, e_.new_variable(Type::U32)}; }

  // Emits a phase.
  void for_each_thread(Mask mask, const Code& code) {
    ++phase_number_;
    phase_ = {};
    Block warps = e_.region([&] {
      emit_counted_loop(e_, whole(warps_), [&](Value warp) {
        phase_.warp = warp;
        run_warp(mask, code);
      });
    });
    for (const auto& [target, votes] : phase_.ballots) e_.set(target.anyone, bits(0));
    append(std::move(warps));
  }

  void run_warp(Mask mask, const Code& code) {
    phase_.present = mask.word < 0 ? existing_lanes() : load_word(mask.word);
    Block lanes = e_.region([&] {
      emit_counted_loop(e_, whole(std::min(kWarpSize, code_.block_size)), [&](Value lane) {
        phase_.lane = lane;
        phase_.values[code_.thread.id] = thread_in(lane);
        e_.when(is_present(lane), code);
      });
    });
    for (const auto& [target, votes] : phase_.ballots) e_.set(votes, bits(0));
    if (phase_.arrival) e_.set(phase_.arrival->awaited, bits(phase_.arrival->awaits_all ? ~0U : 0));
    e_.branch(is_set(phase_.present), std::move(lanes), {});
    for (const auto& [target, votes] : phase_.ballots) {
      store_word(target.word, e_.get(votes));
      include(target.anyone, e_.get(votes));
    }
    if (phase_.arrival) check(*phase_.arrival);
  }

  Value existing_lanes() {
    const Value count = e_.apply(Op::Max, e_.apply(Op::Sub, code_.threads, thread_in(whole(0))), whole(0));
    const Value some = e_.apply(Op::Sub, bit_of(count), bits(1));
    const Value all = bits(~0U);
    return e_.select(e_.apply(Op::Lt, count, whole(kWarpSize)), some, all);
  }

  void check(const Arrival& arrival) {
    const Value missed = load_word(missed_);
    report_divergence(signature_, e_, is_set(e_.apply(Op::And, missed, phase_.present)), arrival.position);
    const Value absent = e_.apply(Op::Not, phase_.present);
    store_word(missed_, e_.apply(Op::Or, missed, e_.apply(Op::And, e_.get(arrival.awaited), absent)));
  }

  // After this phase, `target` has the threads that vote for.
  void vote(Mask target, Value choice) {
    const Variable votes = e_.new_variable(Type::U32);
    phase_.ballots.emplace_back(target, votes);
    const Value own = bit_of(phase_.lane);
    include(votes, e_.select(choice, own, bits(0)));
  }

  int new_slot(Type type) {
    slots_.push_back({type, std::numeric_limits<int>::max(), 0});
    return static_cast<int>(slots_.size()) - 1;
  }

  void write(int slot, Value value) {
    slots_[slot].first_phase = std::min(slots_[slot].first_phase, phase_number_);
    slots_[slot].last_phase = phase_number_;
    e_.store({kSlots, slot}, memory_.indices(fetch(code_.thread)), value);
  }

  Value read(int slot, Value thread) {
    slots_[slot].last_phase = phase_number_;
    slots_[slot].is_read = true;
    return e_.load(slots_[slot].type, {kSlots, slot}, memory_.indices(thread));
  }

  // All are fetched first, since a loop may swap what it carries.
  void write_all(std::span<const Value> targets, std::vector<Value> values) {
    for (Value& value : values) value = fetch(value);
    for (size_t i = 0; i < targets.size(); ++i) write(homes_.at(targets[i]).slot, values[i]);
  }

  void define(Value name, Value value) {
    phase_.values[name.id] = value;
    homes_[name].slot = new_slot(name.type);
    write(homes_.at(name).slot, value);
  }

  // The value as this phase has it.
  Value fetch(Value name) {
    if (const auto found = phase_.values.find(name.id); found != phase_.values.end()) return found->second;
    const Home& home = homes_.at(name);
    if (home.slot >= 0) return phase_.values[name.id] = read(home.slot, fetch(code_.thread));
    if (!home.recipe) return name;
    Instruction copy = *home.recipe;
    for (Value& operand : copy.operands) operand = fetch(operand);
    const Value value = copy.results[0] = e_.task().new_value(name.type);
    e_.append(std::move(copy));
    return phase_.values[name.id] = value;
  }

  void fetch_inputs(Instruction& instruction) {
    for (Value& operand : instruction.operands) operand = fetch(operand);
    for (Block& region : instruction.regions) {
      for (Instruction& inner : region.instructions) fetch_inputs(inner);
      for (Value& yield : region.yields) yield = fetch(yield);
    }
  }

  bool keep_recipe(const Instruction& instruction) {
    if (!is_pure(instruction.op)) return false;
    Home home{.cost = 1};
    for (const Value operand : instruction.operands) {
      if (homes_.at(operand).slot >= 0) return false;
      home.cost += homes_.at(operand).cost;
      home.varies = home.varies || homes_.at(operand).varies;
    }
    // What all threads share is hoisted out of their loops.
    if (home.varies) home.cost += info(instruction.op).cost;
    if (home.cost > kMaxRecipeCost) return false;
    home.recipe = instruction;
    homes_[instruction.result()] = std::move(home);
    return true;
  }

  void place(Instruction& instruction) {
    if (keep_recipe(instruction)) return;
    fetch_inputs(instruction);
    const std::vector<Value> results = instruction.results;
    e_.set_position(instruction.position);
    e_.append(std::move(instruction));
    for (const Value result : results) define(result, result);
  }

  // `last` is for each thread to do at the end.
  void spread(Block& block, Mask mask, const Code& last) {
    std::span<Instruction> rest = block.instructions;
    Code first = [] {};
    while (true) {
      const std::span<Instruction> plain(rest.begin(), std::ranges::find_if(rest, has_meeting));
      const auto phase = [&, opening = std::exchange(first, [] {})](const Code& closing) {
        for_each_thread(mask, [&] {
          opening();
          for (Instruction& instruction : plain) place(instruction);
          closing();
        });
      };
      if (plain.size() == rest.size()) return phase(last);
      Instruction& next = rest[plain.size()];
      rest = rest.subspan(plain.size() + 1);
      e_.set_position(next.position);
      if (next.op == Op::If) spread_branch(next, phase);
      if (next.op == Op::Loop) spread_loop(next, phase);
      if (next.op == Op::Meet) first = meet(next, phase);
    }
  }

  // Emits the phase that leads up to an instruction, with this code at its end.
  using Approach = std::function<void(const Code&)>;

  void spread_branch(Instruction& branch, const Approach& approach) {
    for (const Value result : branch.results) homes_[result].slot = new_slot(result.type);
    std::vector<std::pair<Block*, Mask>> arms;
    approach([&] {
      const Value condition = fetch(branch.operands[0]);
      for (Block& arm : branch.regions) {
        if (arm.instructions.empty()) {
          write_all(branch.results, arm.yields);
        } else {
          vote(arms.emplace_back(&arm, new_mask()).second,
               &arm == branch.regions.data() ? condition : e_.apply(Op::Not, condition));
        }
      }
    });
    for (const auto& entry : arms) {
      e_.when(is_set(e_.get(entry.second.anyone)),
              [&] { spread(*entry.first, entry.second, [&] { write_all(branch.results, entry.first->yields); }); });
    }
  }

  void spread_loop(Instruction& loop, const Approach& approach) {
    Block& body = loop.regions[0];
    const Value index = body.arguments[0];
    const Value begin = loop.operands[0];
    const Value end = loop.operands[1];
    for (size_t i = 0; i < loop.results.size(); ++i) {
      const int slot = new_slot(loop.results[i].type);
      for (const Value name : {loop.results[i], body.arguments[i + 1]}) homes_[name].slot = slot;
    }
    const Mask looping = new_mask();
    const auto vote_if_before_end = [&](Value willing, Value next) {
      vote(looping, e_.apply(Op::And, willing, e_.apply(Op::Lt, next, fetch(end))));
    };
    approach([&] {
      write_all(loop.results, {loop.initial().begin(), loop.initial().end()});
      const Value willing = e_.number(Type::Bool, 1);
      vote_if_before_end(willing, fetch(begin));
    });

    const int first_phase = phase_number_ + 1;
    Block round = e_.region([&] {
      const Value count = e_.block().arguments.emplace_back(e_.task().new_value(Type::I64));
      body.instructions.insert(body.instructions.begin(), {.op = Op::Add,
                                                           .results = {index},
                                                           .operands = {begin, e_.cast(count, index.type)},
                                                           .position = loop.position});
      spread(body, looping, [&] {
        const Value willing = fetch(body.yields[0]);
        const Value own = fetch(index);
        vote_if_before_end(willing, e_.apply(Op::Add, own, e_.number(index.type, 1)));
        write_all(loop.results, {body.yields.begin() + 1, body.yields.end()});
      });
      e_.block().yields = {is_set(e_.get(looping.anyone))};
    });
    e_.when(is_set(e_.get(looping.anyone)), [&] { emit_endless_loop(e_, std::move(round)); });
    // What the loop reads from before it must last for all its trips.
    for (Slot& slot : slots_) {
      if (slot.first_phase < first_phase && slot.last_phase >= first_phase) slot.last_phase = phase_number_;
    }
  }

  // Gives what each thread does first when it goes on.
  Code meet(const Instruction& meeting, const Approach& approach) {
    const Meeting kind = meeting_of(meeting);
    const std::vector<Value>& operands = meeting.operands;
    const auto arrive = [&](const Code& contribute) {
      approach([&] {
        const Arrival arrival{e_.new_variable(Type::U32), has_barrier(meeting), meeting.position};
        phase_.arrival = arrival;
        if (!arrival.awaits_all) include(arrival.awaited, fetch(operands[0]));
        contribute();
      });
    };
    if (kind == Meeting::Ballot) {
      const Mask in_favour = new_mask();
      arrive([&] { vote(in_favour, fetch(operands[1])); });
      return [this, &meeting, in_favour] { define(meeting.result(), load_word(in_favour.word)); };
    }
    if (kind == Meeting::Shuffle) {
      const int slot = new_slot(meeting.result().type);
      arrive([&] { write(slot, fetch(operands[1])); });
      return [this, &meeting, slot] { define(meeting.result(), receive(slot, fetch(meeting.operands[2]))); };
    }
    const Variable count = e_.declare(whole(0));
    arrive([&] {
      if (kind != Meeting::Count) return;
      const Value own = e_.cast(fetch(operands[0]), Type::I32);
      e_.set(count, e_.apply(Op::Add, e_.get(count), own));
    });
    if (kind == Meeting::Count) e_.emit({.op = Op::Cast, .results = meeting.results, .operands = {e_.get(count)}});
    return [] {};
  }

  Value receive(int slot, Value source) {
    const Value lane = e_.apply(Op::And, source, whole(kWarpSize - 1));
    const Value has_come = is_present(lane);
    const Value none = e_.number(slots_[slot].type, 0);
    return e_.branch(has_come, e_.region([&] { e_.block().yields = {read(slot, thread_in(lane))}; }),
                     {.yields = {none}})[0];
  }

  // Slots that are never in use together share a component.
  std::vector<Place> place_slots() {
    std::multimap<int, size_t> by_start;
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      if (slots_[slot].is_read) by_start.emplace(slots_[slot].first_phase, slot);
    }
    std::vector<Place> places(slots_.size());
    std::map<Type, std::multimap<int, int>> components;  // By the last phase that uses each.
    for (const auto& [start, slot] : by_start) {
      std::multimap<int, int>& pool = components[slots_[slot].type];
      const bool reuses = !pool.empty() && pool.begin()->first < start;
      places[slot].component = reuses ? pool.extract(pool.begin()).mapped() : static_cast<int>(pool.size());
      pool.emplace(slots_[slot].last_phase, places[slot].component);
    }
    std::map<Type, int> buffers;
    for (const auto& [type, pool] : components) {
      buffers[type] = memory_.add("the locals of a block", type, warps_ * kWarpSize, static_cast<int>(pool.size()));
    }
    for (const auto& [start, slot] : by_start) places[slot].buffer = buffers.at(slots_[slot].type);
    return places;
  }

  void assign_memory(Block& block) {
    const std::vector<Place> places = place_slots();
    const int words = memory_.add("the masks of a block", Type::U32, warps_, word_count_);
    rewrite_nested(e_.task(), block, [&](Emitter& emitter, Instruction& instruction) {
      Place& place = instruction.place;
      if (is_access(instruction.op) && place.buffer == kSlots) {
        if (!slots_[place.component].is_read) return;
        place = places[place.component];
      }
      if (place.buffer == kWords) place.buffer = words;
      emitter.append(std::move(instruction));
    });
  }

  Signature& signature_;
  Emitter& e_;
  WorkerMemory& memory_;
  ThreadCode code_;
  int warps_;
  int word_count_ = 0;
  int missed_ = word_count_++;  // The word of the threads that were waited for in vain.
  ValueMap<Home> homes_;
  std::vector<Slot> slots_;
  int phase_number_ = 0;
  Phase phase_;
};

}  // namespace

void emit_in_lockstep(Signature& signature, Emitter& emitter, WorkerMemory& memory, ThreadCode code) {
  Lockstep(signature, emitter, memory, std::move(code)).run();
}

}  // namespace pullback::compiler
