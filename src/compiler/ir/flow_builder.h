#pragma once

#include <deque>
#include <set>
#include <span>
#include <vector>

#include "compiler/ir/emitter.h"

namespace pullback::compiler {

/// Time and memory for compiling grow in proportion to this.
constexpr size_t kMaxOperations = 1'000'000;

/// Builds structured control flow from begin and end calls, with jumps.
///
/// The IR has no jumps. `break`, `continue` and `return` all *leave a scope*: that sets the scope's flag, loops on the
/// way out stop, and the rest of each enclosing block is wrapped in a branch on the flag.
///
/// It also holds the limits on a kernel's size and depth, and throws `Unsupported` beyond them.
class FlowBuilder {
 public:
  struct Scope {
    size_t frame;
  };

  explicit FlowBuilder(Task& task);

  Emitter& emitter();
  /// Whether code emitted now runs exactly once per launch.
  bool at_top_level() const;

  Scope begin_scope();
  void leave(Scope scope);
  /// A variable that starts at zero where `scope` begins, to carry a value out of it.
  Variable declare_before(Scope scope, Type type);
  void end_scope();

  /// Code that goes into a block of its own rather than into the kernel. No jump may leave it, and its loops are
  /// serial.
  void begin_apart();
  Block end_apart();

  void begin_if(Value condition);
  void begin_else();
  /// Each result is the value from the arm that ran, in the promoted type of the pair.
  std::vector<Value> end_if(std::span<const Value> from_then = {}, std::span<const Value> from_else = {});

  Value begin_loop(Value begin, Value end);
  /// `bounds` holds begin and end for each axis. Gives the indices.
  std::vector<Value> begin_parallel(std::vector<Value> bounds);
  void end_loop();

 private:
  enum class Kind { Scope, Guard, Then, Else, Loop, Parallel, Apart };

  struct Frame {
    Kind kind;
    Block* parent;
    Block block;  ///< Unused by a scope, whose code goes into `parent`.
    std::vector<Value> operands;
    Block then_block;        ///< For `Else`. For a scope, what `declare_before` emitted.
    size_t start = 0;        ///< For a scope: where it begins in `parent`.
    Variable left;           ///< For a scope: its flag.
    std::set<size_t> exits;  ///< The scopes that code within may have left.
  };

  void check_size() const;
  Frame& open(Kind kind, std::vector<Value> operands);
  Frame close();
  void close_guards();
  Value still_inside(const std::set<size_t>& scopes);
  void guard_rest(const std::set<size_t>& scopes);

  Emitter emitter_;
  std::deque<Frame> frames_;
};

}  // namespace pullback::compiler
