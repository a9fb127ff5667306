#include "compiler/analysis/conflicts.h"

#include <algorithm>
#include <set>

#include "compiler/analysis/distances.h"

namespace pullback::compiler {
namespace {

AccessKinds rivals_of(const Access& write) { return write.only_adds() ? kAllButAdditions : kAllAccesses; }

class Finder {
 public:
  Finder(const Signature& signature, const Task& task, const Accesses& accesses)
      : task_(task),
        accesses_(accesses),
        dependences_(signature, task, accesses),
        distances_(task, dependences_),
        forms_(task) {
    const ValueMap<const Instruction*> definitions = find_definitions(task);
    for (const Access& access : accesses.all()) {
      Use& use = found_.uses.emplace_back(Use{access.instruction->op, access.instruction->combine});
      if (!stores_invariant(access)) continue;
      // Another form of the kernel may give a derivative to a parameter, and so to a local.
      const Value value = access.instruction->operands.back();
      const Buffer& buffer = signature.buffers[access.place().buffer];
      const bool takes_derivative = is_float(buffer.type) && (buffer.has_gradient || buffer.is_local);
      if (!takes_derivative || definitions.at(value)->op == Op::Const) use.value = value.id;
    }
  }

  Conflicts find(std::span<const Access* const> writes) {
    std::set<Place> crowded;
    for (const Access* write : writes) {
      const auto note = [&](const Access& other) {
        if (!other.writes() || other.number <= write->number) compare(*write, other);
        return false;
      };
      if (!accesses_.any_rival(*write, Within::Task, rivals_of(*write), note)) continue;
      if (!crowded.insert(write->place()).second) continue;
      for (const int number : accesses_.to(write->place())) {
        const bool is_in_text = ((sources_of(*write) | sources_of(accesses_.all()[number])) & kData) == 0;
        found_.pairs.push_back({.write = write->number, .other = number, .is_in_text = is_in_text, .is_vague = true});
      }
    }
    return std::move(found_);
  }

 private:
  Sources sources_of(const Access& access) const {
    return dependences_.of_address(access) | dependences_.of_control(access);
  }

  bool stores_invariant(const Access& access) const {
    return access.instruction->op == Op::Store &&
           forms_.level(access.instruction->operands.back()) == AffineForms::kInvariant;
  }

  void compare(const Access& write, const Access& other) {
    const Use use = found_.uses[write.number];
    const Use other_use = found_.uses[other.number];
    if ((use == other_use && use.commutes()) || !accesses_.may_meet(write, other)) return;
    const auto [arm, other_arm] = std::ranges::mismatch(write.arms, other.arms);
    const bool are_alternatives =
        arm != write.arms.end() && other_arm != other.arms.end() && arm->first == other_arm->first;
    if (are_alternatives && forms_.level(arm->first->operands[0]) == AffineForms::kInvariant) return;
    const std::optional<Distance> distance = distances_.between(write, other);
    if (!distance) return;

    Conflict conflict{write.number, other.number, distance->axes(task_.axes.size())};
    const Sources sources = sources_of(write) | sources_of(other);
    const Sources control = dependences_.of_control(write) | dependences_.of_control(other);
    const bool both_store = use.op == Op::Store && other_use.op == Op::Store;
    const bool same_indices = write.indices == other.indices;
    // A probe settles a condition on parameters once, but would have to follow one on data.
    const bool both_happen = (control & kAllAxes) == 0 && (arm == write.arms.end() || other_arm == other.arms.end()) &&
                             ((write.arms.empty() && other.arms.empty()) || (control & kData) != 0);
    conflict.is_sure = distance->is_exact && both_happen;
    // Data may say which iterations update a shared scalar, but the text says that all those would meet.
    const bool updates_scalar = !both_store && same_indices && accesses_.is_invariant(write);
    conflict.is_in_text = conflict.is_sure || updates_scalar || (sources & kData) == 0;
    // Only the gradient can tell which of these stores was the last.
    if (both_store && stores_invariant(write) &&
        write.instruction->operands.back() == other.instruction->operands.back())
      conflict.is_in_text = false;
    // A probe tries only one order of the atomics. That does for slots drawn from a counter, which any order uses
    // alike.
    const bool fills_slots =
        (both_store || same_indices) && (dependences_.of_address(write) & dependences_.of_address(other) & kOrder) != 0;
    if ((sources & kOrder) != 0 && !fills_slots) conflict.is_sure = true;
    found_.pairs.push_back(conflict);
  }

  const Task& task_;
  const Accesses& accesses_;
  Dependences dependences_;
  Distances distances_;
  AffineForms forms_;
  Conflicts found_;
};

}  // namespace

Conflicts find_conflicts(const Signature& signature, const Task& task, const Accesses& accesses) {
  std::vector<const Access*> writes;
  for (const Access& access : accesses.all()) {
    if (access.writes() && accesses.may_meet_any(access, rivals_of(access))) writes.push_back(&access);
  }
  return writes.empty() ? Conflicts{} : Finder(signature, task, accesses).find(writes);
}

}  // namespace pullback::compiler
