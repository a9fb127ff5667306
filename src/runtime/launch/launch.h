#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "runtime/launch/runnable.h"
#include "runtime/storage/saved_cells.h"

namespace pullback::runtime {

class StackAccount;

/// Holds what tasks keep for their reverses, in a form that only its device knows.
class KeptStore {
 public:
  virtual ~KeptStore() = default;
  virtual size_t bytes() const = 0;
  virtual void clear() = 0;
};

/// What one run put in a `KeptStore`.
struct KeptValues {
  void* handle = nullptr;
  size_t room = 0;  ///< What the device found that it needs, so that a replay takes just the same.
};

/// A buffer that a run may write few cells of, so that each is saved as it is written.
struct Watch {
  int buffer;
  std::vector<Box> boxes;             ///< Around all the writes.
  std::shared_ptr<SavedCells> saved;  ///< The run sets this.
};

/// An access whose index left its axis but stayed in the field.
struct Stray {
  const compiler::Access* access;
  int64_t cell;
  Scalar old;  ///< For a write. Of several to one element, the first listed has what the run found there.
};

/// Called with memory as the run left it: before `run` returns or, on a GPU, within some later call that waits. If it
/// throws, so does that call.
using StrayListener = std::function<void(void* ticket, std::span<const Stray> strays)>;

/// Gets the task with that number ready to run on those locals. It may change the parameters of the launch in place.
using Preparation = std::function<void(size_t task, std::byte* locals)>;

/// Everything that one run of a task needs from its caller.
struct Launch {
  std::span<Field* const> fields;  ///< By buffer; null for a local.
  std::span<const Scalar> parameters;
  /// In the device's memory, with a `Scalar` for each buffer. Null if the kernel has no locals.
  std::byte* locals = nullptr;
  std::byte* local_derivatives = nullptr;
  Range range;
  bool deterministic = false;  ///< Even if the options do not ask for it.
  bool strays = false;         ///< Known to have stray accesses, which may meet those of other iterations.
  bool muted = false;          ///< Prints nothing, as when a launch is repeated.
  /// Its strays must have been told, and the sizes of what it saves and keeps must be final, when `run` returns.
  bool prompt = false;

  KeptStore* keep_in = nullptr;
  size_t keep_limit = SIZE_MAX;    ///< Well beyond this many bytes, it finishes without keeping and then throws.
  KeptValues* kept = nullptr;      ///< Set by a task that keeps, and read by its reverse.
  StackAccount* stacks = nullptr;  ///< For a launcher that makes stacks of its own. A device has been told.
  std::span<Watch> watches;
  /// A listener that has been destroyed is not called.
  const std::shared_ptr<const StrayListener>* listener = nullptr;
  void* ticket = nullptr;
  /// Set just before memory first changes. A run that throws before that has done nothing.
  bool* started = nullptr;
};

/// What a task can be handed to: a device, or a mode on the way there.
class Launcher {
 public:
  virtual void run(Runnable& runnable, const Launch& launch) = 0;

 protected:
  ~Launcher() = default;
};

}  // namespace pullback::runtime
