#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <string>
#include <vector>

#include "controls.h"
#include "cuda_api.h"

#define EXPECT_CUDA(call) EXPECT_EQ(call, CUDA_SUCCESS)

namespace pullback::simulator {

inline constexpr uint32_t kPoisoned = 0xfbfbfbfb;
inline constexpr const char* kHeader = ".version 8.0\n.target sm_75\n.address_size 64\n";

// A module with the kernel `k(a, b)`. Its body finds the two addresses in %a and %b, the thread's number in the block
// in %t and in the grid in %i, and the address of that element of an array of 32-bit values at `a` in %own.
inline std::string kernel_text(const std::string& body, const std::string& before = "",
                               const std::string& tuning = "") {
  return kHeader + before + "\n.visible .entry k(.param .u64 a, .param .u64 b) " + tuning + R"( {
    .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<8>, %t, %i; .reg .b64 %d<8>, %a, %b, %own;
    ld.param.u64 %a, [a]; ld.param.u64 %b, [b];
    mov.u32 %t, %tid.x; mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mad.lo.u32 %i, %r0, %r1, %t;
    mad.wide.u32 %own, %i, 4, %a;
  )" + body +
         "\nret;\n}\n";
}

// Gives each test a new context.
class Simulator : public testing::Test {
 public:
  void SetUp() override {
    ASSERT_EQ(cuInit(0), CUDA_SUCCESS);
    pullbackSimulatorSet("seed", 1);
    ASSERT_EQ(cuDevicePrimaryCtxRetain(&context, 0), CUDA_SUCCESS);
    ASSERT_EQ(cuCtxPushCurrent_v2(context), CUDA_SUCCESS);
  }

  void TearDown() override {
    EXPECT_CUDA(cuCtxPopCurrent_v2(nullptr));
    EXPECT_CUDA(cuDevicePrimaryCtxRelease_v2(0));
  }

  void TestBody() override {}

  // Leaves any message in `log`.
  CUresult try_load(const std::string& text) {
    std::vector<char> buffer(1000);
    std::vector options = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    std::vector<void*> values = {buffer.data(), std::bit_cast<void*>(buffer.size())};
    const CUresult result = cuModuleLoadDataEx(&module, text.c_str(), 2, options.data(), values.data());
    log.assign(buffer.data(), std::bit_cast<size_t>(values[1]));
    return result;
  }

  CUfunction load(const std::string& text) {
    CUfunction function{};
    EXPECT_CUDA(try_load(text)) << log;
    EXPECT_CUDA(cuModuleGetFunction(&function, module, "k"));
    return function;
  }

  CUfunction compile(const std::string& body, const std::string& before = "") {
    return load(kernel_text(body, before));
  }

  static CUresult launch(CUfunction function, unsigned blocks, unsigned threads, CUdeviceptr a, CUdeviceptr b = 0,
                         CUstream stream = {}) {
    std::vector<void*> parameters = {&a, &b};
    return cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters.data(), nullptr);
  }

  static CUdeviceptr allocate(size_t bytes) {
    CUdeviceptr address = 0;
    EXPECT_CUDA(cuMemAlloc_v2(&address, bytes));
    return address;
  }

  template <class T>
  static CUdeviceptr upload(const std::vector<T>& values) {
    const CUdeviceptr address = allocate(values.size() * sizeof(T));
    EXPECT_CUDA(cuMemcpyHtoD_v2(address, values.data(), values.size() * sizeof(T)));
    return address;
  }

  static CUdeviceptr zeros(size_t words) { return upload(std::vector<uint32_t>(words)); }

  template <class T = uint32_t>
  static std::vector<T> download(CUdeviceptr address, size_t count) {
    std::vector<T> values(count);
    EXPECT_CUDA(cuMemcpyDtoH_v2(values.data(), address, count * sizeof(T)));
    return values;
  }

  static uint32_t word_at(CUdeviceptr address) { return download(address, 1)[0]; }

  // Runs `body` with a zero for each thread at `a`, and 16 more at `b`. Returns what is then at `a`.
  std::vector<uint32_t> run(const std::string& body, unsigned blocks = 1, unsigned threads = 1,
                            const std::string& before = "") {
    const size_t count = size_t{blocks} * threads;
    const CUdeviceptr a = zeros(count);
    EXPECT_CUDA(launch(compile(body, before), blocks, threads, a, zeros(16)));
    return download(a, count);
  }

  CUcontext context{};
  CUmodule module{};
  std::string log;
};

// How much a counter has grown since this was made.
class Growth {
 public:
  explicit Growth(const char* name) : name_(name), start_(pullbackSimulatorGet(name)) {}
  int64_t operator()() const { return pullbackSimulatorGet(name_) - start_; }

 private:
  const char* name_;
  int64_t start_;
};

}  // namespace pullback::simulator
