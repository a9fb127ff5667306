#pragma once

#include <cstdint>
#include <unordered_map>

namespace pullback::runtime {

/// What one thread has spilt in a run (`compiler/analysis/piles.h`), and when it spills next.
class Spills {
 public:
  /// The draws start anew for each chunk, so that they do not depend on which thread takes it.
  void seed(int64_t chunk) { state_ = static_cast<uint64_t>(chunk); }
  /// How many terms come before the next spill.
  int32_t draw();

  /// Empties `element`, which is `home` or this thread's copy of it. Other threads may be adding to it.
  void take(float& element, float& home);
  /// Takes over what `other` holds.
  void absorb(Spills& other);
  void give_back();

 private:
  std::unordered_map<float*, double> sums_;
  uint64_t state_ = 0;
};

}  // namespace pullback::runtime
