#pragma once

#include <cstdint>

namespace pullback::simulator {

// SplitMix64. Every launch seeds one, which would cost microseconds with the standard library's better engines.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t next() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  // For counts below 2^32.
  uint64_t below(uint64_t count) { return ((next() >> 32) * count) >> 32; }

 private:
  uint64_t state_;
};

}  // namespace pullback::simulator
