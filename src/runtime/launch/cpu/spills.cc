#include "runtime/launch/cpu/spills.h"

#include <atomic>
#include <cmath>

#include "compiler/analysis/piles.h"

namespace pullback::runtime {

// Exponentially distributed, so that every term has the same chance however short the chunks are, and no period in the
// indices can hide an element. The hash is SplitMix64's.
int32_t Spills::draw() {
  uint64_t bits = state_ += 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  const float uniform = static_cast<float>((bits >> 40) + 1) * 0x1p-24F;
  return static_cast<int32_t>(-std::log(uniform) * compiler::Pile::kTermsPerSpill);
}

void Spills::take(float& element, float& home) {
  double& sum = sums_[&home];
  sum += std::atomic_ref(element).exchange(0, std::memory_order_relaxed);
}

void Spills::absorb(Spills& other) {
  sums_.merge(other.sums_);
  for (const auto& [home, sum] : other.sums_) sums_.at(home) += sum;
  other.sums_.clear();
}

void Spills::give_back() {
  if (sums_.empty()) return;
  for (const auto& [home, sum] : sums_) *home = static_cast<float>(*home + sum);
  sums_.clear();
}

}  // namespace pullback::runtime
