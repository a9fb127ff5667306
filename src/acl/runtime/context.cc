#include "acl/runtime/context.h"

#include <map>
#include <mutex>

#include "acl/acl_rt.h"
#include "acl/base/environment.h"
#include "acl/base/immortal.h"
#include "acl/runtime/chip.h"
#include "acl/runtime/setup.h"
#include "acl/runtime/status.h"

namespace pullback::acl {
namespace {

// A handle rather than a pointer, since another thread may destroy the context.
thread_local aclrtContext thread_context = nullptr;

struct Devices {
  struct InUse {
    aclrtContext context;
    int64_t sets;
  };
  std::mutex mutex;
  std::map<int32_t, InUse> in_use;
  std::optional<int32_t> fallback;
};

void require_set_up() {
  if (const char* reason = why_not_set_up()) misuse(ACL_ERROR_UNINITIALIZE, {}, "{}", reason);
}

void require_device(int32_t device, std::string_view name = "deviceId") {
  const int32_t count = device_count();
  if (device < 0 || device >= count) {
    refuse(ACL_ERROR_RT_INVALID_DEVICEID, "{} is {} but must be from 0 to below the device count, {}", name, device,
           count);
  }
}

aclrtContext add_context(int32_t device, bool is_default) {
  const auto context = std::make_shared<Context>(Context{device, is_default});
  context->handle = add_handle(context);
  context->default_stream = add_stream(*context);
  return context->handle;
}

void destroy_context(aclrtContext context) {
  take<Context>(context, "context");
  for (const auto& stream : live_objects<Stream>()) {
    if (stream->context == context && drop<Stream>(stream->handle)) stream->close();
  }
}

void set_device(int32_t device) {
  require_set_up();
  require_device(device);
  Devices& devices = immortal<Devices>();
  const std::scoped_lock lock(devices.mutex);
  auto entry = devices.in_use.find(device);
  if (entry == devices.in_use.end()) entry = devices.in_use.insert({device, {add_context(device, true), 0}}).first;
  ++entry->second.sets;
  thread_context = entry->second.context;
}

void reset_device(int32_t device, bool force) {
  require_device(device);
  require_able_to_wait();
  Devices& devices = immortal<Devices>();
  std::unique_lock lock(devices.mutex);
  const auto entry = devices.in_use.find(device);
  if (entry == devices.in_use.end() || (--entry->second.sets > 0 && !force)) return;
  aclrtContext context = entry->second.context;
  devices.in_use.erase(entry);
  lock.unlock();
  destroy_context(context);
}

std::optional<int32_t> fallback_device() {
  Devices& devices = immortal<Devices>();
  const std::scoped_lock lock(devices.mutex);
  return devices.fallback;
}

}  // namespace

std::shared_ptr<const Context> current_context(bool only_asks) {
  if (auto context = try_find<Context>(thread_context)) {
    require_set_up();
    return context;
  }
  if (const auto device = fallback_device()) {
    set_device(*device);
    return find<Context>(thread_context, "context");
  }
  if (const char* reason = why_not_set_up()) {
    if (only_asks) refuse(ACL_ERROR_RT_CONTEXT_NULL, "{}, then aclrtSetDevice", reason);
    misuse(ACL_ERROR_RT_CONTEXT_NULL, {}, "{}, then aclrtSetDevice", reason);
  }
  refuse(ACL_ERROR_RT_CONTEXT_NULL, "{}; call aclrtSetDevice or aclrtSetCurrentContext on this thread",
         thread_context == nullptr ? "this thread has no context" : "this thread's context was reset or destroyed");
}

void set_fallback_device(std::optional<int32_t> device) {
  if (device) require_device(*device, "default_device");
  Devices& devices = immortal<Devices>();
  const std::scoped_lock lock(devices.mutex);
  devices.fallback = device;
}

aclrtStream add_stream(const Context& context) {
  const auto stream = std::make_shared<Stream>(context.handle, context.device);
  return stream->handle = add_handle(stream);
}

std::shared_ptr<Stream> find_stream(aclrtStream stream) {
  const auto context = current_context();
  auto found = find<Stream>(stream == nullptr ? context->default_stream : stream, "stream");
  if (found->context != context->handle) {
    misuse(ACL_ERROR_RT_STREAM_CONTEXT, {}, "stream belongs to another context than this thread's current one");
  }
  return found;
}

}  // namespace pullback::acl

using namespace pullback;
using namespace pullback::acl;

aclError aclrtSetDevice(int32_t deviceId) {
  return runtime_call(__func__, [&] { set_device(deviceId); });
}

aclError aclrtResetDevice(int32_t deviceId) {
  return runtime_call(__func__, [&] { reset_device(deviceId, false); });
}

aclError aclrtResetDeviceForce(int32_t deviceId) {
  return runtime_call(__func__, [&] { reset_device(deviceId, true); });
}

aclError aclrtGetDevice(int32_t* deviceId) {
  return runtime_query(__func__, deviceId, "deviceId", [] { return current_context(/*only_asks=*/true)->device; });
}

aclError aclrtGetDeviceCount(uint32_t* count) { return runtime_query(__func__, count, "count", device_count); }

aclError aclrtGetRunMode(aclrtRunMode* runMode) {
  return runtime_query(__func__, runMode, "runMode", [] { return ACL_HOST; });
}

const char* aclrtGetSocName() {
  const char* name = nullptr;
  runtime_call(__func__, [&] { name = chip_name(); });
  return name;
}

aclError aclrtSynchronizeDevice() {
  return runtime_call(__func__, [] {
    const int32_t device = current_context()->device;
    auto streams = live_objects<Stream>();
    std::erase_if(streams, [&](const auto& stream) { return stream->device != device; });
    for (const auto& stream : streams) stream->wait();
    for (const auto& stream : streams) stream->raise_failure();
  });
}

aclError aclrtCreateContext(aclrtContext* context, int32_t deviceId) {
  return runtime_query(__func__, context, "context", [&] {
    require_set_up();
    require_device(deviceId);
    return thread_context = add_context(deviceId, false);
  });
}

aclError aclrtDestroyContext(aclrtContext context) {
  return runtime_call(__func__, [&] {
    if (find<Context>(context, "context")->is_default) {
      refuse(ACL_ERROR_RT_PARAM_INVALID, "context is a device's default one, which only aclrtResetDevice ends");
    }
    require_able_to_wait();
    destroy_context(context);
  });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return runtime_call(__func__, [&] { thread_context = find<Context>(context, "context")->handle; });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return runtime_query(__func__, context, "context", [] { return current_context(/*only_asks=*/true)->handle; });
}
