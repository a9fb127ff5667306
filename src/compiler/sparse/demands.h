// A task never allocates. Before it runs, a *survey* finds the pages that it needs and that have no slot: that is the
// part of the task that computes addresses. Where those depend on the task's own writes, the survey makes the writes
// too, and they must be undone.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Why a page needs a slot.
enum class Demand : uint8_t {
  Write,
  Append,    ///< In whatever order the iterations run, these fill the same pages.
  Gradient,  ///< It is read, so a reverse adds to its gradient.
};

/// A mark is a `Report` of a key and of whether that lacks a slot, since all passes leave those alone.
struct DemandMarks {
  struct Mark {
    int pager;
    Demand demand;

    auto operator<=>(const Mark&) const = default;
  };
  std::map<uint64_t, Mark> by_message;
  std::map<int, int> pagers;  ///< By the buffer of each pool.
  std::vector<int> pools;     ///< One buffer for each pager.
  std::set<int> lists;        ///< The pagers that are dynamic nodes.
};

class Demands {
 public:
  enum class Purpose : uint8_t {
    Run,
    Record,   ///< It runs, and may be reversed later.
    Reverse,  ///< By hand, on memory as it is.
  };
  /// What a survey has after the kernel's buffers. It lists `key * pagers + pager + 1` for what is missing, maybe more
  /// than once, and counts on when the list is full. The filter is as long as the list, and must start as zeros.
  enum Findings : uint8_t { kCount, kList, kFilter };

  /// Takes the marks out of a lowered kernel.
  Demands(Kernel& kernel, DemandMarks marks);

  const std::vector<int>& pools() const { return marks_.pools; }
  /// Of the surveys.
  const Signature& signature() const { return signature_; }
  /// None if the task can lack nothing.
  std::optional<Task> survey(size_t task, Purpose purpose) const;
  /// Whether its addresses may depend on what other iterations write, which is a race if they do.
  bool may_depend_on_race(size_t task) const { return may_depend_on_race_[task]; }

 private:
  struct Slice;

  const DemandMarks::Mark* mark_of(const Instruction& instruction) const;
  ValueMap<bool> find_list_contents(const Task& task) const;
  bool only_fills_lists(const Instruction& branch) const;
  Slice slice(const Task& task, std::initializer_list<Demand> wanted, bool follows_writes) const;
  void note_findings(Slice& slice) const;
  void remove_marks(Signature& signature, Task& task, bool may_miss) const;

  DemandMarks marks_;
  std::vector<Task> tasks_;  ///< With their marks.
  std::vector<bool> may_depend_on_race_;
  Signature signature_;
};

}  // namespace pullback::compiler
