// Times work beside the limit of the machine: the longer of a copy that moves as many bytes, and the work's arithmetic
// at half the peak rate of multiply-adds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

namespace pullback::bench {

using Action = std::function<void()>;

/// Medians, in seconds.
struct Timing {
  double run;
  double copy;
  double arithmetic;

  double limit() const { return std::max(copy, arithmetic); }
  double share() const { return limit() / run; }
};

/// `bytes` counts what `run` reads and what it writes.
Timing time_beside_limit(const Action& run, int64_t bytes, int64_t multiply_add_count);

double median_seconds(const Action& action);

/// Gives each thread a CPU of its own, if there are as many of each.
void pin_threads();

}  // namespace pullback::bench
