// The contract between GPU code and the host that launches it.
//
// A GPU cannot call the host from inside a loop, so a kernel leaves records in a `Status`, which the host reads when it
// next waits. What the host must see to before anything else runs *pauses* the queue: all later kernels then do
// nothing, and the host sends them again. An error only makes later tasks do nothing.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compiler/backends/backend.h"
#include "compiler/ir/bulk.h"

namespace pullback::compiler::gpu {

constexpr int kBlockThreads = 128;

/// An element in a table: its address, with its type in the top bits.
constexpr int kSizeShift = 61;  ///< Of the logarithm of its size.
constexpr uint64_t kFloatBit = uint64_t{1} << 63;
constexpr uint64_t kAddressMask = (uint64_t{1} << kSizeShift) - 1;

// Tables are open-addressed, with a power of two of entries that each begin with a key, which is zero while unused.

/// What an element held before a launch first wrote it.
struct LoggedCell {
  uint64_t key;
  uint64_t old;
};
/// The additions to an element that have been put off.
struct PendingSum {
  uint64_t key;
  uint64_t largest;  ///< The bits of the largest magnitude, as a double.
  uint64_t high;     ///< A double for `Concurrency::Widened`.
  uint64_t low;
};
struct PendingTerm {
  uint64_t sum;  ///< The address of its `PendingSum`.
  double value;
};
struct StrayRecord {
  uint32_t access;
  int32_t cell;
  uint64_t old;
};
/// The first stray of one access of one task whose value is used.
struct WarningRecord {
  static constexpr uint32_t kToken = uint32_t{1} << 30;  ///< In `access`, with a site. The first index is a token.

  uint64_t key;
  uint32_t launch;
  uint32_t access;
  int32_t indices[kMaxAxes];
  uint64_t unused[2];
};
/// Followed by the values.
struct PrintRecord {
  uint32_t launch;
  uint32_t message;
  int64_t iteration;
};

/// Launches are numbered from one, anew after each wait.
struct Status {
  static constexpr uint32_t kInterrupted = ~uint32_t{0};
  /// In the first word of `fault`, with an access's number. Otherwise that is a message's, or `kMiscounted`.
  static constexpr uint32_t kBadIndex = uint32_t{1} << 31;
  static constexpr uint32_t kMiscounted = kBadIndex - 1;
  static constexpr size_t kWarningRecords = 64;
  static constexpr size_t kFaultWords = 1024;

  struct Header {
    uint32_t paused;  ///< The launch that paused the queue, or zero.
    uint32_t failed;  ///< The launch that raised an error, `kInterrupted`, or zero.
    uint32_t full;    ///< A bit for each `Store` that it ran out of. With none, it paused for strays.
    uint32_t any_warning;
    uint64_t strays;
    uint64_t print_cursor;  ///< In bytes, like the next.
    uint64_t print_end;
    uint64_t lost_lines;
    uint64_t differs;
    // Only kernels use the rest.
    uint64_t blocks_done;
    uint64_t terms;
    uint64_t term_bits;
  } header;
  WarningRecord warnings[kWarningRecords];
  /// What failed and then its indices or values, in the low halves. The high halves let the lowest iteration win.
  uint64_t fault[kFaultWords];
};

/// Memory that a launch may be given besides its arrays.
enum class Store : uint8_t {
  Status,
  Interrupt,  ///< A word that the host sets, to stop long loops.
  Prints,     ///< Empty if the launch is muted.
  Strays,     ///< Empty if nobody needs to hear of them.
  Partials,   ///< [reduction][block].
  SumKeys,    ///< By reduction. Zeros between launches, like `Sums`.
  Sums,
  Terms,
  UndoLog,
  WatchLog,  ///< By buffer. Empty if that is not watched.
  // Stacks and kept values begin in an area, as [slot][thread or iteration], whose size is in slots. Those that outgrow
  // it move to a pool.
  Stack,
  StackPool,
  Kept,
  KeptPool,
  KeptMoves,  ///< By iteration: one more than its offset in the pool, or zero. Empty if there is no pool.
  Cursors,    ///< Two zeros: how much of each pool is taken.
};
constexpr size_t kStores = static_cast<size_t>(Store::Cursors) + 1;

/// One 64-bit word of a kernel's only parameter.
struct Argument {
  enum class Kind : uint8_t {
    Launch,   ///< Its number.
    Site,     ///< Tells its task from others.
    Threads,  ///< That take iterations.
    IsLong,   ///< Whether it should look for an interrupt as it starts.
    Begin,
    Extent,
    Parameter,
    Array,
    Address,  ///< Of a store.
    Size,     ///< In bytes, unless said.
  };
  Kind kind;
  Store store = Store::Status;
  int32_t index = 0;

  auto operator<=>(const Argument&) const = default;
};

/// A kernel with more takes the address of its words instead, since a parameter has at most 4 KB.
constexpr size_t kMaxDirectArguments = 500;
constexpr const char* kEntryName = "pullback_kernel";

struct Code {
  std::string key;  ///< Equal for equal code.
  std::string ptx;
  std::vector<Argument> arguments;
  bool is_in_pieces = false;
};

/// What a task's code does with its accesses.
struct AccessPlan {
  AccessPlan(const AnalysedTask& task, const Promises& promises);

  /// Whether it goes to `Store::Sums`.
  bool is_put_off(const Access& access) const { return put_off[access.number]; }

  std::vector<bool> put_off;
  std::vector<bool> spilt;         ///< By access: whether its element goes there now and then.
  std::vector<bool> checked;       ///< By access: whether an index may leave its axis.
  std::vector<bool> strays_reach;  ///< By array.
};

/// The kernels that every program uses. Their parameters are as `FixedParameter` lists them.
struct FixedKernel {
  enum class Kind : uint8_t {
    Bulk,
    Differs,     ///< Sets `Header::differs`.
    SwapLogged,  ///< Exchanges a table of `LoggedCell` with the elements, which have moved by a parameter.
    RoundTerms,
    AddExact,
    AddWidened,
  };
  Kind kind;
  BulkOp op = BulkOp::Fill;
  Type type = Type::U64;

  auto operator<=>(const FixedKernel&) const = default;
};
enum FixedParameter : int32_t {
  kStart,
  kOther,
  kValue,
  kCount,
  kIsPacked,
  kRun,
  kRank,
  kAxes,  ///< A count and a stride for each.
};
constexpr int kMaxBulkRank = kMaxAxes + 1;

/// Turns tasks into PTX for compute capability 7.5 and later, with one iteration at a time in each thread.
class Compiler {
 public:
  virtual ~Compiler() = default;

  /// `is_loaded` is given the key, and can spare the making of the text.
  virtual Code compile(const AnalysedTask& task, const Promises& promises,
                       const std::function<bool(const std::string&)>& is_loaded) = 0;
  virtual Code compile(FixedKernel kernel) = 0;

  /// Facts that outlast the process, if there is a cache.
  virtual bool remembers(const std::string& fact) = 0;
  virtual void remember(const std::string& fact) = 0;
};

/// The arguments are as for `make_llvm_backend`.
std::unique_ptr<Compiler> make_compiler(size_t piece_size, const std::optional<CacheOptions>& cache);

}  // namespace pullback::compiler::gpu
