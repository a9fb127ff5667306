// What the order of a program's calls guarantees about the order of its queued work.
//
// A moment is the end of one task of one stream. It is finished once the host has waited for it, or for anything that
// comes after it. When the task really ran plays no part, so the findings are the same on every run. All the threads of
// the host count as one, because they may tell each other what they know in ways that cannot be seen from here.
//
// None of this is thread-safe. The checker's lock covers it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

namespace pullback::acl {

struct Moment {
  /// The latest tick of this stream that the host has waited for. It also tells the streams apart.
  std::shared_ptr<uint64_t> awaited;
  uint64_t tick = 0;

  bool is_finished() const { return tick <= *awaited; }
};

/// A vector clock: the latest moment of each stream that comes before some point. It forgets finished moments, so its
/// size does not grow with the number of streams that a program has ever had.
class VectorClock {
 public:
  void add(const Moment& moment) {
    std::erase_if(moments_, [](const Moment& known) { return known.is_finished(); });
    const auto found = std::ranges::find(moments_, moment.awaited, &Moment::awaited);
    if (found != moments_.end()) {
      found->tick = std::max(found->tick, moment.tick);
    } else if (!moment.is_finished()) {
      moments_.push_back(moment);
    }
  }

  void add(const VectorClock& other) {
    for (const Moment& moment : other.moments_) add(moment);
  }

  /// Whether work that is queued now, at this point, is sure to start after `moment`.
  bool follows(const Moment& moment) const {
    const auto found = std::ranges::find(moments_, moment.awaited, &Moment::awaited);
    return moment.is_finished() || (found != moments_.end() && found->tick >= moment.tick);
  }

  void finish() const {
    for (const Moment& moment : moments_) *moment.awaited = std::max(*moment.awaited, moment.tick);
  }

 private:
  std::vector<Moment> moments_;
};

/// The end of a stream's queue.
struct Timeline {
  Moment last = {std::make_shared<uint64_t>(0)};
  VectorClock clock;
};

}  // namespace pullback::acl
