#pragma once

namespace pullback::acl {

/// The process's one `State`. It is never destroyed, because static destructors and other threads may make calls
/// while the process exits.
template <class State>
State& immortal() {
  static State* const state = new State;
  return *state;
}

}  // namespace pullback::acl
