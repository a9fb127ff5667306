#include "acl/runtime/handles.h"

#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_map>

#include "acl/base/immortal.h"
#include "acl/runtime/status.h"

namespace pullback::acl {
namespace {

// In the order of HandleKind.
constexpr std::array kTypeNames = {"aclrtContext",  "aclrtStream",   "aclrtEvent",    "aclTensor",
                                   "aclScalar",     "aclIntArray",   "aclFloatArray", "aclBoolArray",
                                   "aclTensorList", "aclScalarList", "aclOpExecutor"};
static_assert(kTypeNames.size() == static_cast<size_t>(HandleKind::Executor) + 1);

// A handle is (kFirstTag + kind) << kSerialBits | serial. No address of a process has such high bits.
constexpr int kSerialBits = 48;
constexpr uint64_t kFirstTag = 0xAC10;

struct Entry {
  std::shared_ptr<void> object;
  CallSite created_at;
};

struct Table {
  std::mutex mutex;
  uint64_t issued = 0;
  std::unordered_map<const void*, Entry> objects;
};

Table& table_of(size_t kind) { return immortal<std::array<Table, kTypeNames.size()>>()[kind]; }

bool was_issued(size_t kind, uint64_t serial) {
  if (kind >= kTypeNames.size()) return false;
  Table& table = table_of(kind);
  const std::scoped_lock lock(table.mutex);
  return serial < table.issued;
}

}  // namespace

void* detail::add_handle(HandleKind kind, std::shared_ptr<void> object) {
  Entry entry = {std::move(object), call_site()};
  Table& table = table_of(static_cast<size_t>(kind));
  const std::scoped_lock lock(table.mutex);
  void* handle = std::bit_cast<void*>((kFirstTag + static_cast<uint64_t>(kind)) << kSerialBits | table.issued++);
  table.objects.emplace(handle, std::move(entry));
  return handle;
}

std::shared_ptr<void> detail::look_up(HandleKind kind, const void* handle, Lookup lookup) {
  Table& table = table_of(static_cast<size_t>(kind));
  const std::scoped_lock lock(table.mutex);
  const auto entry = table.objects.find(handle);
  if (entry == table.objects.end()) return nullptr;
  std::shared_ptr<void> object = entry->second.object;
  if (lookup == Lookup::Remove) table.objects.erase(entry);
  return object;
}

std::vector<std::shared_ptr<void>> detail::live_objects(HandleKind kind) {
  Table& table = table_of(static_cast<size_t>(kind));
  const std::scoped_lock lock(table.mutex);
  std::vector<std::shared_ptr<void>> objects;
  objects.reserve(table.objects.size());
  for (const auto& entry : table.objects) objects.push_back(entry.second.object);
  return objects;
}

std::vector<LiveHandle> live_handles() {
  std::vector<LiveHandle> handles;
  for (size_t kind = 0; kind < kTypeNames.size(); ++kind) {
    Table& table = table_of(kind);
    const std::scoped_lock lock(table.mutex);
    const std::map<const void*, Entry> by_age(table.objects.begin(), table.objects.end());
    for (const auto& [handle, entry] : by_age) handles.push_back({handle, kTypeNames[kind], entry.created_at});
  }
  return handles;
}

void detail::refuse_handle(HandleKind kind, const void* handle, std::string_view name) {
  const Api api = kind <= HandleKind::Event ? Api::Runtime : Api::Aclnn;
  require_pointer(api, handle, name);
  const int code = api == Api::Runtime ? ACL_ERROR_RT_INVALID_HANDLE : ACLNN_ERR_PARAM_INVALID;
  const char* wanted = kTypeNames[static_cast<size_t>(kind)];
  const auto bits = std::bit_cast<uint64_t>(handle);
  const size_t its_kind = (bits >> kSerialBits) - kFirstTag;
  if (!was_issued(its_kind, bits & ((uint64_t{1} << kSerialBits) - 1))) {
    misuse(code, {}, "{} is {}, which is not an {}; was it left uninitialised?", name, handle, wanted);
  }
  if (its_kind != static_cast<size_t>(kind)) {
    misuse(code, {}, "{} is an {} but must be an {}", name, kTypeNames[its_kind], wanted);
  }
  if (kind == HandleKind::Executor) {
    misuse(code, {}, "{} was already launched or destroyed; call aclSetAclOpExecutorRepeatable to launch one again",
           name);
  }
  misuse(code, {}, "{} is an {} that was already destroyed", name, wanted);
}

}  // namespace pullback::acl
