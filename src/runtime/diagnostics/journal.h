#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/diagnostics/gradcheck.h"
#include "runtime/storage/snapshot.h"

namespace pullback::runtime {

/// What was asked of a runtime since this was made, so that a tape can be checked after the event.
class Journal {
 public:
  /// Takes a copy of all fields.
  explicit Journal(Runtime& runtime);

  void add(std::function<void()> entry) { entries_.push_back(std::move(entry)); }
  /// Must come before the launch, since it copies the borrowed memory that the launch will find.
  void add_launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments);

  /// As `gradcheck` on all that was noted, from the fields as they were at first. They end as they are now.
  void check(const std::shared_ptr<Field>& loss, const GradcheckOptions& options);

 private:
  Runtime& runtime_;
  uint64_t draws_;
  std::vector<std::shared_ptr<Field>> fields_;
  Snapshot initial_;
  std::vector<std::function<void()>> entries_;
};

}  // namespace pullback::runtime
