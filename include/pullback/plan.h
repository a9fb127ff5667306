#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "pullback/export.h"

namespace pullback {

/// What a front end's users call an operator and its arguments. Error messages use these names.
///
///     const Spelling spelling{"aclnnMhcPost", {{"h_res", "hRes"}, {"y", "out"}}};
struct Spelling {
  std::string_view operator_name = {};
  /// Pairs of a field's name here and the user's name for it. A field that is not listed keeps its name.
  std::vector<std::pair<std::string_view, std::string_view>> arguments = {};
};

/// An operator call whose arguments have passed every check. Each `plan_` function returns one, or throws
/// `InvalidArgument` without touching any tensor.
///
/// A plan is immutable and cheap to copy. It keeps the addresses of its tensors and the thread count of the moment it
/// was made, but no reference to the arguments or the spelling.
class PULLBACK_API Plan {
 public:
  /// The bytes of scratch memory that `run` needs, often zero.
  size_t workspace_size() const;

  /// The same call on other memory. There is one address for each tensor field of the operator's arguments, in the
  /// order of their declaration; that of an absent or empty tensor is ignored, and absent ones at the end may be left
  /// out. Throws `InvalidArgument` if an address is null or misaligned, or if an output would overlap another tensor.
  [[nodiscard]] Plan bind(std::span<void* const> addresses) const;

  /// Writes every element of every output. `workspace` has `workspace_size()` bytes, with any alignment and contents.
  /// Threads may run one plan at the same time, each with a workspace of its own.
  ///
  /// Running cannot fail. It throws `InvalidArgument`, before any work, only if it has nothing to run on: a null
  /// workspace where one is needed, or a tensor that was planned without data and never bound.
  void run(void* workspace) const;

  /// Allocates the workspace too, so it may throw `OutOfMemory`.
  void run() const;

 private:
  friend class Planner;
  struct State;

  Plan(std::shared_ptr<const State> state, std::vector<void*> addresses);

  std::shared_ptr<const State> state_;
  std::vector<void*> addresses_;
};

/// The instruction set that operators use on this machine, such as "AVX2".
PULLBACK_API std::string_view vector_target();

}  // namespace pullback
