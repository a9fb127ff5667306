#include "compiler/analysis/accesses.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <ranges>

namespace pullback::compiler {
namespace {

constexpr int64_t kFar = int64_t{1} << 40;

bool in_opposite_arms(const Access& a, const Access& b) {
  const auto [in_a, in_b] = std::ranges::mismatch(a.arms, b.arms);
  return in_a != a.arms.end() && in_b != b.arms.end() && in_a->first == in_b->first;
}

AccessKinds kind_of(const Access& access) {
  if (access.instruction->op == Op::Atomic) return access.only_adds() ? kAdditions : kOtherAtomics;
  return access.writes() ? kStores : kLoads;
}

// The axes along which the indices of all those accesses differ by constants at most.
std::vector<size_t> parallel_axes(const std::vector<Access>& accesses, const std::vector<int>& numbers) {
  const std::vector<Affine>& first = accesses[numbers.front()].indices;
  std::vector<size_t> axes;
  for (size_t axis = 0; axis < first.size(); ++axis) {
    const auto alike = [&](int number) { return accesses[number].indices[axis].terms == first[axis].terms; };
    if (std::ranges::all_of(numbers, alike)) axes.push_back(axis);
  }
  return axes;
}

}  // namespace

size_t common_loops(const Access& a, const Access& b) {
  return std::ranges::mismatch(a.loops, b.loops).in1 - a.loops.begin();
}

Accesses::Accesses(const Task& task) : task_(task), forms_(task), ranges_(task) {
  Access surroundings{};
  collect(task.body, surroundings);
  bucket_numbers_.resize(accesses_.size());
  for (const auto& [place, to_place] : by_place_) {
    for (const Within within : {Within::Iteration, Within::Task}) fill_buckets(to_place.numbers, within);
  }
}

void Accesses::collect(const Block& block, Access& surroundings) {
  for (const Instruction& instruction : block.instructions) {
    if (is_access(instruction.op)) {
      Access& access = accesses_.emplace_back(surroundings);
      access.number = static_cast<int>(accesses_.size()) - 1;
      access.instruction = &instruction;
      access.block = &block;
      for (const Value index : instruction.indices()) access.indices.push_back(forms_.of(index));
      numbers_[&instruction] = access.number;
      ToPlace& to_place = by_place_[instruction.place];
      to_place.numbers.push_back(access.number);
      to_place.written = to_place.written || access.writes();
    } else if (instruction.op == Op::Loop) {
      surroundings.loops.push_back(&instruction);
      collect(instruction.regions[0], surroundings);
      surroundings.loops.pop_back();
    } else {
      for (size_t arm = 0; arm < instruction.regions.size(); ++arm) {
        surroundings.arms.emplace_back(&instruction, arm);
        collect(instruction.regions[arm], surroundings);
        surroundings.arms.pop_back();
      }
    }
  }
}

void Accesses::fill_buckets(const std::vector<int>& numbers, Within within) {
  const int fixed_level = within == Within::Task ? AffineForms::kInvariant : 0;
  std::vector<size_t> axes = parallel_axes(accesses_, numbers);
  std::erase_if(axes, [&](size_t axis) { return forms_.level(accesses_[numbers[0]].indices[axis]) > fixed_level; });
  std::map<std::vector<uint32_t>, std::vector<int>> by_constants;
  for (const int number : numbers) {
    std::vector<uint32_t> constants;
    constants.reserve(axes.size());
    for (const size_t axis : axes) constants.push_back(accesses_[number].indices[axis].constant);
    by_constants[std::move(constants)].push_back(number);
  }
  for (const auto& [constants, members] : by_constants) {
    Bucket& bucket = buckets_.emplace_back();
    if (within == Within::Task) bucket.may_be_shared = may_be_shared(members);
    for (const int number : members) {
      bucket.by_kind[std::countr_zero<uint8_t>(kind_of(accesses_[number]))].push_back(number);
      bucket_numbers_[number][static_cast<int>(within)] = buckets_.size() - 1;
    }
  }
}

// If not even the lowest and the highest constants let two iterations meet, no others do.
bool Accesses::may_be_shared(const std::vector<int>& numbers) const {
  Access lowest{};
  Access highest{};
  for (const size_t axis : parallel_axes(accesses_, numbers)) {
    const auto [low, high] = std::ranges::minmax(
        numbers, {}, [&](int number) { return static_cast<int32_t>(accesses_[number].indices[axis].constant); });
    lowest.indices.push_back(accesses_[low].indices[axis]);
    highest.indices.push_back(accesses_[high].indices[axis]);
  }
  return !std::ranges::all_of(task_.body.arguments,
                              [&](Value index) { return same_element_pins(lowest, highest, index); });
}

// Last first, since most searches are for something that follows.
bool Accesses::any_rival(const Access& access, Within within, AccessKinds kinds,
                         const std::function<bool(const Access&)>& holds) const {
  const Bucket& bucket = buckets_[bucket_numbers_[access.number][static_cast<int>(within)]];
  size_t comparisons = 0;
  for (size_t bit = 0; bit < bucket.by_kind.size(); ++bit) {
    if ((kinds >> bit & 1) == 0) continue;
    for (const int number : std::views::reverse(bucket.by_kind[bit])) {
      if (++comparisons > kMaxComparisons || holds(accesses_[number])) return true;
    }
  }
  return false;
}

int Accesses::level(const Access& access) const {
  int highest = AffineForms::kInvariant;
  for (const Affine& index : access.indices) highest = std::max(highest, forms_.level(index));
  return highest;
}

bool Accesses::is_invariant(const Access& access) const {
  return std::ranges::all_of(access.instruction->indices(),
                             [&](Value index) { return forms_.level(index) == AffineForms::kInvariant; });
}

// Whether some index differs by a constant, given that atoms up to `level` have the same value for both.
bool Accesses::differ(const Access& a, const Access& b, int level) const {
  if (a.place() != b.place()) return true;
  for (size_t axis = 0; axis < a.indices.size(); ++axis) {
    const Affine& x = a.indices[axis];
    const Affine& y = b.indices[axis];
    if (x.constant != y.constant && x.terms == y.terms && forms_.level(x) <= level) return true;
  }
  return false;
}

// Bounds on what an index adds to its multiple of a loop's `index`, leaving out the terms that `other` has too and that
// stay fixed while the loop runs. The indices of a parallel loop count as nested, the first outermost.
Interval Accesses::remainder(const Affine& form, const Affine& other, Value index) const {
  const auto is_fixed = [&](int32_t atom) {
    const std::vector<Value>& indices = task_.body.arguments;
    return forms_.level(Value{atom}) < forms_.level(index) ||
           std::ranges::find(indices, atom, &Value::id) < std::ranges::find(indices, index);
  };
  Interval rest{static_cast<int32_t>(form.constant), static_cast<int32_t>(form.constant)};
  for (const auto& [atom, bits] : form.terms) {
    if (atom == index.id || (is_fixed(atom) && other.factor(atom) == bits)) continue;
    // Clamped so that the sum cannot overflow; such a range is far too wide anyway.
    const auto scale = [factor = static_cast<int32_t>(bits)](int64_t bound) {
      return std::clamp(bound * factor, -kFar, kFar);
    };
    const Interval range = ranges_.always(Value{atom});
    rest.low += std::min(scale(range.low), scale(range.high));
    rest.high += std::max(scale(range.low), scale(range.high));
  }
  return rest;
}

// Whether touching the same element implies the same value of a loop's `index`, given the same outer indices: along
// some axis, a step of the index goes further than everything else that differs can make up for.
bool Accesses::same_element_pins(const Access& a, const Access& b, Value index) const {
  for (size_t axis = 0; axis < a.indices.size(); ++axis) {
    const Affine& x = a.indices[axis];
    const Affine& y = b.indices[axis];
    const int64_t step = std::abs(int64_t{static_cast<int32_t>(x.factor(index.id))});
    if (step == 0 || x.factor(index.id) != y.factor(index.id)) continue;
    const Interval rest_x = remainder(x, y, index);
    const Interval rest_y = remainder(y, x, index);
    if (std::max(rest_x.high - rest_y.low, rest_y.high - rest_x.low) < step) return true;
  }
  return false;
}

bool Accesses::may_alias(const Access& a, const Access& b, size_t fixed_loops) const {
  return !differ(a, b, static_cast<int>(fixed_loops));
}

bool Accesses::may_follow(const Access& earlier, const Access& later) const {
  if (earlier.place() != later.place()) return false;
  const size_t common = common_loops(earlier, later);
  size_t fixed = 0;
  while (fixed < common && same_element_pins(earlier, later, earlier.loops[fixed]->regions[0].arguments[0])) ++fixed;
  if (!may_alias(earlier, later, fixed)) return false;
  return fixed < common || (earlier.number < later.number && !in_opposite_arms(earlier, later));
}

bool Accesses::may_meet(const Access& a, const Access& b) const {
  if (differ(a, b, AffineForms::kInvariant)) return false;
  return !std::ranges::all_of(task_.body.arguments, [&](Value index) { return same_element_pins(a, b, index); });
}

bool Accesses::may_meet_any(const Access& access, AccessKinds kinds) const {
  return buckets_[bucket_numbers_[access.number][static_cast<int>(Within::Task)]].may_be_shared &&
         any_rival(access, Within::Task, kinds, [&](const Access& other) { return may_meet(access, other); });
}

}  // namespace pullback::compiler
