// What a tape records.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <memory_resource>
#include <span>
#include <variant>

#include "runtime/launch/launch.h"
#include "runtime/numbers/number.h"
#include "runtime/programs/operation.h"
#include "runtime/programs/program.h"
#include "runtime/storage/snapshot.h"

namespace pullback::runtime {

/// Who needs the old contents of cells that a step overwrites.
enum Need : uint8_t {
  kByNobody = 0,
  kByReplay = 1,   ///< Running steps again from a checkpoint.
  kByReverse = 2,  ///< That, and also the reverse of an earlier step.
};

/// Whether a tape answers for the contents of a plane. It never undoes gradients or borrowed memory.
inline bool is_tracked(const Field& field, Plane plane) {
  return plane == Plane::Primal && !field.buffer().is_borrowed;
}

template <class Visit>
void for_each_footprint(Runnable& runnable, std::span<Field* const> fields, std::span<const Scalar> parameters,
                        const Range& range, const Visit& visit) {
  const std::span<const Box> boxes = runnable.find_boxes(parameters, range);
  for (size_t i = 0; i < boxes.size(); ++i) {
    const Footprint& footprint = runnable.footprints()[i];
    Field* field = fields[footprint.buffer];
    if (field != nullptr && is_tracked(*field, footprint.plane)) visit(*field, footprint, boxes[i]);
  }
}

/// In place of a cell's number.
constexpr int64_t kAllCells = -1;

struct Overwrite {
  Field* field;
  Box box;
  Need need;
  /// The step may write few of the cells, so they are saved one by one as it does, unless they turn out to be many.
  bool on_demand = false;
};

/// Whether a launch is inside a call whose gradient the user answers for.
enum class Shield : uint8_t {
  None,
  Replaced,    ///< The call has a *partner*, which the backward pass calls in its place.
  NoGradient,  ///< The backward pass skips the call.
};

struct Manner {
  // As in `Launch`.
  bool muted = false;
  bool deterministic = false;
  bool strays = false;
  /// If there is one, it must be called before each task.
  const Preparation* prepare = nullptr;
};

struct TaskStep {
  Program* program;
  size_t task;
  std::span<const Scalar> parameters;
  /// In the device's memory. Null for zeros, and for a kernel without locals.
  std::byte* locals_before = nullptr;
  std::byte* locals = nullptr;  ///< As the task left them.
  KeptValues kept;
  Range range;
  Shield shield = Shield::None;
  bool strayed = false;
  bool deterministic = false;
  bool wrote_many = false;  ///< Of the cells that were to be saved on demand.

  Runnable& forward() const {
    return shield == Shield::None ? *program->code().taped(task).forward : program->code().plain(task);
  }
  /// Calls `visit(field, footprint, box)` for what it does to the values that a tape answers for.
  template <class Visit>
  void for_each_footprint(const Visit& visit) const {
    runtime::for_each_footprint(forward(), program->fields(), parameters, range, visit);
  }
};

struct HostStep {
  Field* field;
  Box box;
  int component;                 ///< Negative for all.
  bool passes_gradient;          ///< As an addition does. Otherwise it is the store of a constant.
  std::function<void()> repeat;  ///< Empty if the step's `outside` has what was written.
  NumberPointer number;          ///< What was stored, if it has a derivative.
};

/// The end of a call with a partner.
struct PartnerStep {
  std::function<void()> partner;
  std::string name;  ///< Of the call.
};

/// What happened to a tracked number between two steps.
struct NumberStep {
  enum class Kind : uint8_t { Read, Result, Arithmetic, Argument };

  Kind kind;
  size_t position;  ///< How many steps came before.
  uint64_t serial;  ///< Orders those of one position.
  NumberPointer number;
  // As in `Number::Source`.
  Field* field = nullptr;
  int64_t cell = 0;
  int part = 0;
  const Program* program = nullptr;
  int64_t launch = 0;
};

struct Step {
  std::variant<TaskStep, HostStep, std::shared_ptr<const Operation>, PartnerStep> action;
  std::span<const Overwrite> overwrites;
  int64_t launch = 0;  ///< How many kernels and operations came before the one that it belongs to.
  size_t number = 0;   ///< Among the steps of its tape, or of its partner.
  size_t trail_bytes = 0;
  /// What a replay cannot work out: what the host wrote, or what a task found in gradients and borrowed memory.
  /// Steps that found the same share it, and the first counts its bytes.
  std::vector<std::shared_ptr<const Snapshot>> outside;
  size_t outside_bytes = 0;
};

using Steps = std::pmr::deque<Step>;

}  // namespace pullback::runtime
