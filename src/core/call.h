#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <string_view>
#include <utility>

#include "core/fail.h"
#include "core/operand.h"
#include "pullback/plan.h"

namespace pullback {

/// The names under which a user called an operator, for error messages.
class Call {
 public:
  /// `spelling` must outlive the call.
  Call(std::string_view operator_name, const Spelling& spelling)
      : operator_name_(spelling.operator_name.empty() ? operator_name : spelling.operator_name), spelling_(spelling) {}

  std::string_view operator_name() const { return operator_name_; }

  /// The user's name for a field of the arguments.
  std::string_view spell(std::string_view field) const {
    for (const auto& [ours, theirs] : spelling_.arguments) {
      if (ours == field) return theirs;
    }
    return field;
  }

  /// Throws `InvalidArgument` with a message that opens with the operator's name.
  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) const {
    fail("{}: {}", operator_name_, fmt::format(format, std::forward<Args>(args)...));
  }

  /// Refuses too many axes, and a negative length.
  void require_lengths(std::string_view name, const Shape& shape) const {
    if (shape.size() > kMaxTensorRank)
      refuse("{} has {} axes but may have {} at most", name, shape.size(), kMaxTensorRank);
    for (const int64_t length : shape) {
      if (length < 0) refuse("{} has shape {} but no length may be negative", name, shape);
    }
  }

 private:
  std::string_view operator_name_;
  const Spelling& spelling_;
};

}  // namespace pullback
