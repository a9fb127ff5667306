#include "compiler/probe.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "compiler/ir/emitter.h"
#include "compiler/ir/parameters.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/pipeline.h"

namespace pullback::compiler {
namespace {

// Each use that writes takes memory for its marks. Beyond this many, no stores count as sharing their value.
constexpr size_t kMaxUses = 4;

// Accesses that may meet one another, and so share their marks.
struct Group {
  std::vector<int> members;
  std::vector<size_t> axes;  // Along the others they all have one index, which need not be told apart.
  /// Of those that write. Each has two planes of marks: for the highest iteration, and for the lowest if the use
  /// commutes. Otherwise the second has the value that was stored.
  std::vector<Use> uses;
};

std::vector<std::vector<int>> join(size_t count, std::span<const Conflict> conflicts) {
  std::vector<int> parents(count);
  std::iota(parents.begin(), parents.end(), 0);
  const auto root = [&](int number) {
    while (parents[number] != number) number = parents[number] = parents[parents[number]];
    return number;
  };
  std::set<int> suspects;
  for (const Conflict& conflict : conflicts) {
    suspects.insert({conflict.write, conflict.other});
    parents[root(conflict.other)] = root(conflict.write);
  }
  std::map<int, std::vector<int>> by_root;
  for (const int number : suspects) by_root[root(number)].push_back(number);
  std::vector<std::vector<int>> joined;
  joined.reserve(by_root.size());
  for (auto& [number, members] : by_root) joined.push_back(std::move(members));
  return joined;
}

class ProbeWriter {
 public:
  ProbeWriter(const Signature& signature, const Task& task, const Accesses& accesses, std::span<const Use> uses,
              Probe::Purpose purpose)
      : original_(task),
        accesses_(accesses),
        uses_(uses.begin(), uses.end()),
        names_(purpose == Probe::Purpose::Name),
        probe_{.signature = signature},
        group_numbers_(uses.size(), -1) {
    Signature& own = probe_.signature;
    probe_.pass = own.add_parameter(Type::I32);
    probe_.base = own.add_parameter(Type::I64);
    probe_.span = own.add_parameter(Type::I64);
    for (size_t axis = 0; axis < task.axes.size(); ++axis) {
      probe_.begins.push_back(own.add_parameter(Type::I64));
      probe_.extents.push_back(own.add_parameter(Type::I64));
    }
    probe_.stride = std::ssize(uses);
    marks_.buffer = static_cast<int>(own.buffers.size());
    own.buffers.push_back({.name = "marks", .type = Type::I64, .layout = Layout({{0, 1, 1}}, 1)});
    constexpr int kOnlyAxis[] = {0};
    open_axes(own, marks_.buffer, kOnlyAxis, kOnlyAxis);
  }

  Probe write(std::span<const Conflict> conflicts) {
    find_groups(conflicts);
    do {
      slice();
    } while (keep_more_writes());
    guard_accesses();
    probe_.task.ordered = names_;
    probe_.task.joins_rows = false;
    optimise(probe_.signature, probe_.task);
    return std::move(probe_);
  }

 private:
  // The components of a vector give groups that are alike, of which one can stand for all.
  void find_groups(std::span<const Conflict> conflicts) {
    const AffineForms forms(original_);
    std::set<std::vector<int64_t>> seen;
    for (std::vector<int>& members : join(uses_.size(), conflicts)) {
      Group group{.members = std::move(members)};
      find_uses(group);
      if (!names_ && !seen.insert(outline_of(group)).second) continue;
      const Access& first = accesses_.all()[group.members.front()];
      std::vector<Length>& area = probe_.areas.emplace_back(1, Length{2 * std::ssize(group.uses)});
      if (!names_ && group.uses == std::vector{Use{}}) area[0].value = 1;
      for (size_t axis = 0; axis < first.indices.size(); ++axis) {
        const auto agrees = [&](int number) { return accesses_.all()[number].indices[axis] == first.indices[axis]; };
        if (forms.level(first.indices[axis]) == AffineForms::kInvariant && std::ranges::all_of(group.members, agrees))
          continue;
        group.axes.push_back(axis);
        area.push_back(buffer_of(first.place()).extent(static_cast<int>(axis)));
      }
      for (const int number : group.members) {
        group_numbers_[number] = static_cast<int>(groups_.size());
        if (uses_[number] != uses_[first.number]) probe_.passes = 2;
      }
      groups_.push_back(std::move(group));
    }
  }

