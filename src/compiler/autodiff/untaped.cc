#include "compiler/autodiff/untaped.h"

#include <algorithm>
#include <deque>

#include "compiler/analysis/distances.h"
#include "compiler/analysis/sharing.h"
#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/atomics.h"
#include "compiler/autodiff/decompositions.h"
#include "compiler/autodiff/extremes.h"
#include "compiler/autodiff/prepare.h"
#include "compiler/ir/emitter.h"
#include "compiler/passes/pipeline.h"
#include "core/fail.h"

namespace pullback::compiler {
namespace {

constexpr std::string_view kCure = "Launch it inside `with ti.ad.Tape(loss)` instead, which saves what is needed.";

// Makes the rehearsals and the reverses.
class Planner {
 public:
  Planner(const Signature& signature, const WorkBuffers& work, std::span<const int> changing)
      : signature_(signature), work_(work), changing_(changing) {}

  // Last first, since a task is rehearsed for the sake of those after it.
  std::vector<UntapedTask> plan(std::span<const Task> forward) {
    std::vector<UntapedTask> tasks(forward.size());
    for (size_t task = tasks.size(); task-- > 0;) tasks[task] = plan(forward[task]);
    return tasks;
  }

 private:
  bool is_local(const Instruction& access) const { return is_rehearsed(signature_.buffers[access.place.buffer]); }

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
      const int buffer = instruction.place.buffer;
      if (instruction.op == Op::Report) return;
      if (instruction.op == Op::Lost) {
        instruction.operands.pop_back();
        instruction.op = Op::Cast;
      } else if (is_write(instruction.op) && !wanted_locals_.contains(buffer) && !work_.contains(buffer)) {
        if (instruction.results.empty()) return;
        instruction.operands.pop_back();
        instruction.op = Op::Load;
      }
      emitter.append(std::move(instruction));
    });
    clean_up(signature_, task);
    return task;
  }

  std::vector<Value> values_to_keep(const Task& task) const {
    const ValueMap<const Instruction*> definitions = find_definitions(task);
    std::vector<Value> kept = find_unrepeatable(signature_, task);
    std::erase_if(kept, [&](Value value) { return !is_local(*definitions.at(value)); });
    walk(task.body, [&](const Instruction& access) {
      if (is_access(access.op) && std::ranges::count(changing_, access.place.buffer) != 0)
        kept.insert(kept.end(), access.results.begin(), access.results.end());
    });
    return kept;
  }

  UntapedTask plan(const Task& forward) {
    std::vector<Value> kept = values_to_keep(forward);
    const Task task = kept.empty() ? forward : keep_needed(signature_, forward, kept).task;
    UntapedTask untaped{.reverse = reverse(signature_, task, std::vector(signature_.buffers.size(), StoreRule::Zero))};
    want_locals_of(untaped.reverse);
    untaped.rehearsal = rehearsal_of(task);
    while (want_locals_of(untaped.rehearsal)) untaped.rehearsal = rehearsal_of(task);
    return untaped;
  }

  const Signature& signature_;
  const WorkBuffers& work_;
  std::span<const int> changing_;
  std::set<int> wanted_locals_;
};

// The results of the atomics at which iterations meet in no fixed order.
std::vector<Value> find_unordered(const Task& task) {
  std::vector<Value> results;
  if (task.ordered) return results;
  const Accesses accesses(task);
  const std::vector<Sharing> sharing = find_sharing(task, accesses);
  for (const Access& access : accesses.all()) {
    if (sharing[access.number] != Sharing::Owned)
      std::ranges::copy(access.instruction->results, std::back_inserter(results));
  }
  return results;
}

bool uses_parameter(const Task& task, int parameter) {
  bool found = false;
  walk(task.body, [&](const Instruction& each) {
    found = found || (each.op == Op::Param && std::cmp_equal(each.immediate, parameter));
  });
  return found;
}

std::deque<Accesses> accesses_of(const Kernel& kernel) { return {kernel.tasks.begin(), kernel.tasks.end()}; }

}  // namespace

UntapedKernel::UntapedKernel(Kernel kernel) : kernel_(std::move(kernel)) {
  for (Task& task : kernel_.tasks) {
    expand_decompositions(kernel_.signature, task);
    clean_up(kernel_.signature, task);
    ValueMap<bool>& unordered = unordered_.emplace_back();
    for (const Value result : find_unordered(task)) {
      unordered[result] = true;
      showing_order_.insert(unordered_.size() - 1);
    }
    set_extremes_aside(kernel_.signature, task);
    normalise_atomics(kernel_.signature, task);
  }
  Kernel forward = kernel_;
  WorkBuffers work(forward.signature);
  add_claims(forward, work);
  plain_ = {.tasks = Planner(forward.signature, work, {}).plan(forward.tasks), .work = work.all()};
  plain_.signature = std::move(forward.signature);
  find_hazards();
  find_needs(forward.tasks);
}

