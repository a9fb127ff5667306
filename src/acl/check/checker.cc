#include "acl/check/checker.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <deque>
#include <mutex>

#include "acl/base/immortal.h"
#include "acl/base/report.h"
#include "acl/check/written.h"
#include "core/machine.h"

namespace pullback::acl {
namespace {

// These bound the memory and time of a program that never waits. Past them a fault may be missed, never invented.
constexpr size_t kMaxUses = 4096;
constexpr size_t kMaxGuards = 1024;
// A loop repeats its accesses, and only the latest of each matters. This many are searched for a repeat.
constexpr size_t kRecentUses = 16;

// An access by queued work.
struct Use {
  const char* call;
  std::string argument;
  bool writes;
  Footprint footprint;
  Moment moment;
  CallSite site;

  const char* verb() const { return writes ? "writes" : "reads"; }
  Mention mention() const { return {fmt::format("{} was queued at", call), site}; }
};

// The unfinished reads, or writes, of one block by one stream, oldest first. Never empty.
using Uses = std::deque<Use>;

}  // namespace

struct History {
  WrittenBytes written;
  std::vector<Uses> unfinished;

  void forget_finished() {
    for (Uses& uses : unfinished) {
      while (!uses.empty() && uses.front().moment.is_finished()) uses.pop_front();
    }
    std::erase_if(unfinished, [](const Uses& uses) { return uses.empty(); });
  }

  // A use that `use` clashes with, if only what `clock` holds comes before it.
  const Use* find_conflict(const Use& use, const VectorClock& clock) const {
    for (const Uses& uses : unfinished) {
      if (!use.writes && !uses.front().writes) continue;
      for (auto other = uses.rbegin(); other != uses.rend() && !clock.follows(other->moment); ++other) {
        if (other->footprint.overlaps(use.footprint)) return &*other;
      }
    }
    return nullptr;
  }

  void add(Use use) {
    const auto found = std::ranges::find_if(unfinished, [&](const Uses& uses) {
      return uses.front().moment.awaited == use.moment.awaited && uses.front().writes == use.writes;
    });
    Uses& uses = found == unfinished.end() ? unfinished.emplace_back() : *found;
    const auto recent = uses.end() - static_cast<ptrdiff_t>(std::min(uses.size(), kRecentUses));
    const auto repeat = std::ranges::find(recent, uses.end(), use.footprint, &Use::footprint);
    if (repeat != uses.end()) uses.erase(repeat);
    if (uses.size() == kMaxUses) uses.pop_front();
    uses.push_back(std::move(use));
  }
};

namespace {

// Pages of pinned memory that the host may not write, or may not touch at all, until a queued copy is finished.
struct Guard {
  AllocationPointer block;
  size_t begin;
  size_t end;
  Use use;

  void protect(int rights) const { mprotect(block->address + begin, end - begin, rights); }
  void raise() const { protect(use.writes ? PROT_NONE : PROT_READ); }
  bool meets(const Guard& other) const { return block == other.block && begin < other.end && other.begin < end; }
};

struct Checker {
  std::mutex mutex;
  std::vector<Guard> guards;
  // A host function may use pinned memory between two queued copies, and pages cannot be guarded from all but it.
  bool has_seen_host_code = false;

  // Only pages that hold nothing else, since the host is free to use the rest of the block.
  void guard(const AllocationPointer& block, const Use& use) {
    const size_t page = page_size();
    const size_t begin = (use.footprint.begin() + page - 1) / page * page;
    const size_t end = (use.footprint.end() + (use.footprint.end() >= block->requested ? page - 1 : 0)) / page * page;
    if (begin >= end || has_seen_host_code || guards.size() == kMaxGuards) return;
    const auto same = std::ranges::find_if(guards, [&](const Guard& it) {
      return it.block == block && it.use.footprint == use.footprint && it.use.writes == use.writes &&
             it.use.moment.awaited == use.moment.awaited;
    });
    if (same != guards.end()) {
      same->use = use;
      return;
    }
    guards.push_back({block, begin, end, use});
    raise_guards_over(guards.back());
  }

  // The stricter ones go last.
  void raise_guards_over(const Guard& pages) const {
    for (const bool writes : {false, true}) {
      for (const Guard& other : guards) {
        if (other.use.writes == writes && other.meets(pages)) other.raise();
      }
    }
  }

  template <class Predicate>
  void lift_guards(const Predicate& is_over) {
    const auto rest = std::ranges::partition(guards, [&](const Guard& it) { return !is_over(it); });
    const std::vector<Guard> lifted(std::make_move_iterator(rest.begin()), std::make_move_iterator(rest.end()));
    guards.erase(rest.begin(), rest.end());
    for (const Guard& pages : lifted) pages.protect(PROT_READ | PROT_WRITE);
    for (const Guard& pages : lifted) raise_guards_over(pages);
  }

