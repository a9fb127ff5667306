#include "acl/runtime/status.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <new>

#include "acl/acl_rt.h"
#include "acl/base/environment.h"

namespace pullback::acl {
namespace {

// Plain arrays need no memory when memory has run out, and outlive a thread's destructors, which may make calls.
using Text = std::array<char, 4096>;
thread_local Text unread_messages;
thread_local Text read_messages;
thread_local int last_runtime_code = ACL_SUCCESS;

// Puts `line` first, and drops the oldest lines if they no longer fit.
void remember(std::string_view line) {
  std::string_view older = unread_messages.data();
  while (!older.empty() && line.size() + 1 + older.size() >= unread_messages.size()) {
    const size_t last_break = older.rfind('\n');
    older = older.substr(0, last_break == std::string_view::npos ? 0 : last_break);
  }
  char* end = unread_messages.data() + line.size();
  if (!older.empty()) {
    std::memmove(end + 1, older.data(), older.size());
    *end = '\n';
    end += 1 + older.size();
  }
  *end = '\0';
  std::copy(line.begin(), line.end(), unread_messages.begin());
}

// The second and third digits of a code name the layer that raised it.
bool is_aclnn_code(int code) { return code / 1000 % 100 == 61; }

struct Failure {
  int runtime_code;
  int aclnn_code;
  const char* reason;
};

Failure current_failure() noexcept {
  try {
    throw;
  } catch (const Refusal& error) {
    return {error.code(), is_aclnn_code(error.code()) ? error.code() : ACLNN_ERR_RUNTIME_ERROR, error.what()};
  } catch (const InvalidArgument& error) {
    return {ACL_ERROR_INVALID_PARAM, ACLNN_ERR_PARAM_INVALID, error.what()};
  } catch (const Unsupported& error) {
    return {ACL_ERROR_RT_FEATURE_NOT_SUPPORT, ACLNN_ERR_PARAM_INVALID, error.what()};
  } catch (const OutOfMemory& error) {
    return {ACL_ERROR_RT_MEMORY_ALLOCATION, ACLNN_ERR_RUNTIME_ERROR, error.what()};
  } catch (const std::bad_alloc&) {
    return {ACL_ERROR_BAD_ALLOC, ACLNN_ERR_RUNTIME_ERROR, "out of memory"};
  } catch (const std::exception& error) {
    return {ACL_ERROR_RT_INTERNAL_ERROR, ACLNN_ERR_INNER, error.what()};
  } catch (...) {
    return {ACL_ERROR_RT_INTERNAL_ERROR, ACLNN_ERR_INNER, "an exception of unknown type"};
  }
}

// An operator's message opens with its name, which the name of the call replaces.
const char* without_opening_name(const char* reason) {
  const char* gap = std::strchr(reason, ' ');
  return gap != nullptr && gap != reason && gap[-1] == ':' ? gap + 1 : reason;
}

void report_if_misuse(const char* call, const char* line) noexcept {
  try {
    try {
      throw;
    } catch (const Misuse& error) {
      const CallSite site = call_site();
      if (!should_report(Finding::Misuse, site, call)) return;
      std::vector<Mention> mentions = error.mentions();
      mentions.insert(mentions.begin(), {"called at", site});
      report(Finding::Misuse, line, mentions);
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): another refusal, or no memory for the report.
  }
}

int last_error(const char* call, aclrtLastErrLevel level, bool clear) {
  const int refusal = runtime_call(call, [&] {
    if (level != ACL_RT_THREAD_LEVEL) fail("level is {} but must be ACL_RT_THREAD_LEVEL", static_cast<int>(level));
  });
  if (refusal != ACL_SUCCESS) return refusal;
  return clear ? std::exchange(last_runtime_code, ACL_SUCCESS) : last_runtime_code;
}

}  // namespace

const char* current_reason() noexcept { return current_failure().reason; }

int report_failure(Api api, const char* call) noexcept {
  const Failure failure = current_failure();
  const int code = api == Api::Runtime ? failure.runtime_code : failure.aclnn_code;
  if (api == Api::Runtime) last_runtime_code = code;
  Text line;
  std::snprintf(line.data(), line.size(), "%s: %s (error %d)", call, without_opening_name(failure.reason), code);
  remember(line.data());
  log_error(line.data());
  if (is_checking()) report_if_misuse(call, line.data());
  return code;
}

}  // namespace pullback::acl

using namespace pullback::acl;

const char* aclGetRecentErrMsg() {
  if (unread_messages[0] == '\0') return nullptr;
  read_messages = unread_messages;
  unread_messages[0] = '\0';
  return read_messages.data();
}

aclError aclrtGetLastError(aclrtLastErrLevel level) { return last_error(__func__, level, true); }

aclError aclrtPeekAtLastError(aclrtLastErrLevel level) { return last_error(__func__, level, false); }
