// Set-up, devices, contexts, messages and the fp16 conversions.
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <limits>
#include <thread>

#include "acl/tests/support.h"
#include "securec.h"

namespace pullback::acl::test {
namespace {

// A path of this process's own, removed afterwards.
struct ScratchPath {
  ~ScratchPath() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
  const char* holding(const std::string& text) const {
    std::ofstream(path) << text;
    return path.c_str();
  }
  const std::string path = testing::TempDir() + "pullback-acl-" + std::to_string(getpid());
};

int current_device_status() {
  int32_t device = -1;
  return aclrtGetDevice(&device);
}

TEST(Setup, RepeatsAreReportedAndHarmless) {
  EXPECT_OK(aclInit(nullptr));
  EXPECT_REFUSED(aclInit(nullptr), 100002, "already initialised");
  EXPECT_OK(aclnnInit(nullptr));
  EXPECT_OK(aclnnFinalize());
  EXPECT_OK(aclFinalize());
  EXPECT_REFUSED(aclFinalize(), 100037, "already finalised");
  EXPECT_OK(aclInit(""));
  EXPECT_OK(aclFinalize());
}

TEST(Setup, FinalizeReferenceUndoesOneInit) {
  EXPECT_OK(aclInit(nullptr));
  EXPECT_EQ(aclInit(nullptr), ACL_ERROR_REPEAT_INITIALIZE);
  uint64_t remaining = 9;
  EXPECT_REFUSED(aclFinalizeReference(nullptr), 100000, "refCount must not be null");
  for (const uint64_t expected : {1, 0}) {
    EXPECT_OK(aclFinalizeReference(&remaining));
    EXPECT_EQ(remaining, expected);
  }
  EXPECT_REFUSED(aclFinalizeReference(&remaining), 100037, "already finalised");
}

TEST(Setup, ConfigurationMayNameADefaultDevice) {
  const ScratchPath file;
  EXPECT_REFUSED(aclInit(file.path.c_str()), 100003, "cannot be opened");
  EXPECT_REFUSED(aclInit(file.holding("{\"a\":")), 100003, "is not JSON");
  EXPECT_REFUSED(aclInit(file.holding(R"({"defaultDevice":{"default_device":"x"}})")), 100000, "is \"x\" but must be");
  EXPECT_REFUSED(aclInit(file.holding(R"({"defaultDevice":{"default_device":"77"}})")), 107001, "default_device is 77");

  EXPECT_OK(aclInit(file.holding("{}")));
  EXPECT_REFUSED(current_device_status(), 107002, "aclrtSetDevice");
  EXPECT_OK(aclFinalize());

  EXPECT_OK(aclInit(file.holding(R"({"defaultDevice":{"default_device":"0"}})")));
  EXPECT_OK(current_device_status());
  EXPECT_OK(aclrtResetDevice(0));
  EXPECT_OK(aclFinalize());
  EXPECT_EQ(current_device_status(), ACL_ERROR_RT_CONTEXT_NULL);
}

TEST(Setup, MustComeBeforeOtherCallsAndOutlastThem) {
  void* memory = nullptr;
  aclrtContext context = nullptr;
  EXPECT_REFUSED(aclrtSetDevice(0), 100001, "call aclInit");
  EXPECT_REFUSED(aclrtCreateContext(&context, 0), 100001, "call aclInit");
  EXPECT_REFUSED(aclrtMalloc(&memory, 8, ACL_MEM_MALLOC_HUGE_FIRST), 107002, "call aclInit");
  for (const auto& [start, finish] : {std::pair(&aclInit, &aclFinalize), std::pair(&aclnnInit, &aclnnFinalize)}) {
    EXPECT_OK(start(nullptr));
    EXPECT_OK(aclrtSetDevice(0));
    EXPECT_OK(aclrtMalloc(&memory, 8, ACL_MEM_MALLOC_HUGE_FIRST));
    EXPECT_OK(finish());
    EXPECT_REFUSED(aclrtMemset(memory, 8, 0, 8), 100001, "was finalised");
    EXPECT_REFUSED(aclrtSynchronizeStream(nullptr), 100001, "was finalised");
    // Destructors often come this late.
    EXPECT_OK(aclrtFree(memory));
    EXPECT_OK(aclrtResetDevice(0));
  }
}

TEST(Setup, RefusesAnUnknownChip) {
  const Variable chip("PULLBACK_SOC", "910B");
  EXPECT_REFUSED(aclInit(nullptr), 100000, "PULLBACK_SOC is \"910B\" but must start with one of Ascend950, ");
  EXPECT_EQ(aclrtGetSocName(), nullptr);
}

class Device : public testing::Test {
 protected:
  void SetUp() override { ASSERT_OK(aclInit(nullptr)); }
  void TearDown() override { EXPECT_OK(aclFinalize()); }
};

TEST_F(Device, EverySetNeedsItsReset) {
  void* memory = nullptr;
  aclrtStream stream = nullptr;
  EXPECT_REFUSED(aclrtMalloc(&memory, 8, ACL_MEM_MALLOC_HUGE_FIRST), 107002, "aclrtSetDevice");
  EXPECT_REFUSED(aclrtCreateStream(&stream), 107002, "aclrtSetDevice");
  EXPECT_OK(aclrtSetDevice(0));
  EXPECT_OK(aclrtSetDevice(0));
  EXPECT_OK(aclrtCreateStream(&stream));
  EXPECT_OK(aclrtResetDevice(0));
  EXPECT_OK(aclrtSynchronizeStream(stream));
  EXPECT_OK(aclrtResetDevice(0));
  EXPECT_REFUSED(aclrtSynchronizeStream(stream), 107002, "reset or destroyed");
  EXPECT_OK(aclrtSetDevice(0));
  EXPECT_REFUSED(aclrtSynchronizeStream(stream), 107017, "stream is an aclrtStream that was already destroyed");
  EXPECT_OK(aclrtResetDevice(0));
}

TEST_F(Device, VisibleDevicesAreCountedUpToTheFirstBadEntry) {
  const std::pair<const char*, uint32_t> cases[] = {{nullptr, 1}, {"5", 1},    {"0,2,7", 3}, {"1,3,2,4", 2},
                                                    {"0,,1", 1},  {"0,1x", 1}, {"-1", 0}};
  for (const auto& [list, expected] : cases) {
    const Variable visible("ASCEND_RT_VISIBLE_DEVICES", list);
    uint32_t count = 99;
    EXPECT_OK(aclrtGetDeviceCount(&count));
    EXPECT_EQ(count, expected);
    EXPECT_REFUSED(aclrtSetDevice(static_cast<int32_t>(count)), 107001, "deviceId is " + std::to_string(count));
  }
  EXPECT_REFUSED(aclrtSetDevice(-1), 107001, "deviceId is -1");
}

TEST_F(Device, DescribesItself) {
  aclrtRunMode mode = ACL_DEVICE;
  EXPECT_OK(aclrtGetRunMode(&mode));
  EXPECT_EQ(mode, ACL_HOST);
  EXPECT_TRUE(std::string(aclrtGetSocName()).starts_with("Ascend950"));
  const Variable chip("PULLBACK_SOC", "Ascend910B2");
  EXPECT_STREQ(aclrtGetSocName(), "Ascend910B2");
  EXPECT_REFUSED(aclrtGetDeviceCount(nullptr), 100000, "count must not be null");
}

using Context = OnDevice;

TEST_F(Context, OwnsItsStreamsAndCarriesTheDevice) {
  const Variable two_devices("ASCEND_RT_VISIBLE_DEVICES", "0,1");
  aclrtContext first = nullptr;
  aclrtContext second = nullptr;
  int32_t device = -1;
  EXPECT_OK(aclrtGetCurrentContext(&first));
  EXPECT_OK(aclrtCreateContext(&second, 1));
  EXPECT_OK(aclrtGetDevice(&device));
  EXPECT_EQ(device, 1);
  EXPECT_REFUSED(aclrtDestroyStream(stream), 107003, "another context");

  bool ran = false;
  EXPECT_OK(launch(nullptr, [&] { ran = true; }));
  EXPECT_OK(aclrtDestroyContext(second));
  EXPECT_TRUE(ran);
  EXPECT_REFUSED(aclrtSetCurrentContext(second), 107017, "already destroyed");
  EXPECT_REFUSED(aclrtDestroyContext(first), 107000, "only aclrtResetDevice");
  EXPECT_OK(aclrtSetCurrentContext(first));
  EXPECT_OK(aclrtDestroyStream(stream));
}

TEST_F(Context, IsPerThreadAndMayBeShared) {
  aclrtContext mine = nullptr;
  aclrtContext theirs = nullptr;
  EXPECT_OK(aclrtGetCurrentContext(&mine));
  std::thread([&] {
    EXPECT_REFUSED(aclrtSynchronizeStream(stream), 107002, "this thread has no context");
    EXPECT_OK(aclrtSetDevice(0));
    EXPECT_OK(aclrtGetCurrentContext(&theirs));
    EXPECT_OK(aclrtSynchronizeStream(stream));
  }).join();
  EXPECT_EQ(mine, theirs);
}

TEST(Messages, AreHandedOverOnceNewestFirstAndPerThread) {
  aclGetRecentErrMsg();
  aclrtFree(nullptr);
  aclGetViewOffset(nullptr, nullptr);
  std::thread([] { EXPECT_EQ(aclGetRecentErrMsg(), nullptr); }).join();
  EXPECT_STREQ(aclGetRecentErrMsg(),
               "aclGetViewOffset: offset must not be null (error 161001)\n"
               "aclrtFree: devPtr must not be null (error 100000)");
  EXPECT_EQ(aclGetRecentErrMsg(), nullptr);

  EXPECT_EQ(aclrtPeekAtLastError(ACL_RT_THREAD_LEVEL), 100000);
  EXPECT_EQ(aclrtGetLastError(ACL_RT_THREAD_LEVEL), 100000);
  EXPECT_EQ(aclrtGetLastError(ACL_RT_THREAD_LEVEL), ACL_SUCCESS);
}

TEST(Messages, UnreadOnesDoNotPileUp) {
  for (int device = -1000; device < 0; ++device) aclrtResetDevice(device);
  const std::string messages = aclGetRecentErrMsg();
  EXPECT_TRUE(messages.starts_with("aclrtResetDevice: deviceId is -1 "));
  EXPECT_TRUE(messages.ends_with("(error 107001)"));
  EXPECT_LT(messages.size(), 4096);
}

std::string printed_for_a_failure() {
  testing::internal::CaptureStdout();
  aclrtFree(nullptr);
  return testing::internal::GetCapturedStdout();
}

TEST(Messages, AreLoggedOnRequest) {
  const std::string line = "[ERROR] aclrtFree: devPtr must not be null (error 100000)\n";
  const Variable older_name("ASCEND_SLOG_PRINT_TO_STDOUT", "1");
  EXPECT_EQ(printed_for_a_failure(), line);
  {
    const Variable silent("ASCEND_GLOBAL_LOG_LEVEL", "4");
    EXPECT_EQ(printed_for_a_failure(), "");
  }
  const ScratchPath folder;
  const Variable newer_name("ASCEND_LOG_PRINT_TO_STDOUT", "0");
  const Variable path("ASCEND_PROCESS_LOG_PATH", folder.path.c_str());
  EXPECT_EQ(printed_for_a_failure(), "");
  std::ifstream log(std::filesystem::directory_iterator(folder.path)->path());
  EXPECT_EQ(std::string(std::istreambuf_iterator<char>(log), {}), line);
}

TEST(Float16, EveryPatternHasItsValueAndTiesGoToEven) {
  for (int bits = 0; bits < 0x8000; ++bits) {
    const int exponent = bits >> 10;
    const int significand = (bits & 0x3FF) + (exponent == 0 ? 0 : 0x400);
    const float value = std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - 25);
    ASSERT_EQ(aclFloat16ToFloat(bits), value);
    ASSERT_EQ(aclFloat16ToFloat(bits | 0x8000), -value);
    ASSERT_EQ(aclFloatToFloat16(value), std::min(bits, 0x7BFF));
    if (bits >= 0x7BFF) continue;
    const float middle = (value + aclFloat16ToFloat(bits + 1)) / 2;
    ASSERT_EQ(aclFloatToFloat16(middle), bits + bits % 2);
    ASSERT_EQ(aclFloatToFloat16(std::nextafter(middle, 0.0F)), bits);
  }
}

TEST(Float16, Saturates) {
  using Limits = std::numeric_limits<float>;
  for (const float value : {65520.0F, 1e30F, Limits::infinity(), Limits::quiet_NaN()}) {
    EXPECT_EQ(aclFloatToFloat16(value), 0x7BFF);
    EXPECT_EQ(aclFloatToFloat16(-value), 0xFBFF);
  }
}

TEST(DataType, Sizes) {
  const std::pair<aclDataType, size_t> sizes[] = {{ACL_BF16, 2},        {ACL_COMPLEX32, 4}, {ACL_COMPLEX128, 16},
                                                  {ACL_INT4, 1},        {ACL_UINT1, 1},     {ACL_STRING, 0},
                                                  {ACL_DT_UNDEFINED, 0}};
  for (const auto& [type, bytes] : sizes) EXPECT_EQ(aclDataTypeSize(type), bytes) << type;
}

TEST(SecureC, WritesOnlyWhatFits) {
  char text[] = "....";
  EXPECT_EQ(memset_s(text, 4, 'x', 3), EOK);
  EXPECT_EQ(memcpy_s(text, 4, "ab", 2), EOK);
  EXPECT_EQ(memcpy_s(text, 2, "cde", 3), ERANGE);
  EXPECT_EQ(memset_s(text, 2, 'y', 3), ERANGE);
  EXPECT_EQ(memcpy_s(text, 4, nullptr, 1), EINVAL);
  EXPECT_STREQ(text, "abx.");
}

}  // namespace
}  // namespace pullback::acl::test
