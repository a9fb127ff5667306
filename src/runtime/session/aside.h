#pragma once

#include "runtime/session/session.h"

namespace pullback::runtime {

/// While it lives, what is asked of a session is hidden from the observers, and from a tape that was open.
class Aside {
 public:
  /// What concerns all fields, such as clearing gradients, concerns only `fields` and those that are made meanwhile.
  Aside(Session& session, const std::set<std::shared_ptr<Field>>& fields);
  Aside(const Aside&) = delete;
  Aside& operator=(const Aside&) = delete;
  ~Aside();

 private:
  void swap();

  Session& session_;
  bool has_tape_;
  std::vector<std::unique_ptr<Mode>> modes_;
  std::vector<Session::Level> levels_;
  std::vector<Session::OpenCall> calls_;
  std::vector<Cuts*> cuts_of_levels_;
  std::thread::id owner_;
  std::vector<std::weak_ptr<Field>> fields_;
  std::set<const Field*> given_;
  std::weak_ptr<Tape> last_tape_;
  uint64_t region_ = 0;
  Cuts cuts_;
  bool mutes_ = true;
};

}  // namespace pullback::runtime
