#pragma once

namespace pullback::acl {

/// Why the runtime cannot be used now, or null if it can.
const char* why_not_set_up();

}  // namespace pullback::acl
