// Follows what each call reads and writes, and reports what would go wrong on an NPU. Every function here does nothing
// unless PULLBACK_CHECK is on.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "acl/base/allocation.h"
#include "acl/base/call_site.h"
#include "acl/check/footprint.h"
#include "acl/check/order.h"

namespace pullback::acl {

/// What a call does to one block.
struct Access {
  enum class Mode {
    Read,      ///< Needs values.
    Write,     ///< Gives values.
    CopyFrom,  ///< Hands its bytes, with values or without, to the Write that comes next.
    Scratch,   ///< Leaves nothing of use.
  };

  AllocationPointer block;
  Mode mode;
  Footprint footprint;
  std::string argument;  ///< Its name, with its shape and dtype or its size.
};

/// What the checker needs to know of a task.
struct Effects {
  CallSite site;
  std::vector<Access> accesses;
  VectorClock waits_for;
  bool runs_host_code = false;
};

/// The checker's record of a new block.
std::shared_ptr<History> new_history(size_t size);

void check_queued(Timeline& stream, const char* call, const Effects& effects);
/// For a call that does its work at once, in no stream.
void check_immediate(const char* call, const Effects& effects);
void check_release(const Allocation& block, const CallSite& site);

/// All that is queued in the stream now, and all that this waits for.
VectorClock end_of(const Timeline& stream);
/// Tells that the host has seen that work finish.
void note_finished(const VectorClock& work);

/// Deals with a page fault of the host's code in a live pinned block, after which the instruction can be tried again.
void check_pinned_fault(const Allocation& block, size_t offset);

}  // namespace pullback::acl
