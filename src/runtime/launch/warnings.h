#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

namespace pullback::runtime {

/// Warnings wait here until the front end shows them in its own way.
class Warnings {
 public:
  /// Only the first warning with each `key` counts.
  void add(const std::string& key, std::string message) {
    if (seen_.insert(key).second) pending_.push_back(std::move(message));
  }
  void add(const std::string& message) { add(message, message); }

  bool any() const { return !pending_.empty(); }
  std::vector<std::string> take() { return std::exchange(pending_, {}); }

 private:
  std::set<std::string> seen_;
  std::vector<std::string> pending_;
};

}  // namespace pullback::runtime
