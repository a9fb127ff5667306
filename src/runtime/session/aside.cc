#include "runtime/session/aside.h"

#include "core/fail.h"

namespace pullback::runtime {

Aside::Aside(Session& session, const std::set<std::shared_ptr<Field>>& fields)
    : session_(session), has_tape_(session.nesting_.derivatives.has_tape()), modes_(1) {
  Derivatives& derivatives = session.nesting_.derivatives;
  if (session.is_nested() || derivatives.hides_any() || derivatives.forward_modes() != 0) {
    fail<Unsupported>(
        "kernels cannot be run again for a transform or a second derivative while forward mode is open, or a tape that "
        "has taken a derivative inside itself");
  }
  for (const std::shared_ptr<Field>& field : fields) {
    if (field->is_external()) continue;
    fields_.push_back(field);
    given_.insert(field.get());
  }
  if (has_tape_) derivatives.close_tape();
  swap();
}

Aside::~Aside() {
  swap();
  const bool is_deferred = session_.levels_.empty() || !session_.levels_.back().tape->loss();
  if (has_tape_) session_.nesting_.derivatives.open_tape(nullptr, is_deferred);
  for (const std::weak_ptr<Field>& field : fields_) {
    if (!field.expired() && !given_.contains(field.lock().get())) session_.fields_.push_back(field);
  }
}

void Aside::swap() {
  // The mode at the bottom stays.
  std::swap(session_.modes_.modes_, modes_);
  std::swap(session_.modes_.modes_.front(), modes_.front());
  std::swap(session_.levels_, levels_);
  std::swap(session_.calls_, calls_);
  std::swap(session_.nesting_.cuts, cuts_of_levels_);
  std::swap(session_.owner_, owner_);
  std::swap(session_.fields_, fields_);
  std::swap(session_.last_tape_, last_tape_);
  std::swap(session_.region_, region_);
  std::swap(session_.cuts_, cuts_);
  std::swap(session_.observers_.are_muted, mutes_);
}

}  // namespace pullback::runtime
