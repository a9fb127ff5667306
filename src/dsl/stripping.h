#pragma once

#include <string>
#include <unordered_set>

#include "runtime/session/session.h"

namespace pullback::kernels::detail {

using compiler::Scalar;
using compiler::Type;

/// The host gets plain numbers, which are *stripped* of their derivatives. One that it later hands to the same tape or
/// forward mode may be made from them, and it is an error for the loss to depend on that.
///
/// A value is cleared if it was handed over before the stripping. So is a short decimal such as 0.25, as long as all
/// that was stripped had more digits: a literal looks like that, and a result hardly ever does.
class Stripping {
 public:
  /// `source` names a field or a kernel.
  void note(const runtime::Session& session, const std::string& source, Type type, Scalar value);
  /// A cut, unless `value` is cleared.
  runtime::NumberPointer judge(const runtime::Session& session, const std::string& receiver, Type type, Scalar value);

 private:
  void enter(const runtime::Session& session);

  uint64_t region_ = 0;
  std::string source_;  ///< Empty until something is stripped.
  bool any_short_ = false;
  std::unordered_set<double> cleared_;
};

}  // namespace pullback::kernels::detail