  void finish(const VectorClock& work) {
    work.finish();
    lift_guards([](const Guard& it) { return it.use.moment.is_finished(); });
  }
};

std::string subject_of(const Use& use) {
  return fmt::format("{} {}", use.call, std::string_view(use.argument).substr(0, use.argument.find(' ')));
}

void report_use(Finding kind, const Use& use, const Allocation& block, std::string_view fault,
                const Use* other = nullptr) {
  if (!should_report(kind, use.site, subject_of(use))) return;
  std::vector<Mention> mentions = {{"called at", use.site}};
  if (other != nullptr) mentions.push_back(other->mention());
  mentions.push_back(mention_of(block));
  report(kind, fmt::format("{} {} {}{}", use.call, use.verb(), use.argument, fault), mentions);
}

void check_use(const Use& use, const Access& access, const Timeline* stream) {
  const Allocation& block = *access.block;
  History& history = *block.history;
  if (use.footprint.end() > block.requested) {
    report_use(Finding::Slack, use, block,
               fmt::format(", which ends at byte {} of a block of {} bytes; an Ascend 950 has no slack after a block",
                           use.footprint.end(), block.requested));
  }
  history.forget_finished();
  const VectorClock nothing;
  if (const Use* other = history.find_conflict(use, stream == nullptr ? nothing : stream->clock)) {
    const std::string clash =
        fmt::format(" while {} {} the same memory as {}", other->call, other->verb(), other->argument);
    if (stream == nullptr) {
      report_use(Finding::Unsynchronized, use, block, clash + "; it waits for no stream, so synchronise first", other);
    } else {
      report_use(Finding::Race, use, block,
                 clash + " in another stream; order them with aclrtRecordEvent and aclrtStreamWaitEvent", other);
    }
  }
  if (access.mode != Access::Mode::Read) return;
  if (const auto byte = history.written.find_unwritten(use.footprint)) {
    report_use(Finding::Unwritten, use, block, fmt::format(", but nothing has written byte {} of its block", *byte));
  }
}

void follow_values(const std::vector<Access>& accesses) {
  const Access* source = nullptr;
  for (const Access& access : accesses) {
    const Footprint& to = access.footprint;
    WrittenBytes& written = access.block->history->written;
    if (access.mode == Access::Mode::CopyFrom) {
      source = &access;
    } else if (access.mode == Access::Mode::Read || access.block->place != Place::Device) {
      continue;
    } else if (source != nullptr && source->block->place == Place::Device) {
      written.copy(to.begin(), source->block->history->written, source->footprint.begin(), to.end() - to.begin());
    } else {
      written.set(to, access.mode == Access::Mode::Write);
    }
  }
}

// `stream` is null for work that is done at once.
void check_call(Checker& checker, const Timeline* stream, const char* call, const Effects& effects) {
  for (const Access& access : effects.accesses) {
    const bool writes = access.mode == Access::Mode::Write || access.mode == Access::Mode::Scratch;
    Use use = {call,        access.argument, writes, access.footprint, stream == nullptr ? Moment() : stream->last,
               effects.site};
    check_use(use, access, stream);
    if (stream == nullptr) continue;
    if (access.block->place == Place::PinnedHost) checker.guard(access.block, use);
    access.block->history->add(std::move(use));
  }
  follow_values(effects.accesses);
}

}  // namespace

std::shared_ptr<History> new_history(size_t size) {
  return is_checking() ? std::make_shared<History>(History{WrittenBytes(size)}) : nullptr;
}

void check_queued(Timeline& stream, const char* call, const Effects& effects) {
  if (!is_checking()) return;
  Checker& checker = immortal<Checker>();
  const std::scoped_lock lock(checker.mutex);
  ++stream.last.tick;
  stream.clock.add(stream.last);
  stream.clock.add(effects.waits_for);
  check_call(checker, &stream, call, effects);
  if (!effects.runs_host_code) return;
  // It may tell the program that the work before it is done. Whether it has yet is a matter of timing, so assume so.
  checker.has_seen_host_code = true;
  checker.finish(stream.clock);
}

void check_immediate(const char* call, const Effects& effects) {
  if (!is_checking()) return;
  Checker& checker = immortal<Checker>();
  const std::scoped_lock lock(checker.mutex);
  check_call(checker, nullptr, call, effects);
}

void check_release(const Allocation& block, const CallSite& site) {
  if (!is_checking()) return;
  Checker& checker = immortal<Checker>();
  const std::scoped_lock lock(checker.mutex);
  checker.lift_guards([&](const Guard& it) { return it.block.get() == &block; });
  block.history->forget_finished();
  if (block.history->unfinished.empty()) return;
  const Use& use = block.history->unfinished.back().back();
  if (!should_report(Finding::EarlyFree, site, subject_of(use))) return;
  report(Finding::EarlyFree,
         fmt::format("{} frees memory that {} {} as {}; it waits for no stream, so synchronise first",
                     block.place == Place::Device ? "aclrtFree" : "aclrtFreeHost", use.call, use.verb(), use.argument),
         {{"called at", site}, use.mention(), mention_of(block)});
}

VectorClock end_of(const Timeline& stream) {
  if (!is_checking()) return {};
  const std::scoped_lock lock(immortal<Checker>().mutex);
  return stream.clock;
}

void note_finished(const VectorClock& work) {
  if (!is_checking()) return;
  Checker& checker = immortal<Checker>();
  const std::scoped_lock lock(checker.mutex);
  checker.finish(work);
}

void check_pinned_fault(const Allocation& block, size_t offset) {
  const CallSite site = call_site();
  Checker& checker = immortal<Checker>();
  const std::scoped_lock lock(checker.mutex);
  const auto covers = [&](const Guard& it) {
    return it.block.get() == &block && it.begin <= offset && offset < it.end;
  };
  // There is none if another thread has synchronised in the meantime.
  const Use* use = nullptr;
  for (const Guard& guard : checker.guards) {
    if (covers(guard) && (use == nullptr || guard.use.writes)) use = &guard.use;
  }
  if (use != nullptr && should_report(Finding::Unsynchronized, site, subject_of(*use))) {
    report(Finding::Unsynchronized,
           fmt::format("host code {} byte {} of pinned memory that {} {} as {}; synchronise first",
                       use->writes ? "uses" : "writes", offset, use->call, use->verb(), use->argument),
           {{"at", site}, use->mention(), mention_of(block)});
  }
  checker.lift_guards(covers);
}

}  // namespace pullback::acl