  void find_uses(Group& group) {
    const auto collect = [&] {
      std::set<Use> uses;
      for (const int number : group.members) {
        if (uses_[number].op != Op::Load) uses.insert(uses_[number]);
      }
      group.uses.assign(uses.begin(), uses.end());
    };
    collect();
    if (!names_ && group.uses.size() <= kMaxUses) return;
    for (const int number : group.members) uses_[number].value = -1;
    collect();
  }

  std::vector<int64_t> outline_of(const Group& group) const {
    std::vector<int64_t> outline;
    for (const int number : group.members) {
      const Access& access = accesses_.all()[number];
      outline.insert(outline.end(), {access.place().array(), reinterpret_cast<intptr_t>(access.block),
                                     std::ranges::find(group.uses, uses_[number]) - group.uses.begin(),
                                     uses_[number].commutes() ? 1 : 0});
      for (const Value index : access.instruction->indices()) outline.push_back(index.id);
    }
    return outline;
  }

  void slice() {
    Task& task = probe_.task = original_;
    Block prologue;
    Emitter top(task, prologue);
    begin_iteration(top);
    int next = 0;
    rewrite_nested(task, task.body, [&](Emitter& emitter, Instruction& instruction) {
      if (instruction.op == Op::Report) return;
      if (is_access(instruction.op)) {
        const int number = next++;
        if (group_numbers_[number] >= 0) examine(emitter, instruction, number);
        if (is_write(instruction.op) && !written_.contains(instruction.place)) {
          if (instruction.results.empty()) return;
          instruction = {.op = Op::Load,
                         .results = instruction.results,
                         .operands = {instruction.indices().begin(), instruction.indices().end()},
                         .place = instruction.place};
        }
      }
      emitter.append(std::move(instruction));
    });
    task.body.insert(0, std::move(prologue));
    remove_dead_code(task);
  }

  // What other iterations write need not be seen: to read it is a race, which is found without the value.
  bool keep_more_writes() {
    const ValueMap<const Instruction*> needed = find_definitions(probe_.task);
    const size_t before = written_.size();
    for (const Access& read : accesses_.all()) {
      if (read.instruction->results.empty() || needed.at(read.instruction->result()) == nullptr) continue;
      const auto precedes = [&](const Access& write) { return accesses_.may_follow(write, read); };
      if (read.writes() || accesses_.any_rival(read, Within::Iteration, kWrites, precedes))
        written_.insert(read.place());
    }
    return written_.size() != before;
  }

  // Bad indices are for the task itself to report.
  void guard_accesses() {
    rewrite_nested(probe_.task, probe_.task.body, [&](Emitter& emitter, Instruction& access) {
      if (!is_access(access.op) || access.place == marks_ || access.indices().empty())
        return emitter.append(std::move(access));
      Instruction branch{.op = Op::If, .results = access.results, .operands = {is_inside(emitter, access)}};
      for (Value& result : access.results) result = probe_.task.new_value(result.type);
      branch.regions.push_back({.instructions = {access}, .yields = access.results});
      branch.regions.push_back(emitter.region([&] {
        give_up_on_stray(emitter, access);
        for (const Value result : access.results) emitter.block().yields.push_back(emitter.number(result.type, 0));
      }));
      emitter.emit(std::move(branch));
    });
  }

  const Buffer& buffer_of(Place place) const { return probe_.signature.buffers[place.buffer]; }

  Value parameter(Emitter& emitter, int number) const {
    return emitter.emit(probe_.signature.parameters[number],
                        {.op = Op::Param, .immediate = static_cast<uint64_t>(number)});
  }

  Value value_of(Emitter& emitter, Length length) const {
    return length.is_constant() ? emitter.constant(Type::I32, Scalar::of_int(Type::I32, length.value))
                                : parameter(emitter, length.parameter);
  }