void UntapedKernel::find_hazards() {
  const std::deque<Accesses> all = accesses_of(kernel_);
  std::set<Place> extremes;  // So far.
  for (size_t task = 0; task < all.size(); ++task) {
    const Task& forward = kernel_.tasks[task];
    const Accesses& accesses = all[task];
    const Dependences dependences(kernel_.signature, forward, accesses);
    const Distances distances(forward, dependences);
    // Without a race, an element that a loop both reads and writes belongs to one iteration.
    const auto may_follow = [&](const Access& read, const Access& write) {
      if (&read == &write || accesses.may_follow(read, write)) return true;
      if (!forward.ordered || !accesses.may_meet(read, write)) return false;
      const std::optional<Distance> distance = distances.between(read, write);
      return distance && distance->may_be_forwards(forward.axes.size());
    };
    for (const Access& read : accesses.all()) {
      if (is_extreme(*read.instruction) && (forward.ordered || !read.loops.empty())) extremes.insert(read.place());
    }
    for (const Access& read : accesses.all()) {
      const Instruction& reader = *read.instruction;
      if (is_extreme(reader)) extremes.insert(read.place());
      if ((reader.results.empty() && !is_extreme(reader)) ||
          is_rehearsed(kernel_.signature.buffers[reader.place.buffer]) || reader.place.plane != Plane::Primal)
        continue;
      for (size_t later = task; later < all.size(); ++later) {
        if (!all[later].is_written(read.place())) continue;
        for (const int number : all[later].to(read.place())) {
          const Access& write = all[later].all()[number];
          const bool is_rival = is_extreme(*write.instruction);
          if (!write.writes() || (is_extreme(reader) && is_rival && reader.combine == write.instruction->combine) ||
              (later == task && !may_follow(read, write)))
            continue;
          // The final value of an extreme does not tell who had the lead in between.
          const bool hides_lead = is_extreme(reader) || (is_rival && extremes.contains(read.place()));
          hazards_.push_back({task, read.number, later, number, hides_lead});
          if (hides_lead) hiding_lead_.insert(hazards_.size() - 1);
        }
      }
    }
  }
}

void UntapedKernel::find_needs(std::span<const Task> forward) {
  const int seed = kernel_.signature.seed_parameter;
  auto next = hazards_.begin();
  for (size_t task = 0; task < forward.size(); ++task) {
    const UntapedTask& plain = plain_.tasks[task];
    needs_draws_ = needs_draws_ || uses_parameter(plain.rehearsal, seed) || uses_parameter(plain.reverse, seed);
    const std::span own(
        next, std::find_if(next, hazards_.end(), [&](const Hazard& each) { return each.reading_task != task; }));
    next += std::ssize(own);
    if (own.empty() && !shows_order(task)) continue;

    const Accesses accesses(kernel_.tasks[task]);
    std::vector<Value> reads;
    for (const Access& access : accesses.all())
      std::ranges::copy(access.instruction->results, std::back_inserter(reads));
    keep_needed(plain_.signature, forward[task], reads);
    ValueMap<bool> needed;
    for (const Value value : reads) needed[value] = true;
    const ValueMap<const Instruction*> rehearsed = find_definitions(plain.rehearsal);
    const auto is_needed = [&](const Access& access) {
      return std::ranges::any_of(access.instruction->results,
                                 [&](Value value) { return needed.at(value) || rehearsed.at(value) != nullptr; });
    };
    for (Hazard& hazard : own) hazard.matters = hazard.matters || is_needed(accesses.all()[hazard.read]);
    needs_order_ = needs_order_ || std::ranges::any_of(accesses.all(), [&](const Access& access) {
                     return is_needed(access) && unordered_[task].at(access.instruction->result());
                   });
  }
}

UntapedReverse UntapedKernel::reverse_with_recovery(const Damage& damage) const {
  const std::deque<Accesses> all = accesses_of(kernel_);
  std::vector<Suspects> suspects(all.size());
  std::set<int> unsettled;
  for (size_t number = 0; number < hazards_.size(); ++number) {
    if (!damage.hazards[number]) continue;
    const Hazard& hazard = hazards_[number];
    const Instruction& write = *all[hazard.writing_task].all()[hazard.write].instruction;
    if (hiding_lead_.contains(number)) unsettled.insert(write.place.buffer);
    for (const Value value : all[hazard.reading_task].all()[hazard.read].instruction->results) {
      std::optional<Loss>& loss = suspects[hazard.reading_task].overwritten[value];
      if (!loss) loss = {Loss::Kind::Overwritten, write.place.buffer, write.position};
    }
  }
  Kernel forward = kernel_;
  for (size_t number = 0; number < all.size(); ++number) {
    Task& task = forward.tasks[number];
    suspects[number].unordered = unordered_[number];
    for (const int buffer : unsettled) take_extremes_back(task, buffer);
    // They become comparisons and stores, and the loads that come with those are new.
    const int32_t first_new = task.value_count;
    normalise_atomics(forward.signature, task);
    walk(task.body, [&](const Instruction& load) {
      if (load.op == Op::Load && load.result().id >= first_new)
        suspects[number].overwritten[load.result()] = {Loss::Kind::Overwritten, load.place.buffer, load.position};
    });
  }
  WorkBuffers work(forward.signature);
  add_claims(forward, work);
  Recovery recovery = add_recovery(forward, suspects, {damage.lost_draws, damage.is_strict}, work);
  std::vector<UntapedTask> tasks = Planner(forward.signature, work, recovery.changing).plan(forward.tasks);
  return {std::move(forward.signature), std::move(tasks), work.all(), std::move(recovery)};
}

void refuse_loss(const Signature& signature, const Loss& loss) {
  const std::string& kernel = signature.name;
  std::string what = fmt::format(
      "the random numbers that {0} drew, and those are only known for its last launch with these arguments", kernel);
  if (loss.kind == Loss::Kind::Overwritten) {
    what = fmt::format("a value of {} that {} reads and then overwrites, so it is no longer in memory",
                       signature.buffers[loss.buffer].name, kernel);
  } else if (loss.kind == Loss::Kind::Order) {
    what = "the result of an atomic that iterations share, which depends on the order in which threads came to it";
  }
  fail<GradientError>("{}.grad() needs {}. {}\n{}", kernel, what, kCure,
                      signature.positions[loss.position].to_string());
}

}  // namespace pullback::compiler
