#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "acl/acl_base.h"
#include "pullback/dtype.h"

namespace pullback::acl {

struct DataTypeFacts {
  aclDataType type;
  const char* name;
  size_t bytes;
  std::optional<DType> dtype;  ///< Absent if no operator takes it.
};

inline constexpr auto kDataTypes = std::to_array<DataTypeFacts>({
    {ACL_DT_UNDEFINED, "ACL_DT_UNDEFINED", 0},
    {ACL_FLOAT, "ACL_FLOAT", 4, DType::Float32},
    {ACL_FLOAT16, "ACL_FLOAT16", 2, DType::Float16},
    {ACL_INT8, "ACL_INT8", 1, DType::Int8},
    {ACL_INT32, "ACL_INT32", 4, DType::Int32},
    {ACL_UINT8, "ACL_UINT8", 1, DType::UInt8},
    {ACL_INT16, "ACL_INT16", 2, DType::Int16},
    {ACL_UINT16, "ACL_UINT16", 2, DType::UInt16},
    {ACL_UINT32, "ACL_UINT32", 4, DType::UInt32},
    {ACL_INT64, "ACL_INT64", 8, DType::Int64},
    {ACL_UINT64, "ACL_UINT64", 8, DType::UInt64},
    {ACL_DOUBLE, "ACL_DOUBLE", 8, DType::Float64},
    {ACL_BOOL, "ACL_BOOL", 1, DType::Bool},
    {ACL_STRING, "ACL_STRING", 0},
    {ACL_COMPLEX64, "ACL_COMPLEX64", 8, DType::Complex64},
    {ACL_COMPLEX128, "ACL_COMPLEX128", 16, DType::Complex128},
    {ACL_BF16, "ACL_BF16", 2, DType::BFloat16},
    {ACL_INT4, "ACL_INT4", 1},
    {ACL_UINT1, "ACL_UINT1", 1},
    {ACL_COMPLEX32, "ACL_COMPLEX32", 4, DType::Complex32},
    {ACL_HIFLOAT8, "ACL_HIFLOAT8", 1, DType::HiFloat8},
    {ACL_FLOAT8_E5M2, "ACL_FLOAT8_E5M2", 1, DType::Float8E5M2},
    {ACL_FLOAT8_E4M3FN, "ACL_FLOAT8_E4M3FN", 1, DType::Float8E4M3FN},
    {ACL_FLOAT8_E8M0, "ACL_FLOAT8_E8M0", 1, DType::Float8E8M0},
    {ACL_FLOAT6_E3M2, "ACL_FLOAT6_E3M2", 1},
    {ACL_FLOAT6_E2M3, "ACL_FLOAT6_E2M3", 1},
    {ACL_FLOAT4_E2M1, "ACL_FLOAT4_E2M1", 1},
    {ACL_FLOAT4_E1M2, "ACL_FLOAT4_E1M2", 1},
});

/// `type` is an int because callers may pass any number. One that is no aclDataType counts as ACL_DT_UNDEFINED.
inline const DataTypeFacts& facts_of(int type) {
  const auto* found = std::ranges::find(kDataTypes, type, &DataTypeFacts::type);
  return found == kDataTypes.end() ? kDataTypes.front() : *found;
}

inline std::string data_type_name(int type) {
  const DataTypeFacts& facts = facts_of(type);
  return facts.type == type ? facts.name : std::to_string(type);
}

}  // namespace pullback::acl
