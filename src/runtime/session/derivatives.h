#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "runtime/session/cuts.h"
#include "runtime/session/workshop.h"
#include "runtime/storage/mover.h"

namespace pullback::runtime {

/// Which fields stand for `.grad` and `.dual`, when each open mode needs derivatives of its own.
///
/// A tape needs its gradients only at its end. So once something inside it works with a field's gradient, the tape
/// *hides* its own, and a new one takes its place as ordinary state. Forward modes need their duals all the time: the
/// outermost has the fields' own, and each of the others a further *set*.
class Derivatives {
 public:
  /// `cuts` are the outermost mode's.
  Derivatives(Workshop& workshop, Cuts& cuts) : workshop_(workshop), cuts_(cuts) {}

  /// `outer` is null for a tape that is inside no mode.
  void open_tape(Mover* outer, bool is_deferred) { tapes_.push_back({outer, is_deferred}); }
  /// Brings back what the innermost tape has hidden, with the seeds that nothing inside it has used. A deferred
  /// tape has no result to show, so there the inner ones stay.
  void close_tape();
  bool has_tape() const { return !tapes_.empty(); }
  bool hides_any() const { return has_tape() && !tapes_.back().hidden.empty(); }
  /// Has that tape forget the arrays of other libraries, whose gradients their owners see to from now on.
  void release_external();
  /// Brings back the fields' own gradients, or hides them again.
  void set_aside(bool is_aside);

  /// Gives its set of duals.
  int open_forward_mode();
  void close_forward_mode();
  int forward_modes() const { return forward_modes_; }
  /// The set that `.dual` means: that of the last forward mode, open or not, in the innermost one that is open.
  int shown_duals() const { return shown_duals_; }

  /// A derivative as state for the open modes. `duals` is a set.
  Field& state(Field& field, Plane plane, int duals);
  /// The same for the gradient, if an inner derivative is about to work with it.
  Field& inner_gradient(Field& field, bool by_hand);
  /// Null unless a mode may have a derivative of it.
  Field* find_state(Field& field, Plane plane);
  Field* find_dual(Field& field, int duals);

  /// The program reads these cells of `.grad`. If that is an inner result, what was written there is part of it.
  void note_read(Field& field, const Box& box);
  /// Zeroes what `.grad` shows. `keeps_seeds` first gives them to the innermost tape.
  void clear_gradient(Field& field, Mover* top, bool keeps_seeds);

 private:
  struct Hidden {
    std::shared_ptr<Field> gradient;
    Field::GradientState state;
    bool is_used = false;  ///< By an inner derivative.
    bool by_hand = false;  ///< Then no tape knows which cells its strays have written.
  };
  struct OpenTape {
    Mover* outer;
    bool is_deferred;
    std::map<std::shared_ptr<Field>, Hidden> hidden;
  };
  using Duals = std::map<std::weak_ptr<Field>, std::shared_ptr<Field>, std::owner_less<>>;

  void hide(Field& field);
  void hide(OpenTape& tape, const std::shared_ptr<Field>& field);
  void take_seeds(const OpenTape& tape, Field& field, Hidden& hidden);
  void keep_inner(Field& field, Hidden& hidden);
  static void exchange(Field& field, Hidden& hidden);

  Workshop& workshop_;
  Cuts& cuts_;
  /// The gradients in which a deferred tape has left inner results.
  std::set<std::weak_ptr<Field>, std::owner_less<>> left_behind_;
  std::vector<OpenTape> tapes_;
  std::vector<Duals> inner_duals_;  ///< The sets from 1 on.
  int forward_modes_ = 0;
  int shown_duals_ = 0;
};

}  // namespace pullback::runtime
