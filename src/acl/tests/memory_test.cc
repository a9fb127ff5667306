#include <cstdint>
#include <set>

#include "acl/tests/support.h"

namespace pullback::acl::test {
namespace {

using Memory = OnDevice;
constexpr auto kPolicy = ACL_MEM_MALLOC_HUGE_FIRST;
constexpr auto kKind = ACL_MEMCPY_DEFAULT;

size_t free_bytes() {
  size_t free = 0;
  size_t total = 0;
  EXPECT_OK(aclrtGetMemInfo(ACL_HBM_MEM, &free, &total));
  EXPECT_LE(free, total);
  return free;
}

TEST_F(Memory, BlocksAreAlignedAndAccountedFor) {
  const size_t before = free_bytes();
  for (const size_t size : {1, 100, 3 << 20}) {
    void* block = nullptr;
    EXPECT_OK(aclrtMallocAlign32(&block, size, ACL_MEM_TYPE_HIGH_BAND_WIDTH));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(block) % 64, 0);
    EXPECT_LE(free_bytes(), before - size);
    EXPECT_OK(aclrtFree(block));
  }
  EXPECT_EQ(free_bytes(), before);
}

TEST_F(Memory, BadAllocationsAreRefused) {
  void* block = nullptr;
  EXPECT_REFUSED(aclrtMalloc(&block, 0, kPolicy), 100000, "size is 0");
  EXPECT_REFUSED(aclrtMallocHost(&block, 0), 100000, "size is 0");
  EXPECT_REFUSED(aclrtMalloc(nullptr, 8, kPolicy), 100000, "devPtr must not be null");
  EXPECT_REFUSED(aclrtMalloc(&block, size_t{1} << 50, kPolicy), 207001, "bytes are free");
  EXPECT_REFUSED(aclrtMalloc(&block, SIZE_MAX, kPolicy), 207001, "bytes are free");
  EXPECT_EQ(block, nullptr);
}

TEST_F(Memory, BadFreesAreRefused) {
  const Block device(64, 0);
  const Block pinned(64, 0, Block::Pinned);
  int local = 0;
  EXPECT_REFUSED(aclrtFree(nullptr), 100000, "devPtr must not be null");
  EXPECT_REFUSED(aclrtFreeHost(nullptr), 100000, "hostPtr must not be null");
  EXPECT_REFUSED(aclrtFree(&local), 107000, "did not come from aclrtMalloc");
  EXPECT_REFUSED(aclrtFree(device + 8), 107000, "8 bytes into a block");
  EXPECT_REFUSED(aclrtFree(pinned), 107000, "came from aclrtMallocHost");
  EXPECT_REFUSED(aclrtFreeHost(device), 107000, "must come from aclrtMallocHost");
  void* block = nullptr;
  EXPECT_OK(aclrtMalloc(&block, 8, kPolicy));
  EXPECT_OK(aclrtFree(block));
  EXPECT_REFUSED(aclrtFree(block), 107000, "already freed");
}

TEST_F(Memory, AFreedBlockIsNotTakenForHostMemoryOrForTheNextBlock) {
  for (const size_t size : {8, 300 << 10, 3 << 20}) {
    char host = '.';
    for (const auto place : {Block::Device, Block::Pinned}) {
      char* stale = Block(size, 'a', place);
      const Block next(size, 'b', place);
      const std::string reason = " is in a block of " + std::to_string(size) + " bytes that was already freed";
      EXPECT_REFUSED(aclrtMemcpy(&host, 1, stale + 4, 1, kKind), 107000, "src" + reason);
      EXPECT_REFUSED(aclrtMemcpyAsync(stale, 1, &host, 1, kKind, stream), 107000, "dst" + reason);
      EXPECT_REFUSED(aclrtMemset(stale, 1, 0, 1), 107000, "devPtr" + reason);
    }
    EXPECT_EQ(host, '.');
  }
}

TEST_F(Memory, AddressesComeBackAndShowNothingOfTheirLastBlock) {
  for (const size_t size : {100, 300 << 10, 3 << 20}) {
    std::set<void*> addresses;
    const size_t rounds = size < 1000 ? 100 : 10;
    for (size_t round = 0; round < rounds; ++round) {
      void* block = nullptr;
      std::string contents(size, '.');
      EXPECT_OK(aclrtMalloc(&block, size, kPolicy));
      EXPECT_OK(aclrtMemcpy(contents.data(), size, block, size, kKind));
      ASSERT_EQ(contents.find('x'), std::string::npos);
      EXPECT_OK(aclrtMemset(block, size, 'x', size));
      EXPECT_OK(aclrtFree(block));
      addresses.insert(block);
    }
    EXPECT_LT(addresses.size(), rounds);
  }
}

TEST_F(Memory, CopyChecksItsArgumentsInOrder) {
  const Block block(4, '.');
  const auto bad_kind = ACL_MEMCPY_INNER_DEVICE_TO_DEVICE;
  EXPECT_OK(aclrtMemcpy(nullptr, 0, nullptr, 0, bad_kind));
  EXPECT_REFUSED(aclrtMemcpy(nullptr, 0, "ab", 2, bad_kind), 100000, "dst must not be null");
  EXPECT_REFUSED(aclrtMemcpy(block, 0, nullptr, 2, bad_kind), 100000, "src must not be null");
  EXPECT_REFUSED(aclrtMemcpy(block, 1, "ab", 2, bad_kind), 100000, "kind is 6");
  EXPECT_REFUSED(aclrtMemcpy(block, 1, "ab", 2, kKind), 107000, "count is 2 but destMax is only 1");
  EXPECT_OK(aclrtMemcpy(block, 4, block, 4, kKind));
  EXPECT_EQ(block.text(), "....");
  EXPECT_OK(aclrtMemcpy(block + 1, 3, "ab", 2, ACL_MEMCPY_DEVICE_TO_HOST));
  EXPECT_EQ(block.text(), ".ab.");
}

TEST_F(Memory, CopiesMayReachIntoTheSlackAndNoFurther) {
  const Block block(16, 'a');
  std::string host(65, '.');
  EXPECT_OK(aclrtMemcpy(host.data(), 65, block, 64, kKind));
  EXPECT_TRUE(host.starts_with(block.text()));
  EXPECT_REFUSED(aclrtMemcpy(host.data(), 65, block, 65, kKind), 107000, "src is at byte 0 of a block of 16 bytes");
  EXPECT_REFUSED(aclrtMemcpy(block + 8, 65, host.data(), 60, kKind), 107000, "dst is at byte 8");
}

TEST_F(Memory, FillsBytesOfDeviceOrPinnedMemory) {
  const Block block(4, '.');
  char host[4];
  EXPECT_OK(aclrtMemset(block, 4, 0x100 + 'x', 3));
  EXPECT_OK(aclrtMemset(nullptr, 0, 0, 0));
  EXPECT_REFUSED(aclrtMemset(nullptr, 4, 0, 4), 100000, "devPtr must not be null");
  EXPECT_REFUSED(aclrtMemset(block, 3, 0, 4), 107000, "maxCount is only 3");
  EXPECT_REFUSED(aclrtMemsetAsync(host, 4, 0, 4, stream), 107000, "not live memory");
  EXPECT_EQ(block.text(), "xxx.");
}

TEST_F(Memory, PinnedCopiesAreQueuedAndPlainOnesWaitForNothing) {
  const Block device(3, '.');
  const Block source(3, 's', Block::Pinned);
  const Block result(3, '.', Block::Pinned);
  Gate gate(stream);
  EXPECT_OK(aclrtMemcpyAsync(device, 3, source, 3, ACL_MEMCPY_HOST_TO_DEVICE, stream));
  EXPECT_OK(aclrtMemsetAsync(device, 3, 'm', 1, stream));
  EXPECT_OK(aclrtMemcpyAsync(result, 3, device, 3, ACL_MEMCPY_DEVICE_TO_HOST, stream));
  EXPECT_EQ(device.text() + result.text(), "......");
  gate.open();
  EXPECT_OK(aclrtSynchronizeStream(stream));
  EXPECT_EQ(result.text(), "mss");
}

TEST_F(Memory, AQueuedCopyOfOrdinaryMemoryReturnsAfterItsTurn) {
  const Block device(3, '.');
  std::string host = "???";
  for (char fill = 'a'; fill <= 'z'; ++fill) {
    EXPECT_OK(aclrtMemsetAsync(device, 3, fill, 3, stream));
    EXPECT_OK(aclrtMemcpyAsync(host.data(), 3, device, 3, ACL_MEMCPY_DEVICE_TO_HOST, stream));
    EXPECT_EQ(host, std::string(3, fill));
  }
  EXPECT_OK(aclrtMemcpyAsync(nullptr, 0, nullptr, 0, kKind, stream));
  EXPECT_REFUSED(aclrtMemcpyAsync(host.data(), 3, "abc", 3, ACL_MEMCPY_HOST_TO_HOST, stream), 207000, "HOST_TO_HOST");
}

TEST_F(Memory, FreeingWhatQueuedWorkUsesNeitherWaitsNorCrashes) {
  constexpr size_t kMappedSize = 4 << 20;
  const Block result(1, '.');
  Gate gate(stream);
  {
    const Block early(kMappedSize, 'e');
    EXPECT_OK(aclrtMemcpyAsync(result, 1, early, 1, kKind, stream));
  }
  gate.open();
  EXPECT_OK(aclrtSynchronizeStream(stream));
  EXPECT_EQ(result.text(), "e");
}

}  // namespace
}  // namespace pullback::acl::test
