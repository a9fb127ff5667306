#include "acl/acl_rt.h"
#include "acl/runtime/context.h"
#include "acl/runtime/status.h"

using namespace pullback;
using namespace pullback::acl;

namespace {

aclError create_stream(const char* call, aclrtStream* stream) {
  return runtime_query(call, stream, "stream", [] { return add_stream(*current_context()); });
}

aclError destroy_stream(const char* call, aclrtStream stream, bool force) {
  return runtime_call(call, [&] {
    require_pointer(Api::Runtime, stream, "stream");
    require_able_to_wait();
    const auto found = find_stream(stream);
    if (force) found->drop_queued_work();
    take<Stream>(stream, "stream")->close();
  });
}

constexpr int32_t kNoTimeout = -1;

aclError synchronize_stream(const char* call, aclrtStream stream, int32_t timeout) {
  return runtime_call(call, [&] {
    if (timeout < kNoTimeout) {
      refuse(ACL_ERROR_RT_PARAM_INVALID, "timeout is {} but must be a number of milliseconds, or -1", timeout);
    }
    const auto found = find_stream(stream);
    found->wait(timeout == kNoTimeout ? std::nullopt : std::optional(std::chrono::milliseconds(timeout)));
    found->raise_failure();
  });
}

}  // namespace

aclError aclrtCreateStream(aclrtStream* stream) { return create_stream(__func__, stream); }

// Priority and flags tune an NPU's scheduler and change no result.
aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t /*priority*/, uint32_t /*flag*/) {
  return create_stream(__func__, stream);
}

aclError aclrtDestroyStream(aclrtStream stream) { return destroy_stream(__func__, stream, false); }

aclError aclrtDestroyStreamForce(aclrtStream stream) { return destroy_stream(__func__, stream, true); }

aclError aclrtSynchronizeStream(aclrtStream stream) { return synchronize_stream(__func__, stream, kNoTimeout); }

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout) {
  return synchronize_stream(__func__, stream, timeout);
}

aclError aclrtStreamQuery(aclrtStream stream, aclrtStreamStatus* status) {
  return runtime_query(__func__, status, "status", [&] {
    return find_stream(stream)->is_idle() ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
  });
}

aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode) {
  return runtime_call(__func__, [&] {
    if (mode > ACL_STOP_ON_FAILURE) fail("mode is {} but must be ACL_CONTINUE_ON_FAILURE or ACL_STOP_ON_FAILURE", mode);
    find_stream(stream)->stop_on_failure(mode == ACL_STOP_ON_FAILURE);
  });
}

aclError aclrtLaunchHostFunc(aclrtStream stream, aclrtHostFunc fn, void* args) {
  const char* call = __func__;
  return runtime_call(call, [&] {
    if (fn == nullptr) fail("fn must not be null");
    find_stream(stream)->submit({.call = call, .run = [fn, args] { fn(args); }, .effects = {.runs_host_code = true}});
  });
}
