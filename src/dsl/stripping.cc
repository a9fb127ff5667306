#include "dsl/stripping.h"

#include <fmt/format.h>

#include <cmath>

namespace pullback::kernels::detail {
namespace {

// So that forward mode stays in bounded memory.
constexpr size_t kMaxCleared = 1 << 16;

// Within a few roundings of a number of three digits.
bool is_short(Type type, double value) {
  if (value == 0 || !std::isfinite(value)) return true;
  const double digits = value / std::pow(10, std::floor(std::log10(std::abs(value))) - 2);
  return std::abs(digits - std::round(digits)) <= std::abs(digits) * (type == Type::F32 ? 2e-7 : 1e-14);
}

}  // namespace

void Stripping::enter(const runtime::Session& session) {
  if (region_ != session.region()) *this = {};
  region_ = session.region();
}

void Stripping::note(const runtime::Session& session, const std::string& source, Type type, Scalar value) {
  enter(session);
  source_ = source;
  any_short_ = any_short_ || is_short(type, value.as_double(type));
  cleared_.erase(value.as_double(type));
}

runtime::NumberPointer Stripping::judge(const runtime::Session& session, const std::string& receiver, Type type,
                                        Scalar value) {
  if (!is_float(type) || !session.tracks()) return nullptr;
  enter(session);
  const double number = value.as_double(type);
  if (source_.empty() && cleared_.size() < kMaxCleared) cleared_.insert(number);
  if (source_.empty() || cleared_.contains(number) || (!any_short_ && is_short(type, number))) return nullptr;
  return session.cut_number(fmt::format(
      "the loss depends on a number that the host gave to {}, and that may have been made from what it took from {}, "
      "which has lost its derivative. Do that work in a kernel; or, if the two are unrelated or the cut is meant, take "
      "the value inside runtime.no_grad().",
      receiver, source_));
}

}  // namespace pullback::kernels::detail