  static Value wide(Emitter& emitter, int64_t number) {
    return emitter.constant(Type::I64, Scalar::of_int(Type::I64, number));
  }

  void begin_iteration(Emitter& emitter) {
    Value number = wide(emitter, 0);
    for (size_t axis = 0; axis < original_.axes.size(); ++axis) {
      const Value index = emitter.cast(original_.body.arguments[axis], Type::I64);
      const Value step = emitter.apply(Op::Sub, index, parameter(emitter, probe_.begins[axis]));
      number = emitter.apply(Op::Add, emitter.apply(Op::Mul, number, parameter(emitter, probe_.extents[axis])), step);
    }
    base_ = parameter(emitter, probe_.base);
    first_own_ = emitter.apply(Op::Mul, number, wide(emitter, probe_.stride));
    last_ = emitter.apply(Op::Sub, parameter(emitter, probe_.span), wide(emitter, 1));
    is_first_pass_ = probe_.passes == 1
                         ? emitter.number(Type::Bool, 1)
                         : emitter.apply(Op::Eq, parameter(emitter, probe_.pass), emitter.number(Type::I32, 0));
    area_starts_.assign(1, emitter.number(Type::I32, Probe::kHeaderCells));
    for (const std::vector<Length>& area : probe_.areas) {
      Value cells = emitter.number(Type::I32, 1);
      for (const Length extent : area) cells = emitter.apply(Op::Mul, cells, value_of(emitter, extent));
      area_starts_.push_back(emitter.apply(Op::Add, area_starts_.back(), cells));
    }
  }

  Value is_inside(Emitter& emitter, const Instruction& access) const {
    Value inside = emitter.number(Type::Bool, 1);
    for (int axis = 0; axis < std::ssize(access.indices()); ++axis) {
      const Value index = emitter.cast(access.operands[axis], Type::U32);
      const Value extent = emitter.cast(value_of(emitter, buffer_of(access.place).extent(axis)), Type::U32);
      inside = emitter.apply(Op::And, inside, emitter.apply(Op::Lt, index, extent));
    }
    return inside;
  }

  void note(Emitter& emitter, int cell, Value value) const {
    emitter.store(marks_, std::array{emitter.number(Type::I32, cell)}, emitter.cast(value, Type::I64));
  }

  // An index that leaves one of several axes may land anywhere in the field.
  void give_up_on_stray(Emitter& emitter, const Instruction& access) const {
    if (!names_ && access.indices().size() > 1) note(emitter, Probe::kFound, wide(emitter, 1));
  }

  void examine(Emitter& emitter, const Instruction& access, int number) const {
    const Value inside = is_inside(emitter, access);
    Block within = emitter.region([&] {
      Block first = emitter.region([&] {
        if (is_write(access.op)) leave_mark(emitter, access, number);
      });
      Block second = emitter.region([&] { look_for_marks(emitter, access, number); });
      emitter.branch(is_first_pass_, std::move(first), std::move(second));
    });
    Block beyond = emitter.region([&] {
      if (is_write(access.op)) give_up_on_stray(emitter, access);
    });
    emitter.branch(inside, std::move(within), std::move(beyond));
  }

  std::array<Value, 1> cell_of(Emitter& emitter, const Instruction& access, int number, ptrdiff_t plane) const {
    const int group = group_numbers_[number];
    Value cell = emitter.number(Type::I32, static_cast<double>(plane));
    for (const size_t axis : groups_[group].axes) {
      const Value extent = value_of(emitter, buffer_of(access.place).extent(static_cast<int>(axis)));
      cell = emitter.apply(Op::Add, emitter.apply(Op::Mul, cell, extent), access.operands[axis]);
    }
    return {emitter.apply(Op::Add, cell, area_starts_[group])};
  }

  // A mark less the base, or such a one counted from the other end, so that the greatest is that of the lowest
  // iteration.
  Value own_mark(Emitter& emitter, int number) const {
    return emitter.apply(Op::Add, first_own_, wide(emitter, number));
  }
  Value mirrored(Emitter& emitter, Value mark) const { return emitter.apply(Op::Sub, last_, mark); }

