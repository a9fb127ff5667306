#include "compiler/autodiff/untaped.h"

#include <algorithm>
#include <deque>
#include <set>

#include "compiler/analysis/distances.h"
#include "compiler/autodiff/atomics.h"
#include "compiler/autodiff/decompositions.h"
#include "compiler/autodiff/prepare.h"
#include "compiler/ir/emitter.h"
#include "compiler/passes/pipeline.h"
#include "core/fail.h"

namespace pullback::compiler {
namespace {

constexpr std::string_view kCure = "Launch it inside `with ti.ad.Tape(loss)` instead, which saves what is needed.";

// Whether a write of the same iteration, or of a later one in a serial loop, is sure to land on what `load` read.
bool surely_follows(const Task& task, const Accesses& accesses, const Access& load, const Access& write) {
  if (load.indices != write.indices) return false;
  const auto [in_load, in_write] = std::ranges::mismatch(load.arms, write.arms);
  if (load.number <= write.number) return in_load == load.arms.end() || in_write == write.arms.end();
  if (!write.arms.empty()) return false;
  if (task.ordered && !task.axes.empty() && accesses.is_invariant(load)) return true;
  const size_t loops = common_loops(load, write);
  return loops != 0 && std::cmp_less(accesses.level(load), loops);
}

class Planner {
 public:
  explicit Planner(const Kernel& kernel) : signature_(kernel.signature) {
    plan_.tasks.reserve(kernel.tasks.size());
    for (Task task : kernel.tasks) {
      races_.push_back(task.ordered);
      expand_decompositions(signature_, task);
      normalise_atomics(signature_, task);
      accesses_.emplace_back(plan_.tasks.emplace_back(UntapedTask{.forward = std::move(task)}).forward);
    }
  }

  // Last first, since a task is rehearsed for the sake of those after it.
  UntapedReverse run() {
    for (size_t task = plan_.tasks.size(); task-- > 0;) {
      make_tasks(plan_.tasks[task]);
      refuse_random_numbers(plan_.tasks[task].rehearsal);
      refuse_random_numbers(plan_.tasks[task].reverse);
      check_overwrites(task);
    }
    return std::move(plan_);
  }

 private:
  bool is_local(const Instruction& access) const {
    const Buffer& buffer = signature_.buffers[access.place.buffer];
    return buffer.is_local || buffer.is_scratch;
  }

  // Gives whether any was new.
  bool want_locals_of(const Task& task) {
    const size_t before = wanted_locals_.size();
    for (const auto& [begin, end] : task.axes) {
      for (const Bound bound : {begin, end}) {
        if (bound.kind == Bound::Kind::Local) wanted_locals_.insert(bound.value);
      }
    }
    walk(task.body, [&](const Instruction& access) {
      if (is_access(access.op) && !access.results.empty() && is_local(access) && access.place.plane == Plane::Primal) {
        wanted_locals_.insert(access.place.buffer);
      }
    });
    return wanted_locals_.size() != before;
  }

  Task rehearsal_of(Task task) const {
    rewrite_nested(task, task.body, [&](Emitter& emitter, Instruction& instruction) {
      if (instruction.op == Op::Report) return;
      if (is_write(instruction.op) && !wanted_locals_.contains(instruction.place.buffer)) {
        if (instruction.results.empty()) return;
        instruction.operands.pop_back();
        instruction.op = Op::Load;
      }
      emitter.append(std::move(instruction));
    });
    clean_up(signature_, task);
    return task;
  }

  void make_tasks(UntapedTask& untaped) {
    const ValueMap<const Instruction*> definitions = find_definitions(untaped.forward);
    std::vector<Value> kept = find_unrepeatable(signature_, untaped.forward);
    std::erase_if(kept, [&](Value value) { return !is_local(*definitions.at(value)); });
    const Task task = kept.empty() ? untaped.forward : keep_needed(signature_, untaped.forward, kept).task;
    untaped.reverse = reverse(signature_, task, std::vector(signature_.buffers.size(), StoreRule::Zero));
    want_locals_of(untaped.reverse);
    untaped.rehearsal = rehearsal_of(task);
    while (want_locals_of(untaped.rehearsal)) untaped.rehearsal = rehearsal_of(task);
  }

