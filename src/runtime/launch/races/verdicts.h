#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "runtime/storage/memory_space.h"

namespace pullback::runtime {

/// What a probe has found before. That holds for as long as its parameters and the memory that it reads are the same.
class Verdicts {
 public:
  using Key = std::vector<uint64_t>;
  /// Some memory that the probe reads.
  struct Input {
    MemorySpace* space;
    Region region;
    uint64_t version;    ///< Zero if only the contents can tell whether it has changed.
    size_t whole_bytes;  ///< Of the field that it is part of.
  };

  /// Whether the launch races, if that is known.
  std::optional<bool> find(const Key& key, std::span<const Input> inputs);
  void add(const Key& key, std::span<const Input> inputs, bool races);

 private:
  struct Seen {
    uint64_t version;
    Block contents;
  };
  struct Verdict {
    std::vector<Seen> inputs;
    size_t bytes = 0;
    bool races;
  };

  static bool still_holds(Verdict& verdict, std::span<const Input> inputs);

  std::map<Key, std::deque<Verdict>> by_key_;  ///< The latest first.
  size_t bytes_ = 0;
};

}  // namespace pullback::runtime
