#pragma once

namespace pullback::acl {

/// From now on, a page fault in memory of the runtime is reported. Any other goes where it went before.
void watch_host_accesses();

}  // namespace pullback::acl
