// A *script* is what a front end asked of a session for a while, kept so that it can be asked again with other values
// or in other modes. With its *ports*, the cells that it touches, it is a pure function.
#pragma once

#include <deque>
#include <set>
#include <unordered_map>
#include <variant>

#include "runtime/replay/first_values.h"
#include "runtime/session/session.h"

namespace pullback::runtime {

/// Its contents are a dense array with an axis for the components, and then the field's axes in the order of memory.
struct Port {
  std::shared_ptr<Field> field;
  Box touched;
  std::optional<Box> written;
  bool carries;  ///< Whether the field has a gradient.
  std::shared_ptr<FirstValues> first_values;
  bool reads_first_values;
  Cut cut;  ///< For an array that was given values whose derivatives are incomplete.
};

struct Script {
  /// Counts the tracked numbers of all the scripts of a recording.
  using Slot = int64_t;
  static constexpr Slot kNoSlot = -1;

  /// What a launch takes or gives besides plain arguments. Few have any.
  struct Extras {
    std::vector<std::pair<int, Slot>> arguments;  ///< By parameter.
    std::vector<Slot> results;
    std::vector<Scalar> seen;  ///< The results as they were.
    /// What it found in memory that may change at any time.
    std::vector<std::pair<Field*, CellCopy>> borrowed;
  };
  struct Launch {
    std::shared_ptr<Program> program;
    std::span<const Scalar> arguments;
    uint64_t draws;
    std::unique_ptr<Extras> extras;
  };
  struct Read {
    std::shared_ptr<Field> field;
    int64_t cell;
    int component;
    Slot slot = kNoSlot;
    Scalar seen;
    Block all_seen;  ///< For all the cells, if they are to be checked.
  };
  struct Write {
    std::shared_ptr<Field> field;
    int64_t cell;
    int component;
    std::span<const Scalar> values;
    Block array;  ///< In place of `values`.
    bool is_on_host;
    bool is_literal;
    Slot slot;
  };
  struct Arithmetic {
    compiler::Op op;
    std::array<std::pair<Slot, double>, 2> operands;
    Slot slot;
  };
  /// The host compared a tracked number, or took its value.
  struct Look {
    Slot slot;
    double seen;
  };
  struct Call {
    CustomCall call;
    bool cuts_tangents;
  };
  struct Return {};
  /// Ends a solve's correction, whose actions are played once for each mode that differentiates them.
  struct Corrected {
    size_t first_action;
  };
  using Action = std::variant<Launch, Read, Write, Arithmetic, Look, std::unique_ptr<Call>, Return,
                              std::unique_ptr<Operation>, Corrected>;

  struct Value {
    double value = 0;
    NumberPointer number;
  };
  using Values = std::unordered_map<Slot, Value>;

  struct Conditions {
    uint64_t draw_offset = 0;  ///< Any but zero gives other random numbers.
    /// The values may differ from the recording's, so it is an error if the host would have seen that.
    bool may_differ = false;
    bool has_tape = false;
  };

  Script() = default;
  Script(const Script&) = delete;
  Script& operator=(const Script&) = delete;

  /// `values` has those of `imported` on entry, and its own too at the end.
  void play(Session& session, const Conditions& conditions, Values& values) const;

  std::deque<Action> actions;
  Arena scalars;
  std::set<std::shared_ptr<Field>> fields;  ///< All that its programs are bound to.
  std::vector<Port> ports;
  /// The numbers that it takes from earlier scripts, and the range of its own.
  std::vector<Slot> imported;
  Slot first_slot = 0;
  Slot end_slot = 0;
  bool draws = false;

  // Each is empty, or says why it cannot be played: at all, on other values, in forward mode, and in nested modes.
  std::string no_replay;
  std::string no_variation;
  std::string no_tangents;
  std::string no_nesting;
};

}  // namespace pullback::runtime
