// The part of NVIDIA's driver interface that is used, as it is in CUDA 12.0. It is declared here so that neither
// building nor running needs a toolkit.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pullback::device {

using Result = int;
using Address = uint64_t;
using Handle = void*;  ///< Of a context, module, function, link, stream, event, graph or node.

constexpr Result kSuccess = 0;
constexpr Result kOutOfMemory = 2;
constexpr Result kNoDevice = 100;
constexpr Result kNotReady = 600;

struct KernelNode {
  Handle function;
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void** parameters;
  void** extra;
  Handle kernel;
  Handle context;
};

// A name that ends in _v2 also exists without, as an older call with 32-bit arguments.
#define PULLBACK_DRIVER_CALLS(CALL)                                                                                  \
  CALL(cuInit, unsigned)                                                                                             \
  CALL(cuGetErrorName, Result, const char**)                                                                         \
  CALL(cuGetErrorString, Result, const char**)                                                                       \
  CALL(cuDeviceGet, int*, int)                                                                                       \
  CALL(cuDeviceGetName, char*, int, int)                                                                             \
  CALL(cuDeviceGetAttribute, int*, int, int)                                                                         \
  CALL(cuDeviceTotalMem_v2, size_t*, int)                                                                            \
  CALL(cuDevicePrimaryCtxRetain, Handle*, int)                                                                       \
  CALL(cuCtxPushCurrent_v2, Handle)                                                                                  \
  CALL(cuCtxPopCurrent_v2, Handle*)                                                                                  \
  CALL(cuMemAlloc_v2, Address*, size_t)                                                                              \
  CALL(cuMemFree_v2, Address)                                                                                        \
  CALL(cuMemGetInfo_v2, size_t*, size_t*)                                                                            \
  CALL(cuMemHostAlloc, void**, size_t, unsigned)                                                                     \
  CALL(cuMemFreeHost, void*)                                                                                         \
  CALL(cuMemHostGetDevicePointer_v2, Address*, void*, unsigned)                                                      \
  CALL(cuMemcpyHtoD_v2, Address, const void*, size_t)                                                                \
  CALL(cuMemcpyDtoH_v2, void*, Address, size_t)                                                                      \
  CALL(cuMemsetD8_v2, Address, unsigned char, size_t)                                                                \
  CALL(cuModuleLoadDataEx, Handle*, const void*, unsigned, int*, void**)                                             \
  CALL(cuModuleUnload, Handle)                                                                                       \
  CALL(cuModuleGetFunction, Handle*, Handle, const char*)                                                            \
  CALL(cuLinkCreate_v2, unsigned, int*, void**, Handle*)                                                             \
  CALL(cuLinkAddData_v2, Handle, int, void*, size_t, const char*, unsigned, int*, void**)                            \
  CALL(cuLinkComplete, Handle, void**, size_t*)                                                                      \
  CALL(cuLinkDestroy, Handle)                                                                                        \
  CALL(cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**, \
       void**)                                                                                                       \
  CALL(cuStreamQuery, Handle)                                                                                        \
  CALL(cuStreamSynchronize, Handle)                                                                                  \
  CALL(cuStreamWaitEvent, Handle, Handle, unsigned)                                                                  \
  CALL(cuEventCreate, Handle*, unsigned)                                                                             \
  CALL(cuEventRecord, Handle, Handle)                                                                                \
  CALL(cuEventDestroy_v2, Handle)                                                                                    \
  CALL(cuGraphCreate, Handle*, unsigned)                                                                             \
  CALL(cuGraphDestroy, Handle)                                                                                       \
  CALL(cuGraphAddKernelNode_v2, Handle*, Handle, const Handle*, size_t, const KernelNode*)                           \
  CALL(cuGraphInstantiateWithFlags, Handle*, Handle, unsigned long long)                                             \
  CALL(cuGraphExecKernelNodeSetParams_v2, Handle, Handle, const KernelNode*)                                         \
  CALL(cuGraphLaunch, Handle, Handle)                                                                                \
  CALL(cuGraphExecDestroy, Handle)

struct Driver {
#define PULLBACK_DECLARE(name, ...) Result (*name)(__VA_ARGS__) = nullptr;  // NOLINT(bugprone-macro-parentheses)
  PULLBACK_DRIVER_CALLS(PULLBACK_DECLARE)
#undef PULLBACK_DECLARE
};

}  // namespace pullback::device
