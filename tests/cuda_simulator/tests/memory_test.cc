#include <unistd.h>

#include <fstream>

#include "tests/fixture.h"

namespace pullback::simulator {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

using DeviceMemory = Simulator;

int64_t resident_bytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

TEST_F(DeviceMemory, AddressesAreAlignedApartAndUnreadable) {
  const CUdeviceptr first = allocate(1);
  const CUdeviceptr second = allocate(1);
  EXPECT_EQ(first % 256, 0);
  EXPECT_LT(second, uint64_t{1} << 56);
  EXPECT_GT(second - first, 1 << 20);
  EXPECT_DEATH(*std::bit_cast<volatile char*>(first) = 0, "");
}

TEST_F(DeviceMemory, IsPoisonedInEverySpace) {
  EXPECT_THAT(download(allocate(64), 16), Each(kPoisoned));
  EXPECT_THAT(download(allocate(400000), 100000), Each(kPoisoned));
  // Later blocks reuse the memory of earlier ones, which overwrite it.
  for (const char* body : {".shared .b32 x; ld.shared.u32 %r0, [x]; st.shared.u32 [x], 1; st.u32 [%own], %r0;",
                           ".local .b32 x; ld.local.u32 %r0, [x]; st.local.u32 [x], 1; st.u32 [%own], %r0;"}) {
    EXPECT_THAT(run(body, 100), Each(kPoisoned)) << body;
  }
}

TEST_F(DeviceMemory, FillsAndCopiesAgreeWithTheHostAcrossChunks) {
  std::vector<uint8_t> expected(500000, 0xfb);
  const CUdeviceptr a = allocate(expected.size());
  EXPECT_CUDA(cuMemsetD8_v2(a + 3, 7, 300000));
  std::fill_n(&expected[3], 300000, 7);
  EXPECT_CUDA(cuMemsetD32Async(a + 131068, 0x04030201, 5000, {}));
  for (int index = 0; index < 20000; ++index) expected[131068 + index] = index % 4 + 1;
  EXPECT_CUDA(cuMemcpyDtoD_v2(a + 390001, a + 120000, 90000));
  std::copy_n(&expected[120000], 90000, &expected[390001]);
  EXPECT_CUDA(launch(compile("st.global.u8 [%a+200000], 9;"), 1, 1, a));
  expected[200000] = 9;
  EXPECT_TRUE(download<uint8_t>(a, expected.size()) == expected);
}

TEST_F(DeviceMemory, TakesHostMemoryOnlyWhileItIsUsed) {
  constexpr int64_t kSize = 64 << 20;
  const int64_t before = resident_bytes();
  const CUdeviceptr a = allocate(kSize);
  EXPECT_CUDA(cuMemsetD8_v2(a, 0, kSize));
  EXPECT_EQ(word_at(a + kSize / 2), 0);
  EXPECT_LT(resident_bytes() - before, kSize / 4);
  EXPECT_CUDA(cuMemsetD32_v2(a, 1, kSize / 4));
  EXPECT_EQ(word_at(a + kSize - 4), 1);
  const int64_t filled = resident_bytes();
  EXPECT_CUDA(cuMemFree_v2(a));
  EXPECT_GT(filled - resident_bytes(), kSize / 2);
}

TEST_F(DeviceMemory, RefusesBadRanges) {
  const CUdeviceptr a = allocate(16);
  std::vector<char> host(32);
  EXPECT_EQ(cuMemcpyDtoH_v2(host.data(), a, 17), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemcpyHtoD_v2(a - 1, host.data(), 2), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemsetD32Async(a + 2, 0, 1, {}), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemFree_v2(a + 4), CUDA_ERROR_INVALID_VALUE);
  EXPECT_CUDA(cuMemFree_v2(a));
  EXPECT_EQ(cuMemFree_v2(a), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(DeviceMemory, HasALimitAndCountsWhatIsInUse) {
  const int64_t limit = pullbackSimulatorGet("memory");
  pullbackSimulatorSet("memory", 1000);
  const CUdeviceptr a = allocate(600);
  size_t available = 0;
  size_t total = 0;
  EXPECT_CUDA(cuMemGetInfo_v2(&available, &total));
  EXPECT_EQ(available, 400);
  EXPECT_EQ(total, 1000);
  CUdeviceptr b = 0;
  EXPECT_EQ(cuMemAlloc_v2(&b, 401), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(pullbackSimulatorGet("allocations"), 1);
  EXPECT_EQ(pullbackSimulatorGet("bytes_allocated"), 600);
  EXPECT_CUDA(cuMemFree_v2(a));
  EXPECT_CUDA(cuMemAlloc_v2(&b, 1000));
  pullbackSimulatorSet("memory", limit);
}

TEST_F(DeviceMemory, FailsTheChosenAllocations) {
  const auto three_results = [] {
    CUdeviceptr a = 0;
    return std::vector<int>{cuMemAlloc_v2(&a, 8), cuMemAlloc_v2(&a, 8), cuMemAlloc_v2(&a, 8)};
  };
  pullbackSimulatorSet("fail_allocation", 2);
  EXPECT_THAT(three_results(), ElementsAre(0, 2, 0));
  pullbackSimulatorSet("fail_allocations", 2);
  EXPECT_THAT(three_results(), ElementsAre(0, 2, 2));
  pullbackSimulatorSet("fail_allocations", 0);
  EXPECT_THAT(three_results(), ElementsAre(0, 0, 0));
}

TEST_F(DeviceMemory, NeverRunsOutOfAddresses) {
  const CUdeviceptr kept = upload(std::vector{5});
  for (int round = 0; round < 60000; ++round) ASSERT_EQ(cuMemFree_v2(allocate(8)), CUDA_SUCCESS);
  EXPECT_EQ(word_at(kept), 5);
  EXPECT_EQ(pullbackSimulatorGet("allocations"), 1);
}

TEST_F(DeviceMemory, TellsItsPointersFromOthers) {
  void* pinned = nullptr;
  EXPECT_CUDA(cuMemHostAlloc(&pinned, 8, 0));
  unsigned value = 9;
  EXPECT_CUDA(cuPointerGetAttribute(&value, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, allocate(8)));
  EXPECT_EQ(value, 0);
  EXPECT_CUDA(cuPointerGetAttribute(&value, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, allocate(8) + 4));
  EXPECT_EQ(value, CU_MEMORYTYPE_DEVICE);
  EXPECT_CUDA(cuPointerGetAttribute(&value, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, std::bit_cast<CUdeviceptr>(pinned)));
  EXPECT_EQ(value, CU_MEMORYTYPE_HOST);
  EXPECT_EQ(cuPointerGetAttribute(&value, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, std::bit_cast<CUdeviceptr>(&value)),
            CUDA_ERROR_INVALID_VALUE);
  EXPECT_CUDA(cuMemFreeHost(pinned));
}

TEST_F(DeviceMemory, FaultsAreStickyAndNameTheInstruction) {
  struct Case {
    std::string setup;
    std::string instruction;
    CUresult code;
  };
  // There are 16 bytes at %a, and %b has been freed.
  const std::vector<Case> cases = {
      {"", "ld.global.u32 %r0, [%a+16];", CUDA_ERROR_ILLEGAL_ADDRESS},
      {"", "st.u32 [%a+-4], 0;", CUDA_ERROR_ILLEGAL_ADDRESS},
      {"", "ld.u32 %r0, [%b];", CUDA_ERROR_ILLEGAL_ADDRESS},
      {"mov.u64 %d0, 0;", "ld.u32 %r0, [%d0];", CUDA_ERROR_ILLEGAL_ADDRESS},
      {"", "ld.global.u32 %r0, [%a+2];", CUDA_ERROR_MISALIGNED_ADDRESS},
      {"", "st.global.v2.u32 [%a+4], {%t, %t};", CUDA_ERROR_MISALIGNED_ADDRESS},
      {".shared .b32 s[2]; .shared .b32 u;", "st.shared.u32 [s+8], 0;", CUDA_ERROR_ILLEGAL_ADDRESS},
      {".local .b32 l[4];", "st.local.u32 [l+16], 0;", CUDA_ERROR_ILLEGAL_ADDRESS},
      {"", "ld.shared.u32 %r0, [%a];", CUDA_ERROR_ILLEGAL_ADDRESS},
      {".local .b32 l; cvta.local.u64 %d0, l;", "atom.add.u32 %r0, [%d0], 1;", CUDA_ERROR_INVALID_ADDRESS_SPACE},
      {"cvta.const.u64 %d0, c;", "st.u32 [%d0], 1;", CUDA_ERROR_INVALID_ADDRESS_SPACE},
      {"", "trap;", CUDA_ERROR_LAUNCH_FAILED},
  };
  for (const auto& [setup, instruction, code] : cases) {
    SCOPED_TRACE(instruction);
    const CUdeviceptr freed = allocate(16);
    EXPECT_CUDA(cuMemFree_v2(freed));
    std::string body = setup + '\n';
    body += instruction;
    EXPECT_CUDA(launch(compile(body, ".const .b32 c;"), 1, 1, allocate(16), freed));
    testing::internal::CaptureStderr();
    EXPECT_EQ(cuCtxSynchronize(), code);
    EXPECT_THAT(testing::internal::GetCapturedStderr(), AllOf(HasSubstr("kernel k"), HasSubstr(instruction)));
    CUdeviceptr a = 0;
    EXPECT_EQ(cuMemAlloc_v2(&a, 8), code);
    EXPECT_EQ(cuStreamQuery({}), code);
    TearDown();
    SetUp();
  }
}

}  // namespace
}  // namespace pullback::simulator
