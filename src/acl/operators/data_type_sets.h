// The groups of dtypes that the operators' documents list.
#pragma once

#include <algorithm>
#include <array>

#include "acl/acl_base.h"

namespace pullback::acl {

inline constexpr std::array kFloats = {ACL_FLOAT, ACL_FLOAT16, ACL_BF16};
inline constexpr std::array kIntegers = {ACL_INT8,  ACL_INT16,  ACL_INT32,  ACL_INT64,
                                         ACL_UINT8, ACL_UINT16, ACL_UINT32, ACL_UINT64};

template <size_t... kCounts>
constexpr auto combine(const std::array<aclDataType, kCounts>&... groups) {
  std::array<aclDataType, (kCounts + ...)> all = {};
  auto next = all.begin();
  ((next = std::copy(groups.begin(), groups.end(), next)), ...);
  return all;
}

}  // namespace pullback::acl
