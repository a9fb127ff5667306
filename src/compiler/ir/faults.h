// Faults of values that may be thrown away, as in `select(i > 0, x[i - 1], 0)`.
//
// Such a value travels with a *token*, an `I32` that is zero if all is well. Otherwise it tells the site and how far an
// index was outside its axis. Of two tokens the larger is the graver, and a use of the value reports it.
#pragma once

#include "compiler/ir/emitter.h"
#include "compiler/ir/ir.h"
#include "pullback/error.h"

namespace pullback::compiler {

class DivisionByZero : public Error {
 public:
  using Error::Error;
};

struct Token {
  static constexpr int32_t kFatal =
      1 << 30;  ///< Without it, an index has only left its axis, or an integer has wrapped.
  static constexpr int kSiteShift = 16;
  /// The low bits hold a negative index, or else by how much it exceeds the last plus one, up to this.
  static constexpr int32_t kFar = (1 << (kSiteShift - 1)) - 1;

  /// For a site's number.
  static int32_t of(uint64_t site) { return static_cast<int32_t>(site + 1) << kSiteShift; }

  bool is_fatal() const { return (bits & kFatal) != 0; }
  int site() const { return ((bits & ~kFatal) >> kSiteShift) - 1; }

  int32_t bits;
};

/// Gives its number. Throws `Unsupported` if there are more than tokens can tell apart.
int add_fault_site(Signature& signature, const FaultSite& site);
/// The number of the message that reports a token.
int require_fault_message(Signature& signature);

/// Whether the integer `Add`, `Sub`, `Mul` or `Shl` that gave `result` has wrapped.
Value wraps(Emitter& e, Op op, Value a, Value b, Value result);

/// Whether a bad index of this access is a fault there and then. The writes of a reverse task mirror loads that the
/// forward task has answered for.
bool answers_for_indices(const Task& task, const Instruction& access);

/// What went wrong, as in "x[_, 4] is out of range: axis 1 runs from 0 to 3".
std::string describe_fault(const Signature& signature, Token token, std::span<const Scalar> parameters);
/// Throws `OutOfRange` for the index that `what` describes.
[[noreturn]] void refuse_index(const Signature& signature, int32_t position, std::string_view what);
/// For a token that is fatal.
[[noreturn]] void raise_fault(const Signature& signature, Token token, std::span<const Scalar> parameters);

}  // namespace pullback::compiler
