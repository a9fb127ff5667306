#include "acl/base/report.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bitset>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <tuple>

#include "acl/base/environment.h"
#include "acl/base/immortal.h"
#include "core/fail.h"

namespace pullback::acl {
namespace {

// In the order of Finding.
constexpr std::array<std::string_view, 9> kKindNames = {"misuse", "early-free", "unsynchronized", "race", "host-access",
                                                        "slack",  "unwritten",  "non-finite",     "leak"};
static_assert(kKindNames.size() == static_cast<size_t>(Finding::Leak) + 1);

// Not through stdio, whose lock may be held by a thread that has faulted and waits for us.
void write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(descriptor, text.data(), text.size()));
    if (count <= 0) return;
    text.remove_prefix(count);
  }
}

struct Reports {
  Reports() {
    for (std::string_view list = variable("PULLBACK_CHECK_IGNORE"); !list.empty();) {
      const std::string_view name = list.substr(0, list.find(','));
      list.remove_prefix(std::min(name.size() + 1, list.size()));
      if (const auto* found = std::ranges::find(kKindNames, name); found != kKindNames.end()) {
        ignored.set(found - kKindNames.begin());
      } else if (!name.empty()) {
        unknown_name = name;
      }
    }
  }

  // For the pullback command, which watches every process that a program starts.
  void log(std::string_view line) const {
    const int descriptor = open(log_path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (descriptor < 0) return;
    write_all(descriptor, line);
    close(descriptor);
  }

  const std::string log_path{variable("PULLBACK_CHECK_LOG")};
  std::bitset<kKindNames.size()> ignored;
  std::string unknown_name;
  std::mutex mutex;
  std::set<std::tuple<Finding, Frames, std::string>> seen;
  std::atomic<int64_t> count = 0;
  bool is_forked_child = false;
};

[[gnu::constructor]] void start_checking() {
  if (!is_checking()) return;
  immortal<Reports>().log("checking\n");
  // A child answers for its own faults alone.
  pthread_atfork(nullptr, nullptr, [] {
    immortal<Reports>().count = 0;
    immortal<Reports>().is_forked_child = true;
  });
}

// A handler that is registered this late runs after every destructor, the one that reports leaks included, so nothing
// is skipped if it has to change the status.
[[gnu::destructor]] void finish_checking() {
  if (!is_checking()) return;
  on_exit(
      [](int status, void* /*unused*/) {
        if (status == 0 && immortal<Reports>().count > 0) exit_with_findings();
      },
      nullptr);
}

}  // namespace

bool is_checking() {
  static const bool is_on = is_switched_on("PULLBACK_CHECK");
  return is_on;
}

bool is_forked_child() { return immortal<Reports>().is_forked_child; }

void require_valid_check_settings() {
  if (!is_checking() || immortal<Reports>().unknown_name.empty()) return;
  const std::string reason = fmt::format("PULLBACK_CHECK_IGNORE has \"{}\" but may list only {}",
                                         immortal<Reports>().unknown_name, fmt::join(kKindNames, ", "));
  // The program may not print messages, and its user has asked for ours.
  write_all(STDERR_FILENO, fmt::format("pullback: {}\n", reason));
  fail("{}", reason);
}

bool should_report(Finding kind, const CallSite& site, std::string_view subject) {
  Reports& reports = immortal<Reports>();
  if (reports.ignored[static_cast<size_t>(kind)]) return false;
  const std::scoped_lock lock(reports.mutex);
  return reports.seen.emplace(kind, *site, subject).second;
}

void report(Finding kind, std::string_view text, const std::vector<Mention>& mentions) {
  std::string lines = fmt::format("pullback: {}: {}\n", kKindNames[static_cast<size_t>(kind)], text);
  for (const auto& [heading, site] : mentions) {
    if (site) lines += fmt::format("  {}\n{}", heading, describe(*site));
  }
  Reports& reports = immortal<Reports>();
  const std::scoped_lock lock(reports.mutex);
  ++reports.count;
  reports.log("finding\n");
  write_all(STDERR_FILENO, lines);
}

void exit_with_findings() {
  // Without locks, as exit does it: another thread may be blocked in a read.
  fcloseall();
  _exit(EXIT_FAILURE);
}

}  // namespace pullback::acl