  void leave_mark(Emitter& emitter, const Instruction& access, int number) const {
    const std::vector<Use>& uses = groups_[group_numbers_[number]].uses;
    const ptrdiff_t plane = 2 * (std::ranges::find(uses, uses_[number]) - uses.begin());
    const auto raise = [&](ptrdiff_t where, Value mark) {
      const Value old =
          emitter.atomic(Op::Max, marks_, cell_of(emitter, access, number, where), emitter.apply(Op::Add, mark, base_));
      return emitter.apply(Op::Sub, old, base_);
    };
    const Value mark = own_mark(emitter, number);
    const Value earlier = raise(plane, mark);
    if (uses_[number].commutes()) return void(raise(plane + 1, mirrored(emitter, mark)));
    if (!names_) return report(emitter, access, number, earlier);

    Value bits = access.operands.back();
    if (is_float(bits.type))
      bits = emitter.emit(bits.type == Type::F32 ? Type::I32 : Type::I64, {.op = Op::Bitcast, .operands = {bits}});
    bits = emitter.cast(bits, Type::I64);
    const std::array stored = cell_of(emitter, access, number, plane + 1);
    emitter.when(emitter.apply(Op::Ne, emitter.load(Type::I64, marks_, stored), bits),
                 [&] { report(emitter, access, number, earlier); });
    emitter.store(marks_, stored, bits);
  }

  void look_for_marks(Emitter& emitter, const Instruction& access, int number) const {
    const auto read = [&](ptrdiff_t plane) {
      return emitter.apply(Op::Sub, emitter.load(Type::I64, marks_, cell_of(emitter, access, number, plane)), base_);
    };
    const std::vector<Use>& uses = groups_[group_numbers_[number]].uses;
    for (ptrdiff_t use = 0; use < std::ssize(uses); ++use) {
      if (uses[use] == uses_[number]) continue;
      report(emitter, access, number, read(2 * use));
      if (uses[use].commutes()) report(emitter, access, number, mirrored(emitter, read(2 * use + 1)));
    }
  }

  // If `mark` is of this run, and of another iteration.
  void report(Emitter& emitter, const Instruction& access, int number, Value mark) const {
    const auto as_size = [&](Value value) { return emitter.cast(value, Type::U64); };
    const Value is_recent = emitter.apply(Op::Le, as_size(mark), as_size(last_));
    const Value is_foreign =
        emitter.apply(Op::Le, as_size(wide(emitter, probe_.stride)), as_size(emitter.apply(Op::Sub, mark, first_own_)));
    emitter.when(emitter.apply(Op::And, is_recent, is_foreign), [&] {
      if (!names_) return note(emitter, Probe::kFound, wide(emitter, 1));
      const Value found = emitter.load(Type::I64, marks_, std::array{emitter.number(Type::I32, Probe::kFound)});
      emitter.when(emitter.apply(Op::Eq, found, wide(emitter, 0)), [&] {
        note(emitter, Probe::kFound, wide(emitter, 1));
        note(emitter, Probe::kMark, own_mark(emitter, number));
        note(emitter, Probe::kOtherMark, mark);
        for (int axis = 0; axis < std::ssize(access.indices()); ++axis)
          note(emitter, Probe::kIndices + axis, access.operands[axis]);
      });
    });
  }

  const Task& original_;
  const Accesses& accesses_;
  std::vector<Use> uses_;
  bool names_;
  Probe probe_;
  Place marks_;
  std::vector<Group> groups_;
  std::vector<int> group_numbers_;  // By access; negative if it is in none.
  std::set<Place> written_;         // What the probe writes as the task does.

  // Values of the probe.
  Value base_;
  Value first_own_;  // These two are less the base: this iteration's lowest mark, and the run's highest.
  Value last_;
  Value is_first_pass_;
  std::vector<Value> area_starts_;
};

}  // namespace

Probe make_probe(const Signature& signature, const Task& task, const Accesses& accesses, std::span<const Use> uses,
                 std::span<const Conflict> conflicts, Probe::Purpose purpose) {
  return ProbeWriter(signature, task, accesses, uses, purpose).write(conflicts);
}

}  // namespace pullback::compiler
