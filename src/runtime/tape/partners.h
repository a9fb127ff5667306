// A partner finds the fields as its call left them. The tape saves the call's *state* for that: fields that the call
// reads without first having reset them. *Scratch* fields are not saved, since partners work those out again. One that
// reads what is lost instead is stopped.
#pragma once

#include <functional>
#include <map>

#include "runtime/tape/steps.h"

namespace pullback::runtime {

enum class Touch : uint8_t { Reads, Stores, Adds };

Touch touch_of(const Footprint& footprint);

/// Sorts the fields of each call with a partner into state and scratch.
class CallState {
 public:
  /// For each shielded access. A call without a partner may do the resetting for the next one that has one.
  void note(Field& field, const Box& box, Touch touch, Shield shield);
  /// Calls `keep` for the state of the call that has ended.
  void end_call(const std::function<void(Field&, const Box&)>& keep);

 private:
  struct Use {
    BoxSet reset;
    BoxSet touched;
    bool is_read = false;
    bool has_history = false;  ///< The call builds on what it found.
  };

  std::map<Field*, Use> uses_;
};

/// The cells that a backward pass cannot wind back to the step that it has reached.
class LostCells {
 public:
  /// For each step, last first.
  void pass(const Step& step);
  void begin_partner() { reset_.clear(); }
  /// Throws `GradientError` if `reader`, a part of the partner of `call`, reads one without having stored to it.
  void check(Field& field, const Box& box, Touch touch, const std::string& call, const std::string& reader);

 private:
  std::map<const Field*, BoxSet> lost_;
  std::map<const Field*, BoxSet> reset_;
};

}  // namespace pullback::runtime
