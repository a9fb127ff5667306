// The handler takes locks and allocates. That is sound for the faults that it reports, which are raised by the thread's
// own instruction, in the user's code or in a function such as memcpy, and never inside the allocator or the runtime's
// locks.
#include "acl/runtime/host_access.h"

#include <fmt/core.h>

#include <cerrno>
#include <csignal>
#include <mutex>

#include "acl/base/report.h"
#include "acl/check/checker.h"
#include "acl/runtime/heap.h"

namespace pullback::acl {
namespace {

struct sigaction previous_action;

// Returns whether the instruction can be tried again.
bool explain(const void* address) {
  const std::optional<Whereabouts> found = locate(address);
  if (!found) return false;
  if (found->place == Place::PinnedHost) {
    if (!found->block || found->offset >= found->capacity) return false;
    check_pinned_fault(*found->block, found->offset);
    return true;
  }
  const CallSite site = call_site();
  if (!should_report(Finding::HostAccess, site, {})) return false;
  std::vector<Mention> mentions = found->mentions();
  mentions.insert(mentions.begin(), {"at", site});
  report(
      Finding::HostAccess,
      fmt::format("host code dereferences device memory, at byte {} of a block of {} bytes; copy it with aclrtMemcpy",
                  found->offset, found->requested),
      mentions);
  exit_with_findings();
}

void on_fault(int signal, siginfo_t* details, void* context) {
  const int saved_errno = errno;
  const bool is_explained = details->si_code == SEGV_ACCERR && explain(details->si_addr);
  errno = saved_errno;
  if (is_explained) return;
  if (previous_action.sa_handler == SIG_DFL || previous_action.sa_handler == SIG_IGN) {
    std::signal(signal, SIG_DFL);
    // A real fault comes again by itself, so that a core dump shows its instruction.
    if (details->si_code <= 0) raise(signal);
  } else if ((previous_action.sa_flags & SA_SIGINFO) != 0) {
    previous_action.sa_sigaction(signal, details, context);
  } else {
    previous_action.sa_handler(signal);
  }
}

}  // namespace

void watch_host_accesses() {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction action = {};
    action.sa_sigaction = on_fault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGSEGV, &action, &previous_action);
  });
}

}  // namespace pullback::acl
