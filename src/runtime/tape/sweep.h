#pragma once

#include <limits>
#include <set>
#include <unordered_map>

#include "runtime/launch/device.h"
#include "runtime/launch/locals.h"
#include "runtime/launch/stacks.h"
#include "runtime/programs/outer.h"
#include "runtime/tape/steps.h"

namespace pullback::runtime {

/// What a tape knows of one field.
struct History {
  BoxSet touched;  ///< By any step so far.
  BoxSet needed;   ///< What the reverse of some step will read.
  BoxSet written;  ///< By kernels, and known only to a tape without a loss.
  /// What calls with a partner touched. It is saved from plain steps but not from other such calls: a scratch field
  /// that they share is theirs to work out again.
  BoxSet seen_by_partners;
  /// From this step on, the tape may need the field as it was or may have saved some of it.
  size_t guarded_since = std::numeric_limits<size_t>::max();
  bool overwritten = false;  ///< Whether a store may have followed another access to its cell.
  bool is_computed = false;  ///< Whether it was given anything but the host's constants.
  bool is_read_by_host = false;
  size_t written_until = 0;  ///< The number of steps when it was last written.
  /// The cell and the step of each write of an input that follows a read by the host.
  std::set<std::pair<int64_t, size_t>> input_writes;

  void note_write(size_t step, bool is_constant) {
    written_until = step + 1;
    is_computed = is_computed || !is_constant;
  }
};

using Histories = std::unordered_map<Field*, History>;

/// Carries gradients back through steps. It owns the fields' shadows while it lives.
class Sweep {
 public:
  /// Reverse tasks go to `launcher`, like any other launch.
  Sweep(Device& device, Launcher& launcher, Outer* outer, const Histories& histories, bool retain_grad,
        NumberAdjoints& numbers, StackAccount& stacks);
  Sweep(const Sweep&) = delete;
  Sweep& operator=(const Sweep&) = delete;
  ~Sweep() { drop_shadows(); }

  /// A `PartnerStep` is left to the tape.
  void reverse(const Step& step);
  void reverse(const NumberStep& step);
  compiler::StoreRule rule_for(Field& field) const;
  /// After the first step: shows the gradients of computed values where the value on entry was never read.
  void finish();

 private:
  void make_shadow(Field& field) const;
  void drop_shadows() const;
  void apply_with_shadow(BulkOp op, Field& field, const Box& box, int component) const;
  Locals gradients_of_locals(const Program& program, int64_t launch);
  std::vector<compiler::StoreRule> rules_for(const Program& program) const;
  Runnable& reverse_of(const TaskStep& step);
  void reverse(const TaskStep& step, int64_t launch);
  void reverse(const Operation& operation);
  void reverse_store(Field& field, const Box& box, int component) const;

  MemorySpace& space_;
  Launcher& launcher_;
  Outer* outer_;
  const Histories& histories_;
  bool retain_grad_;
  NumberAdjoints& numbers_;
  StackAccount& stacks_;
  std::unordered_map<const Program*, std::vector<Runnable*>> reverses_;  ///< By task; null until it is needed.
  int64_t launch_ = -1;
  Block local_gradients_;  ///< Of that launch.
};

}  // namespace pullback::runtime
