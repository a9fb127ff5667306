// Numbers on their way between Python and a tape or forward mode.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bindings.h"
#include "runtime/session/session.h"

namespace pullback::python {

/// A number that Python gives to a kernel or an element.
struct Handed {
  nb::object plain;
  runtime::NumberPointer number;  ///< If it has a derivative, or may have had one.
};

bool is_tracked(nb::handle value);
/// A `float` if there is no `number`.
nb::object to_tracked(double value, runtime::NumberPointer number);

/// Whether it is zero, an integer or written out in the user's code, and so not made from anything that was read.
bool is_literal(nb::handle value);
compiler::SourcePosition position_of_caller();

/// Once Python has stripped a number of its derivative, any plain float that it hands over may be the result. Python's
/// *suspicion* then judges each. Until then this only notes them, since what was handed over before is not the result.
class Handovers {
 public:
  /// `slot` tells apart the floats of one call.
  Handed take(runtime::Session& session, nb::handle value, bool is_float, size_t slot, const std::string& receiver) {
    if (is_tracked(value)) return unwrap(value);
    if (session.region() == 0 || !is_float || PyLong_Check(value.ptr()) != 0) return {nb::borrow(value)};
    return judge(session, value, slot, receiver);
  }

  /// None if there is none in this region.
  nb::object suspicion(const runtime::Session& session) {
    enter(session.region());
    return suspicion_.is_valid() ? suspicion_ : nb::none();
  }
  void suspect(const runtime::Session& session, nb::object suspicion);
  /// Forgets all that is of another region.
  void enter(uint64_t region);

 private:
  static Handed unwrap(nb::handle value);
  Handed judge(runtime::Session& session, nb::handle value, size_t slot, const std::string& receiver);

  uint64_t region_ = 0;
  nb::object suspicion_;
  /// Digests of a value and its place in the user's code. They are sorted when the suspicion begins.
  std::vector<uint64_t> earlier_;
};

void bind_numbers(nb::module_& module);

}  // namespace pullback::python
