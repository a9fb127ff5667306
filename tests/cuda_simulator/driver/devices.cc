// Starting the driver, its errors, devices and contexts.
#include <cstdio>

#include "driver/driver.h"
#include "machine/grid.h"

using namespace pullback::simulator;

namespace {

struct ErrorText {
  CUresult code;
  const char* name;
  const char* description;
};

constexpr std::array<ErrorText, 21> kErrors = {{
    {CUDA_SUCCESS, "CUDA_SUCCESS", "success"},
    {CUDA_ERROR_INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "an argument is invalid"},
    {CUDA_ERROR_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {CUDA_ERROR_NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED", "the driver is not initialised in this process"},
    {CUDA_ERROR_NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "there is no CUDA device"},
    {CUDA_ERROR_INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE", "there is no device with that number"},
    {CUDA_ERROR_INVALID_IMAGE, "CUDA_ERROR_INVALID_IMAGE", "the image is not a module"},
    {CUDA_ERROR_INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT", "the context is missing or invalid"},
    {CUDA_ERROR_INVALID_PTX, "CUDA_ERROR_INVALID_PTX", "the PTX could not be compiled"},
    {CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "the PTX is newer than the driver"},
    {CUDA_ERROR_INVALID_HANDLE, "CUDA_ERROR_INVALID_HANDLE", "a handle is invalid"},
    {CUDA_ERROR_NOT_FOUND, "CUDA_ERROR_NOT_FOUND", "nothing has that name"},
    {CUDA_ERROR_NOT_READY, "CUDA_ERROR_NOT_READY", "work is still pending"},
    {CUDA_ERROR_ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS", "a kernel used an illegal address"},
    {CUDA_ERROR_CONTEXT_IS_DESTROYED, "CUDA_ERROR_CONTEXT_IS_DESTROYED", "the context has been destroyed"},
    {CUDA_ERROR_ILLEGAL_INSTRUCTION, "CUDA_ERROR_ILLEGAL_INSTRUCTION", "a kernel ran an illegal instruction"},
    {CUDA_ERROR_MISALIGNED_ADDRESS, "CUDA_ERROR_MISALIGNED_ADDRESS", "a kernel used a misaligned address"},
    {CUDA_ERROR_INVALID_ADDRESS_SPACE, "CUDA_ERROR_INVALID_ADDRESS_SPACE", "a kernel used the wrong address space"},
    {CUDA_ERROR_INVALID_PC, "CUDA_ERROR_INVALID_PC", "a kernel ran where there is no code"},
    {CUDA_ERROR_LAUNCH_FAILED, "CUDA_ERROR_LAUNCH_FAILED", "a kernel failed"},
    {CUDA_ERROR_NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED", "the simulator does not model this"},
}};

CUresult describe(CUresult code, const char* ErrorText::* part, const char** text) {
  if (text == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *text = nullptr;
  for (const ErrorText& error : kErrors) {
    if (error.code == code) *text = error.*part;
  }
  return *text == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

template <class Body>
CUresult on_device(CUdevice device, const Body& body) {
  return when_initialised([&](Call&) {
    require(device >= 0 && device < driver().settings.devices, CUDA_ERROR_INVALID_DEVICE);
    body();
  });
}

int attribute_value(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return kMaxBlockThreads;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return static_cast<int>(kMaxBlock[attribute - CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X]);
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return static_cast<int>(kMaxGrid[attribute - CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X]);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return kMaxSharedBytes;
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return kWarpSize;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return kMultiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return kThreadsPerMultiprocessor;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 4 << 20;
    case CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT:
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: return 0;
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: return 1;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return driver().settings.target.capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return driver().settings.target.capability % 10;
  }
  throw Error(CUDA_ERROR_INVALID_VALUE);
}

void push(CUcontext context) {
  device_of(context);
  ContextStack& stack = context_stack();
  require(stack.size < stack.entries.size(), CUDA_ERROR_OUT_OF_MEMORY);
  stack.entries[stack.size++] = context;
}

}  // namespace

CUresult cuInit(unsigned flags) {
  return guarded([&](Call&) {
    require(!driver().forked, CUDA_ERROR_NOT_INITIALIZED);
    require(flags == 0);
    if (driver().initialised) return;
    read_environment();
    require(driver().settings.devices > 0, CUDA_ERROR_NO_DEVICE);
    driver().initialised = true;
  });
}

CUresult cuDriverGetVersion(int* version) {
  return guarded([&](Call&) { out(version) = driver_version(); });
}

CUresult cuGetErrorName(CUresult error, const char** name) { return describe(error, &ErrorText::name, name); }

CUresult cuGetErrorString(CUresult error, const char** text) { return describe(error, &ErrorText::description, text); }

CUresult cuDeviceGetCount(int* count) {
  return when_initialised([&](Call&) { out(count) = driver().settings.devices; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return on_device(ordinal, [&] { out(device) = ordinal; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return on_device(device, [&] {
    require(name != nullptr && length > 0);
    std::snprintf(name, length, "Pullback simulated GPU");
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return on_device(device, [&] { out(value) = attribute_value(attribute); });
}

CUresult cuDeviceTotalMem_v2(size_t* bytes, CUdevice device) {
  return on_device(device, [&] { out(bytes) = driver().settings.memory; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return on_device(device, [&] {
    out(context) = context_handle(device);
    std::shared_ptr<Context>& primary = driver().contexts[device];
    if (primary == nullptr) primary = std::make_shared<Context>(device);
    ++primary->references;
  });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  return on_device(device, [&] {
    std::shared_ptr<Context>& primary = driver().contexts[device];
    require(primary != nullptr, CUDA_ERROR_INVALID_CONTEXT);
    if (--primary->references == 0) primary.reset();
  });
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  return when_initialised([&](Call&) { push(context); });
}

CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  return when_initialised([&](Call&) {
    const CUcontext top = context_handle(current_device());
    --context_stack().size;
    if (context != nullptr) *context = top;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return when_initialised(
      [&](Call&) { out(context) = context_stack().size == 0 ? CUcontext{} : context_handle(current_device()); });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return when_initialised([&](Call&) {
    if (context != CUcontext{}) device_of(context);
    if (context_stack().size > 0) --context_stack().size;
    if (context != CUcontext{}) push(context);
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return when_initialised([&](Call&) { out(device) = current_device(); });
}

CUresult cuCtxSynchronize() {
  return in_context([](Context& context, Call& call) { call.wait(context.queue.all_ends()); });
}
