// PULLBACK_SOC: which chip the runtime stands in for.
#pragma once

#include <string_view>

namespace pullback::acl {

/// What aclrtGetSocName returns. Refuses a PULLBACK_SOC that names no known chip.
const char* chip_name();

/// Refuses an operator that the chosen chip is known to lack.
void require_on_chip(std::string_view operator_name);

}  // namespace pullback::acl
