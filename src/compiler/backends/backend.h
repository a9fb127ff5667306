// The seam between the compiler and what runs its tasks. A back end turns a task into an `Executable`, which runs
// *groups* of iterations against a `Context`. Threads, memory and everything rare stay on the launch's side of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "compiler/analysis/analysed_task.h"
#include "compiler/backends/cache_options.h"

namespace pullback::compiler {

/// How iterations form groups. A task and its reverse agree on it.
struct Tiling {
  int lanes = 1;
  /// Whether a group may run on from the end of one row into the next. Otherwise each row starts a new group.
  bool flat = true;

  int64_t count_groups(std::span<const int64_t> extents) const {
    const auto groups_of = [&](int64_t iterations) { return (iterations + lanes - 1) / lanes; };
    int64_t rows = 1;
    for (size_t axis = 0; axis + 1 < extents.size(); ++axis) rows *= extents[axis];
    const int64_t columns = extents.empty() ? 1 : extents.back();
    return flat ? groups_of(rows * columns) : rows * groups_of(columns);
  }
};

/// What one call of an executable summed for one reduction.
struct PartialSum {
  Scalar sum;
  int32_t cell = -1;  ///< Negative if no iteration got there.
};

struct Context;

/// The launch, as a running task calls it. Nothing here throws, since generated code cannot unwind.
class Monitor {
 public:
  /// Called before an access in which an active lane has an index outside its axis, and before each write to a watched
  /// buffer. `indices` is [axis][lane]. Gives the lanes that may go ahead.
  virtual uint32_t admit(Context& context, int access, const int32_t* indices, int lanes, uint32_t active) noexcept = 0;
  /// Called after the last access of a `Pile`, with its indices, once `terms_to_spill` is negative.
  virtual void spill(Context& context, int access, const int32_t* indices, int lanes, uint32_t active) noexcept = 0;
  /// These make room for `needed` bytes at `stack` or at `kept_next`, of which the first `used` keep their contents.
  /// If they give false, the task must return at once.
  virtual bool grow_stack(Context& context, size_t used, size_t needed) noexcept = 0;
  virtual bool grow_kept(Context& context, size_t used, size_t needed) noexcept = 0;
  /// One iteration reached a `Report`. Iterations are numbered by group and lane.
  virtual void report(int message, const Scalar* values, int64_t iteration) noexcept = 0;
  /// Called every `kTripsPerPoll` trips of loops that may be long. If it gives false, the task must return at once.
  virtual bool poll(Context& context) noexcept = 0;

  static constexpr int kTripsPerPoll = 1 << 16;

 protected:
  ~Monitor() = default;
};

/// What one thread runs a task against. Generated code reads these fields by offset.
struct Context {
  std::byte* const* arrays;  ///< By `Place::array`.
  std::byte* const* sinks;   ///< Likewise, for the additions that are `Sharing::Scatter`.
  const uint8_t* watched;    ///< By buffer.
  const Scalar* parameters;
  int64_t begin[kMaxAxes];
  int64_t extent[kMaxAxes];
  PartialSum* sums;
  std::byte* stack;
  std::byte* stack_end;
  /// A group's kept values are [slot][lane]. It writes them at `kept_next` and notes that address in `kept_groups`.
  std::byte* kept_next;
  std::byte* kept_end;
  std::byte** kept_groups;
  Monitor* monitor;
  int worker;
  int32_t terms_to_spill;
};

/// A compiled task, in the form that its back end's device runs.
class Executable {
 public:
  virtual ~Executable() = default;
};

class HostExecutable : public Executable {
 public:
  virtual void run(Context& context, int64_t first_group, int64_t end_group) const = 0;
};

/// How an executable does the atomics that other threads may meet.
enum class Concurrency : uint8_t {
  Exclusive,  ///< There are no others, or they add into copies.
  Shared,     ///< With the hardware's atomics.
  // Only on a GPU. Both put off the float additions that nothing looks at, and are `Shared` for the rest.
  Widened,  ///< They are summed in `F64`.
  Exact,    ///< They are summed in fixed point, which gives the same bits in any order.
};

/// The ways of compiling a task of which none can stand in for another.
struct Variant {
  Concurrency concurrency = Concurrency::Exclusive;
  // The rest only on a GPU.
  bool unobserved = false;  ///< Nothing looks at what any addition adds to, though analysis alone cannot tell.
  bool spills = false;      ///< The additions of a `Pile` that are not put off. Nothing looks at what they add to.
  bool undoable = false;    ///< Logs what it overwrites, so that it can be run again.

  auto operator<=>(const Variant&) const = default;
};

/// What the launches that will use an executable promise, so that it need not check.
struct Promises {
  Variant variant;
  bool unwatched = false;
  /// By access: a bit for each axis whose index stays within it.
  std::vector<uint8_t> axes_in_range;
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual Tiling tiling(const Task& task) const = 0;
  /// `task` must outlive the result, and so must the back end.
  virtual std::unique_ptr<Executable> compile(const AnalysedTask& task, const Promises& promises) = 0;
};

/// Runs one iteration after another and takes no analysis on trust. It defines what the IR means.
std::unique_ptr<Backend> make_interpreter();

/// Machine code with iterations in vector lanes. `lanes` is 1, 2, 4, 8 or 16, or 0 for what suits this CPU. A task
/// is cut into functions of about `piece_size` LLVM instructions, or for 0 as many as suit LLVM.
std::unique_ptr<Backend> make_llvm_backend(int lanes, size_t piece_size, const std::optional<CacheOptions>& cache);

}  // namespace pullback::compiler
