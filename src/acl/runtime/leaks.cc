// Reports at exit the memory and the handles that are still live, once for each place that made some.

#include <fmt/core.h>

#include <map>
#include <set>
#include <utility>

#include "acl/base/report.h"
#include "acl/runtime/context.h"
#include "acl/runtime/handles.h"
#include "acl/runtime/heap.h"

namespace pullback::acl {
namespace {

struct Group {
  std::string_view what;
  CallSite site;
  size_t count = 0;
  size_t bytes = 0;
};

// In the order of their first members, which does not depend on where the program was loaded.
class Groups {
 public:
  void add(std::string_view what, const CallSite& site, size_t bytes) {
    const auto [entry, is_new] = places_.try_emplace({what, *site}, groups_.size());
    if (is_new) groups_.push_back({what, site});
    ++groups_[entry->second].count;
    groups_[entry->second].bytes += bytes;
  }
  const std::vector<Group>& all() const { return groups_; }

 private:
  std::map<std::pair<std::string_view, Frames>, size_t> places_;
  std::vector<Group> groups_;
};

// The program's static destructors have run by now, and may have released things.
[[gnu::destructor]] void report_leaks() {
  if (!is_checking() || is_forked_child()) return;
  Groups groups;
  for (const AllocationPointer& block : live_allocations()) {
    groups.add(allocator_of(block->place), block->allocated_at, block->requested);
  }
  std::set<const void*> implicit;
  for (const auto& context : live_objects<Context>()) {
    implicit.insert(context->default_stream);
    if (context->is_default) implicit.insert(context->handle);
  }
  for (const auto& [handle, type, site] : live_handles()) {
    if (!implicit.contains(handle)) groups.add(type, site, 0);
  }

  for (const auto& [what, site, count, bytes] : groups.all()) {
    if (!should_report(Finding::Leak, site, what)) continue;
    const char* plural = count == 1 ? "" : "s";
    const char* verb = count == 1 ? "was" : "were";
    if (bytes > 0) {
      report(Finding::Leak,
             fmt::format("{} block{} from {}, with {} bytes, {} never freed", count, plural, what, bytes, verb),
             {{"allocated at", site}});
    } else {
      report(Finding::Leak, fmt::format("{} {}{} {} never destroyed", count, what, plural, verb),
             {{"created at", site}});
    }
  }
}

}  // namespace
}  // namespace pullback::acl
