// Both questions come down to one: is a target the sum of terms `stride * count`, with each count between zero and
// a limit? A depth-first search answers it, largest stride first. For views cut from a dense array, the reach of the
// smaller strides leaves one or two candidates at each level.

#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <vector>

namespace pullback {
namespace {

constexpr int64_t kSearchSteps = int64_t{1} << 20;

struct Term {
  int64_t stride;
  int64_t limit;
  int64_t reach = 0;    // The largest sum of this term and the smaller ones.
  int64_t divisor = 0;  // What divides every such sum.
};

void add_axes(const Operand& operand, std::vector<Term>& terms) {
  for (size_t axis = 0; axis < operand.rank(); ++axis) {
    if (operand.shape[axis] > 1) terms.push_back({std::abs(operand.strides[axis]), operand.shape[axis] - 1});
  }
}

class Search {
 public:
  explicit Search(std::vector<Term> terms) {
    std::ranges::sort(terms, {}, &Term::stride);
    for (const Term& term : terms) {
      if (term.stride != 0 && term.limit != 0) add(term);
    }
    int64_t reach = 0;
    int64_t divisor = 0;
    for (Term& term : terms_) {
      term.reach = reach += term.stride * term.limit;
      term.divisor = divisor = std::gcd(divisor, term.stride);
    }
  }

  Overlap find(int64_t target) { return find(terms_.size(), target); }

 private:
  // Two terms whose sums leave no gap are one term.
  void add(const Term& term) {
    for (Term& smaller : terms_) {
      if (term.stride % smaller.stride == 0 && term.stride / smaller.stride <= smaller.limit + 1) {
        smaller.limit += term.stride / smaller.stride * term.limit;
        return;
      }
    }
    terms_.push_back(term);
  }

  Overlap find(size_t terms, int64_t target) {
    if (target == 0) return Overlap::Yes;
    if (terms == 0) return Overlap::No;
    const Term& term = terms_[terms - 1];
    if (target < 0 || target > term.reach || target % term.divisor != 0) return Overlap::No;
    const int64_t others = term.reach - term.stride * term.limit;
    for (int64_t count = std::min(term.limit, target / term.stride); count >= 0; --count) {
      const int64_t rest = target - count * term.stride;
      if (rest > others) break;
      if (++steps_ > kSearchSteps) return Overlap::Unknown;
      if (const Overlap found = find(terms - 1, rest); found != Overlap::No) return found;
    }
    return Overlap::No;
  }

  std::vector<Term> terms_;
  int64_t steps_ = 0;
};

}  // namespace

// Two indices meet if some axis moves forwards by at least one and the axes of smaller stride, moving either way,
// undo it. Shifting their counts by their limits makes all counts non-negative.
Overlap self_overlap(const Operand& operand) {
  std::vector<Term> axes;
  axes.reserve(operand.rank());
  add_axes(operand, axes);
  std::ranges::sort(axes, {}, &Term::stride);
  int64_t reach = 0;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis].stride <= reach) {
      std::vector<Term> terms{{axes[axis].stride, axes[axis].limit - 1}};
      for (size_t inner = 0; inner < axis; ++inner) terms.push_back({axes[inner].stride, 2 * axes[inner].limit});
      if (const Overlap found = Search(terms).find(reach - axes[axis].stride); found != Overlap::No) return found;
    }
    reach += axes[axis].stride * axes[axis].limit;
  }
  return Overlap::No;
}

// Walk up from the first tensor's lowest byte and down from the second's highest. They overlap if the walks can meet.
Overlap overlap(const Operand& first, const void* first_address, const Operand& second, const void* second_address) {
  const uintptr_t distance = reinterpret_cast<uintptr_t>(second_address) - reinterpret_cast<uintptr_t>(first_address);
  const auto gap = static_cast<int64_t>(distance + second.highest - first.lowest);
  if (gap < 0 || gap > first.highest - first.lowest + second.highest - second.lowest) return Overlap::No;
  std::vector<Term> terms{{1, first.element_size - 1}, {1, second.element_size - 1}};
  add_axes(first, terms);
  add_axes(second, terms);
  return Search(std::move(terms)).find(gap);
}

}  // namespace pullback
