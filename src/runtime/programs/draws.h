#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>

#include "runtime/storage/field.h"

namespace pullback::runtime {

/// The keys to the random numbers of a kernel's latest launches, by their fields and arguments.
class Draws {
 public:
  void note(std::span<Field* const> fields, std::span<const Scalar> arguments, uint64_t key);
  /// For a reverse. If several launches were alike, only the first reverse after them is known to mean the last.
  std::optional<uint64_t> take(std::span<Field* const> fields, std::span<const Scalar> arguments);

 private:
  struct Entry {
    uint64_t key = 0;
    bool is_repeat = false;
    bool is_taken = false;
  };

  Entry* find(size_t launch);

  // The older is dropped when the newer is full.
  std::unordered_map<size_t, Entry> newer_;
  std::unordered_map<size_t, Entry> older_;
};

}  // namespace pullback::runtime