  void refuse_random_numbers(const Task& task) const {
    walk(task.body, [&](const Instruction& instruction) {
      if (instruction.op != Op::Param || std::cmp_not_equal(instruction.immediate, signature_.seed_parameter)) return;
      fail<GradientError>("{0}.grad() needs the random numbers that {0} drew, and only a tape remembers them. {1}",
                          signature_.name, kCure);
    });
  }

  void check_overwrites(size_t task) {
    const Task& forward = plan_.tasks[task].forward;
    const Accesses& accesses = accesses_[task];
    std::vector<std::pair<Hazard, bool>> found;  // With whether each is sure.
    std::vector<Value> suspects;
    const bool has_blocks = std::ranges::any_of(signature_.buffers, &Buffer::is_scratch);
    const Dependences dependences(signature_, forward, accesses);
    const Distances distances(forward, dependences);
    // A loop that runs in order because it races gets no benefit of the doubt.
    const auto follows_in_race = [&](const Access& load, const Access& write) {
      if (!races_[task] || !accesses.may_meet(load, write)) return false;
      const std::optional<Distance> distance = distances.between(load, write);
      return distance && distance->may_be_forwards(forward.axes.size());
    };
    for (const Access& load : accesses.all()) {
      if (load.instruction->results.empty() || is_local(*load.instruction) || load.place().plane != Plane::Primal)
        continue;
      const size_t before = found.size();
      for (size_t later = task; later < accesses_.size(); ++later) {
        if (!accesses_[later].is_written(load.place())) continue;
        for (const int number : accesses_[later].to(load.place())) {
          const Access& write = accesses_[later].all()[number];
          if (!write.writes()) continue;
          const bool sure =
              later == task && (surely_follows(forward, accesses, load, write) || follows_in_race(load, write) ||
                                (has_blocks && accesses.may_follow(load, write)));
          // Without a race, an element that a loop both reads and writes belongs to one iteration.
          const bool in_order = later != task || (load.loops.empty() && write.loops.empty() && !forward.ordered &&
                                                  accesses.may_follow(load, write));
          if (sure || in_order) found.emplace_back(Hazard{task, load.number, later, write.number}, sure);
        }
      }
      if (found.size() != before) suspects.push_back(load.instruction->result());
    }
    if (suspects.empty()) return;

    keep_needed(signature_, forward, suspects);
    ValueMap<bool> needed;
    for (const Value value : suspects) needed[value] = true;
    const ValueMap<const Instruction*> rehearsed = find_definitions(plan_.tasks[task].rehearsal);
    for (const auto& [hazard, sure] : found) {
      const Value value = accesses.all()[hazard.load].instruction->result();
      if (rehearsed.at(value) == nullptr && !needed.at(value)) continue;
      if (sure) refuse_lost_value(signature_, *accesses.all()[hazard.write].instruction);
      plan_.hazards.push_back(hazard);
    }
  }

  const Signature& signature_;
  UntapedReverse plan_;
  std::deque<Accesses> accesses_;
  std::vector<bool> races_;  // By task.
  std::set<int> wanted_locals_;
};

}  // namespace

UntapedReverse reverse_without_tape(const Kernel& kernel) { return Planner(kernel).run(); }

void refuse_lost_value(const Signature& signature, const Instruction& write) {
  fail<GradientError>(
      "{0}.grad() needs a value of {1} that {0} reads and then overwrites, so it is no longer in memory. {2}\n{3}",
      signature.name, signature.buffers[write.place.buffer].name, kCure,
      signature.positions[write.position].to_string());
}

}  // namespace pullback::compiler
