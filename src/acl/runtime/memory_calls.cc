#include <cstring>

#include "acl/acl_rt.h"
#include "acl/runtime/context.h"
#include "acl/runtime/heap.h"
#include "acl/runtime/status.h"
#include "core/machine.h"

using namespace pullback;
using namespace pullback::acl;

namespace {

aclError allocate_block(const char* call, Place place, void** result, std::string_view name, size_t size) {
  return runtime_query(call, result, name, [&] {
    if (size == 0) fail("size is 0 but must be positive; an empty tensor needs no memory");
    current_context();
    return allocate(place, size);
  });
}

aclError release_block(const char* call, Place place, void* address, std::string_view name) {
  return runtime_call(call, [&] {
    require_pointer(Api::Runtime, address, name);
    release(place, address, name);
  });
}

void require_room(size_t count, size_t room, std::string_view room_name) {
  if (count > room) misuse(ACL_ERROR_RT_PARAM_INVALID, {}, "count is {} but {} is only {}", count, room_name, room);
}

// The block that holds `count` bytes at `address`, or null for ordinary host memory, whose size is unknown.
AllocationPointer block_holding(const void* address, size_t count, std::string_view name) {
  AllocationPointer block = live_allocation(address, name, ACL_ERROR_RT_PARAM_INVALID);
  if (block && count > block->bytes_from(address)) {
    misuse(ACL_ERROR_RT_PARAM_INVALID, {mention_of(*block)}, "count is {} but {} is at byte {} of a block of {} bytes",
           count, name, block->offset_of(address), block->requested);
  }
  return block;
}

// Adds the bytes to the task, and returns the address at which it can use them.
template <class Void>
Void* hold(Task& task, const AllocationPointer& block, Void* address, size_t count, Access::Mode mode,
           std::string_view name) {
  if (!block) {
    // Nothing keeps ordinary host memory alive after the call returns.
    task.caller_waits = true;
    return address;
  }
  task.memory.push_back(block);
  if (is_checking()) {
    task.effects.accesses.push_back(
        {block, mode, Footprint(block->offset_of(address), count), fmt::format("{} ({} bytes)", name, count)});
  }
  return block->translate(address);
}

// The addresses decide the direction, so `kind` has only to be one that exists.
Task copy_task(const char* call, void* destination, size_t room, const void* source, size_t count, int kind) {
  require_pointer(Api::Runtime, destination, "dst");
  require_pointer(Api::Runtime, source, "src");
  if (kind < ACL_MEMCPY_HOST_TO_HOST || kind > ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE) {
    fail("kind is {} but must be from 0 to 5", kind);
  }
  require_room(count, room, "destMax");
  const AllocationPointer destination_block = block_holding(destination, count, "dst");
  const AllocationPointer source_block = block_holding(source, count, "src");
  Task task = {.call = call, .effects = {.site = call_site()}};
  const void* from = hold(task, source_block, source, count, Access::Mode::CopyFrom, "src");
  void* to = hold(task, destination_block, destination, count, Access::Mode::Write, "dst");
  task.run = [=] { std::memmove(to, from, count); };
  return task;
}

Task fill_task(const char* call, void* address, size_t room, int32_t value, size_t count) {
  require_pointer(Api::Runtime, address, "devPtr");
  require_room(count, room, "maxCount");
  const AllocationPointer block = block_holding(address, count, "devPtr");
  if (!block) {
    misuse(ACL_ERROR_RT_PARAM_INVALID, {}, "devPtr is {}, which is not live memory from aclrtMalloc or aclrtMallocHost",
           address);
  }
  Task task = {.call = call, .effects = {.site = call_site()}};
  task.run = [=, to = hold(task, block, address, count, Access::Mode::Write, "devPtr")] {
    std::memset(to, value, count);
  };
  return task;
}

void run_now(const Task& task) {
  current_context();
  check_immediate(task.call, task.effects);
  task.run();
}

}  // namespace

// The policy picks among an NPU's page sizes and memories. Here large blocks always ask for huge pages.
aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy /*policy*/) {
  return allocate_block(__func__, Place::Device, devPtr, "devPtr", size);
}

aclError aclrtMallocAlign32(void** devPtr, size_t size, aclrtMemMallocPolicy /*policy*/) {
  return allocate_block(__func__, Place::Device, devPtr, "devPtr", size);
}

aclError aclrtFree(void* devPtr) { return release_block(__func__, Place::Device, devPtr, "devPtr"); }

aclError aclrtMallocHost(void** hostPtr, size_t size) {
  return allocate_block(__func__, Place::PinnedHost, hostPtr, "hostPtr", size);
}

aclError aclrtFreeHost(void* hostPtr) { return release_block(__func__, Place::PinnedHost, hostPtr, "hostPtr"); }

aclError aclrtGetMemInfo(aclrtMemAttr /*attr*/, size_t* free, size_t* total) {
  return runtime_call(__func__, [&] {
    require_pointer(Api::Runtime, free, "free");
    require_pointer(Api::Runtime, total, "total");
    current_context();
    *free = free_bytes();
    *total = physical_memory();
  });
}

aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count, aclrtMemcpyKind kind) {
  if (count == 0) return ACL_SUCCESS;
  const char* call = __func__;
  return runtime_call(call, [&] { run_now(copy_task(call, dst, destMax, src, count, kind)); });
}

aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count, aclrtMemcpyKind kind,
                          aclrtStream stream) {
  if (count == 0) return ACL_SUCCESS;
  const char* call = __func__;
  return runtime_call(call, [&] {
    Task task = copy_task(call, dst, destMax, src, count, kind);
    if (kind == ACL_MEMCPY_HOST_TO_HOST) {
      refuse(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "kind is ACL_MEMCPY_HOST_TO_HOST, which only aclrtMemcpy takes");
    }
    find_stream(stream)->submit(std::move(task));
  });
}

aclError aclrtMemset(void* devPtr, size_t maxCount, int32_t value, size_t count) {
  if (count == 0) return ACL_SUCCESS;
  const char* call = __func__;
  return runtime_call(call, [&] { run_now(fill_task(call, devPtr, maxCount, value, count)); });
}

aclError aclrtMemsetAsync(void* devPtr, size_t maxCount, int32_t value, size_t count, aclrtStream stream) {
  if (count == 0) return ACL_SUCCESS;
  const char* call = __func__;
  return runtime_call(call, [&] {
    Task task = fill_task(call, devPtr, maxCount, value, count);
    find_stream(stream)->submit(std::move(task));
  });
}
