#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "tests/fixture.h"

namespace pullback::simulator {
namespace {

using Contexts = Simulator;

TEST_F(Contexts, AreCurrentOnlyWherePushed) {
  std::thread([&] {
    CUcontext seen = context;
    CUdeviceptr a = 0;
    EXPECT_CUDA(cuDevicePrimaryCtxRetain(&seen, 0));
    EXPECT_CUDA(cuCtxGetCurrent(&seen));
    EXPECT_EQ(seen, CUcontext{});
    EXPECT_EQ(cuMemAlloc_v2(&a, 8), CUDA_ERROR_INVALID_CONTEXT);
    EXPECT_CUDA(cuCtxPushCurrent_v2(context));
    EXPECT_CUDA(cuMemAlloc_v2(&a, 8));
    EXPECT_CUDA(cuCtxPopCurrent_v2(&seen));
    EXPECT_EQ(seen, context);
    EXPECT_EQ(cuCtxPopCurrent_v2(&seen), CUDA_ERROR_INVALID_CONTEXT);
    EXPECT_CUDA(cuDevicePrimaryCtxRelease_v2(0));
  }).join();
}

TEST_F(Contexts, TheLastReleaseFreesEverything) {
  CUdeviceptr a = allocate(8);
  EXPECT_CUDA(cuDevicePrimaryCtxRelease_v2(0));
  EXPECT_EQ(pullbackSimulatorGet("allocations"), 0);
  EXPECT_EQ(cuMemAlloc_v2(&a, 8), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  EXPECT_CUDA(cuDevicePrimaryCtxRetain(&context, 0));
}

TEST_F(Contexts, DoNotSurviveAFork) {
  const pid_t child = fork();
  if (child == 0) _exit(cuInit(0) * 10 + cuCtxSynchronize());
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(WEXITSTATUS(status), CUDA_ERROR_NOT_INITIALIZED * 11);
  EXPECT_CUDA(cuCtxSynchronize());
}

TEST(Errors, HaveNames) {
  const char* text = nullptr;
  EXPECT_CUDA(cuGetErrorName(CUDA_ERROR_INVALID_PTX, &text));
  EXPECT_STREQ(text, "CUDA_ERROR_INVALID_PTX");
  EXPECT_CUDA(cuGetErrorString(CUDA_ERROR_OUT_OF_MEMORY, &text));
  EXPECT_STREQ(text, "out of memory");
  EXPECT_DEATH(pullbackSimulatorGet("wiats"), "no control 'wiats'");
}

// The environment is read once, so each of these runs in a new process.
void expect_with(const char* name, const std::string& value, void (*body)(Simulator&)) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto in_child = [&] {
    setenv(name, value.c_str(), 1);
    Simulator simulator;
    body(simulator);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(in_child(), testing::ExitedWithCode(0), "");
}

TEST(Environment, CanRemoveTheDevice) {
  expect_with("PULLBACK_SIMULATOR_DEVICES", "0", [](Simulator&) {
    int count = 0;
    EXPECT_EQ(cuInit(0), CUDA_ERROR_NO_DEVICE);
    EXPECT_EQ(cuDeviceGetCount(&count), CUDA_ERROR_NOT_INITIALIZED);
  });
}

TEST(Environment, CanAddADeviceWithItsOwnMemory) {
  expect_with("PULLBACK_SIMULATOR_DEVICES", "2", [](Simulator& simulator) {
    simulator.SetUp();
    const CUfunction foreign = simulator.compile("");
    const CUdeviceptr a = Simulator::allocate(8);
    EXPECT_CUDA(cuDevicePrimaryCtxRetain(&simulator.context, 1));
    EXPECT_CUDA(cuCtxSetCurrent(simulator.context));
    int device = 0;
    EXPECT_CUDA(cuPointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, Simulator::allocate(8)));
    EXPECT_EQ(device, 1);
    EXPECT_EQ(Simulator::launch(foreign, 1, 1, a), CUDA_ERROR_INVALID_HANDLE);
    EXPECT_CUDA(Simulator::launch(simulator.compile("st.u32 [%a], 0;"), 1, 1, a));
    EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
  });
}

TEST(Environment, CanMakeTheDriverOld) {
  expect_with("PULLBACK_SIMULATOR_VERSION", "11080", [](Simulator& simulator) {
    int version = 0;
    EXPECT_CUDA(cuDriverGetVersion(&version));
    EXPECT_EQ(version, 11080);
    simulator.SetUp();
    EXPECT_EQ(simulator.try_load(kernel_text("")), CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
  });
}

TEST(Environment, CanMakeTheDeviceOld) {
  expect_with("PULLBACK_SIMULATOR_CAPABILITY", "61", [](Simulator& simulator) {
    simulator.SetUp();
    int major = 0;
    EXPECT_CUDA(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
    EXPECT_EQ(major, 6);
    EXPECT_EQ(simulator.try_load(kernel_text("")), CUDA_ERROR_INVALID_PTX);
  });
}

TEST(Environment, CanSpoilProducts) {
  expect_with("PULLBACK_SIMULATOR_FAULT", "arithmetic", [](Simulator& simulator) {
    simulator.SetUp();
    EXPECT_EQ(simulator.run("mul.rn.f32 %r0, 2.0, 3.0; st.u32 [%a], %r0;")[0], std::bit_cast<uint32_t>(6.0F) - 1);
  });
}

TEST(Environment, CanSpoilAtomics) {
  expect_with("PULLBACK_SIMULATOR_FAULT", "atomics", [](Simulator& simulator) {
    simulator.SetUp();
    EXPECT_EQ(simulator.run("red.add.u32 [%a], 1;")[0], 1);
    EXPECT_LT(simulator.run("red.add.u32 [%a], 1;", 32, 1)[0], 32);
  });
}

TEST(Environment, RefusesAnUnknownFault) {
  expect_with("PULLBACK_SIMULATOR_FAULT", "typo", [](Simulator&) { EXPECT_EQ(cuInit(0), CUDA_ERROR_INVALID_VALUE); });
}

TEST(Environment, CanSaveEachDistinctText) {
  const std::string folder = testing::TempDir() + "simulator-dump-" + std::to_string(getpid());
  expect_with("PULLBACK_SIMULATOR_DUMP", folder, [](Simulator& simulator) {
    simulator.SetUp();
    for (const char* body : {"", "exit;", ""}) simulator.compile(body);
    const std::filesystem::path own = std::getenv("PULLBACK_SIMULATOR_DUMP");
    std::vector<std::string> texts;
    for (const auto& entry : std::filesystem::directory_iterator(own)) {
      std::getline(std::ifstream(entry.path()), texts.emplace_back(), '\0');
    }
    EXPECT_THAT(texts, testing::UnorderedElementsAre(kernel_text(""), kernel_text("exit;")));
    std::filesystem::remove_all(own);
  });
}

}  // namespace
}  // namespace pullback::simulator
