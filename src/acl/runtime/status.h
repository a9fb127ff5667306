// The C boundary. Inside it a failure is an exception; `guarded` turns that into a code and a message. A plain `fail`
// becomes the code for an invalid parameter, and `refuse` names any other.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "acl/acl_base.h"
#include "acl/base/report.h"
#include "aclnn/opdev/op_errno.h"
#include "core/fail.h"

namespace pullback::acl {

/// A failure that has its own status code.
class Refusal : public Error {
 public:
  Refusal(int code, const std::string& reason) : Error(reason), code_(code) {}
  int code() const { return code_; }

 private:
  int code_;
};

template <class... Args>
[[noreturn]] void refuse(int code, fmt::format_string<Args...> format, Args&&... args) {
  throw Refusal(code, fmt::format(format, std::forward<Args>(args)...));
}

/// A refusal that no correct program meets, unlike that of a shape, which a program may try in order to learn whether
/// it is supported. So PULLBACK_CHECK reports it too, with the calls that had a part in it.
class Misuse : public Refusal {
 public:
  Misuse(int code, const std::string& reason, std::vector<Mention> mentions)
      : Refusal(code, reason), mentions_(std::move(mentions)) {}
  const std::vector<Mention>& mentions() const { return mentions_; }

 private:
  std::vector<Mention> mentions_;
};

template <class... Args>
[[noreturn]] void misuse(int code, std::vector<Mention> mentions, fmt::format_string<Args...> format, Args&&... args) {
  throw Misuse(code, fmt::format(format, std::forward<Args>(args)...), std::move(mentions));
}

/// Which set of status codes a call answers in.
enum class Api { Runtime, Aclnn };

inline void require_pointer(Api api, const void* pointer, std::string_view name) {
  if (pointer != nullptr) return;
  refuse(api == Api::Runtime ? ACL_ERROR_INVALID_PARAM : ACLNN_ERR_PARAM_NULLPTR, "{} must not be null", name);
}

/// The message of the exception being handled.
const char* current_reason() noexcept;

/// Records the exception being handled as the failure of `call`, and returns its code.
int report_failure(Api api, const char* call) noexcept;

/// The body of every C function.
template <class Body>
int guarded(Api api, const char* call, const Body& body) noexcept {
  try {
    body();
    return ACL_SUCCESS;
  } catch (...) {
    return report_failure(api, call);
  }
}

template <class Body>
int runtime_call(const char* call, const Body& body) noexcept {
  return guarded(Api::Runtime, call, body);
}

template <class Body>
int aclnn_call(const char* call, const Body& body) noexcept {
  return guarded(Api::Aclnn, call, body);
}

/// The body of a runtime call whose answer goes to the out-pointer `result`.
template <class Result, class Body>
int runtime_query(const char* call, Result* result, std::string_view name, const Body& body) noexcept {
  return runtime_call(call, [&] {
    require_pointer(Api::Runtime, static_cast<const void*>(result), name);
    *result = body();
  });
}

}  // namespace pullback::acl
