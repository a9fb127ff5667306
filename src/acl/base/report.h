// PULLBACK_CHECK: whether it is on, and how its findings reach the user and the exit status.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "acl/base/call_site.h"

namespace pullback::acl {

/// Fixed for the life of the process.
bool is_checking();

/// Whether this process was forked from one that is being checked, and so holds resources that are not its own.
bool is_forked_child();

/// Refuses a PULLBACK_CHECK_IGNORE that names something else than a kind of finding.
void require_valid_check_settings();

enum class Finding { Misuse, EarlyFree, Unsynchronized, Race, HostAccess, Slack, Unwritten, NonFinite, Leak };

/// A call that had a part in a fault, and the words that introduce it.
struct Mention {
  std::string heading;
  CallSite site;
};

/// Whether a finding of this kind about `subject`, made at `site`, is wanted and new. A loop then reports once.
bool should_report(Finding kind, const CallSite& site, std::string_view subject);

void report(Finding kind, std::string_view text, const std::vector<Mention>& mentions);

/// Ends the process as one that had findings.
[[noreturn]] void exit_with_findings();

}  // namespace pullback::acl
