#pragma once

namespace pullback::acl {

/// Reports the memory and the handles that are still live, once for each place that made some.
void report_leaks();

}  // namespace pullback::acl
