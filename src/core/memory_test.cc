#include "core/memory.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "pullback/error.h"

namespace pullback {
namespace {

TEST(Memory, IsZeroedAlignedAndWritable) {
  for (const size_t bytes : {1, 100, (2 << 20) - 1, 2 << 20, (4 << 20) + 1}) {
    // The second block is likely to reuse what the first one dirtied.
    for (int round = 0; round < 2; ++round) {
      const Memory memory(bytes);
      EXPECT_EQ(memory.size(), bytes);
      EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.data()) % 64, 0);
      EXPECT_EQ(std::count(memory.data(), memory.data() + bytes, std::byte{0}), bytes);
      std::fill_n(memory.data(), bytes, std::byte{1});
    }
  }
}

TEST(Memory, MayBeEmptyAndMayMove) {
  EXPECT_EQ(Memory(0).data(), nullptr);
  Memory target;
  EXPECT_EQ(target.size(), 0);
  Memory source(3 << 20);
  const std::byte* data = source.data();
  target = std::move(source);
  EXPECT_EQ(target.data(), data);
  EXPECT_EQ(target.size(), 3 << 20);
}

TEST(Memory, SparseBlocksCostOnlyWhatIsTouched) {
  const Memory memory(size_t{64} << 30, Memory::Use::Sparse);
  memory.data()[0] = std::byte{1};
  EXPECT_EQ(memory.data()[memory.size() - 1], std::byte{0});
}

TEST(Memory, SaysWhatItCouldNotAllocate) {
  try {
    const Memory memory(SIZE_MAX);
    FAIL() << "allocated";
  } catch (const OutOfMemory& error) {
    EXPECT_STREQ(error.what(), "cannot allocate 18446744073709551615 bytes");
  }
}

}  // namespace
}  // namespace pullback
