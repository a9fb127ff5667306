// What a tape records.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <variant>

#include "tape/operation.h"
#include "tape/program.h"
#include "tape/snapshot.h"

namespace pullback::tape {

/// Who needs the old contents of cells that a step overwrites.
enum Need : uint8_t {
  kByNobody = 0,
  kByReplay = 1,   ///< Running steps again from a checkpoint.
  kByReverse = 2,  ///< That, and also the reverse of an earlier step.
};

struct Overwrite {
  Field* field;
  Box box;
  Need need;
};

struct TaskStep {
  Program* program;
  size_t task;
  std::span<const Scalar> parameters;
  const Scalar* locals_before;
  Scalar* locals;  ///< As the task left them.
  Scalar* local_gradients;
  Range range;
  /// By buffer: the `Need` for cells that are saved one by one, as they are written.
  std::span<const uint8_t> watched;
  std::byte** kept_groups = nullptr;
};

struct HostStep {
  Field* field;
  Box box;
  int component;         ///< Negative for all.
  bool passes_gradient;  ///< As an addition does. Otherwise it is the store of a constant.
};

struct Step {
  std::variant<TaskStep, HostStep, Operation> action;
  std::span<const Overwrite> overwrites;
  int64_t launch = 0;  ///< How many kernels and operations came before the one that it belongs to.
  size_t log_end = 0;  ///< The size of its trail's undo log once it had run.
  size_t trail_bytes = 0;
  /// What a replay cannot work out: what the host wrote, or what a task found in gradients and borrowed memory.
  std::unique_ptr<Snapshot> outside;
};

using Steps = std::deque<Step>;

}  // namespace pullback::tape
