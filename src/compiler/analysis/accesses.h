#pragma once

#include <array>
#include <functional>
#include <map>
#include <unordered_map>
#include <vector>

#include "compiler/analysis/affine.h"
#include "compiler/analysis/ranges.h"
#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// One load, store or atomic of a task.
struct Access {
  int number;  ///< In program order.
  const Instruction* instruction;
  const Block* block;
  std::vector<Affine> indices;
  std::vector<const Instruction*> loops;                    ///< Around it, outermost first.
  std::vector<std::pair<const Instruction*, size_t>> arms;  ///< Likewise the branches, with the arm that holds it.

  Place place() const { return instruction->place; }
  bool writes() const { return is_write(instruction->op); }
  /// Such accesses can happen in any order.
  bool only_adds() const {
    return instruction->op == Op::Atomic && instruction->combine == Op::Add && instruction->results.empty();
  }
};

/// How many loops are around both.
size_t common_loops(const Access& a, const Access& b);

/// Sorts of access, as bits to be combined.
enum AccessKinds : uint8_t {
  kLoads = 1,
  kStores = 2,
  kAdditions = 4,  ///< Those that `only_adds`.
  kOtherAtomics = 8,
  kAtomics = kAdditions | kOtherAtomics,
  kWrites = kStores | kAtomics,
  kAllButAdditions = kLoads | kStores | kOtherAtomics,
  kAllAccesses = kLoads | kWrites,
};

/// Whether two accesses are compared within one iteration, or across all of a task's.
enum class Within : uint8_t { Iteration, Task };

/// A task's accesses, and which of them can touch the same element. The task must stay as it is meanwhile.
///
/// The answers assume that each index stays on its own axis. The rare access that does not, a *stray*, is reported to
/// the launch as it happens, which is where it is dealt with.
///
/// To compare all pairs would take quadratic time. So accesses that plainly differ by constants, as `x[i, 0]` and
/// `x[i, 1]` do, are sorted into separate *buckets*, and a search within a bucket gives up after `kMaxComparisons`.
class Accesses {
 public:
  static constexpr size_t kMaxComparisons = 256;

  explicit Accesses(const Task& task);
  Accesses(const Accesses&) = delete;
  Accesses& operator=(const Accesses&) = delete;

  const std::vector<Access>& all() const { return accesses_; }
  const IndexRanges& ranges() const { return ranges_; }
  const Access& of(const Instruction& instruction) const { return accesses_[numbers_.at(&instruction)]; }
  /// The numbers of the accesses to `place`.
  const std::vector<int>& to(Place place) const { return by_place_.at(place).numbers; }
  bool is_written(Place place) const { return by_place_.contains(place) && by_place_.at(place).written; }
  /// Accesses in different buckets never touch the same element within one iteration.
  size_t bucket_of(const Access& access) const { return bucket_numbers_[access.number][0]; }
  /// Whether `holds` for some access of those `kinds`, this one included, that may touch the same element. It is also
  /// true if there are too many to try, so that must be the safe answer.
  bool any_rival(const Access& access, Within within, AccessKinds kinds,
                 const std::function<bool(const Access&)>& holds) const;

  /// Whether it touches one element in all iterations and trips.
  bool is_invariant(const Access& access) const;
  /// The number of loops around the most changeable part of its indices, or `AffineForms::kInvariant`.
  int level(const Access& access) const;
  /// Within one iteration, and within one trip of each of the outer `fixed_loops` loops around both.
  bool may_alias(const Access& a, const Access& b, size_t fixed_loops = 0) const;
  /// Whether, within one iteration, `later` can touch an element after `earlier` did.
  bool may_follow(const Access& earlier, const Access& later) const;
  /// Whether two different iterations can touch one element, one through `a` and the other through `b`.
  bool may_meet(const Access& a, const Access& b) const;
  /// Whether that holds for `access` and any of those `kinds`.
  bool may_meet_any(const Access& access, AccessKinds kinds) const;

 private:
  struct ToPlace {
    std::vector<int> numbers;
    bool written = false;
  };
  struct Bucket {
    std::array<std::vector<int>, 4> by_kind;  ///< By the bit in `AccessKinds`.
    bool may_be_shared = true;                ///< By two iterations.
  };

  void collect(const Block& block, Access& surroundings);
  void fill_buckets(const std::vector<int>& numbers, Within within);
  bool may_be_shared(const std::vector<int>& numbers) const;
  bool differ(const Access& a, const Access& b, int level) const;
  Interval remainder(const Affine& form, const Affine& other, Value index) const;
  bool same_element_pins(const Access& a, const Access& b, Value index) const;

  const Task& task_;
  AffineForms forms_;
  IndexRanges ranges_;
  std::vector<Access> accesses_;
  std::unordered_map<const Instruction*, int> numbers_;
  std::map<Place, ToPlace> by_place_;
  std::vector<Bucket> buckets_;
  std::vector<std::array<size_t, 2>> bucket_numbers_;  ///< By access and `Within`.
};

}  // namespace pullback::compiler
