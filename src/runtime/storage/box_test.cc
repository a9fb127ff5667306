#include "runtime/storage/box.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <set>

#include "runtime/storage/region.h"

namespace pullback::runtime {
namespace {

constexpr std::array<int64_t, 3> kShape = {4, 3, 5};

Box random_box(std::mt19937& random) {
  Box box{.rank = 3};
  for (int axis = 0; axis < 3; ++axis) {
    const auto begin = static_cast<int32_t>(random() % kShape[axis]);
    box.sides[axis] = {begin, begin + static_cast<int32_t>(random() % (kShape[axis] - begin + 1))};
  }
  return box;
}

TEST(Box, RunsCoverExactlyItsCellsInEveryMemoryOrder) {
  std::mt19937 random(1);
  std::array<std::byte, 60> bytes{};
  std::array nesting = {0, 1, 2};
  do {
    const compiler::Layout layout(kShape, std::array<int64_t, 3>{}, nesting, 1);
    for (int trial = 0; trial < 200; ++trial) {
      const Box box = random_box(random);
      std::multiset<int64_t> visited;
      const Region region(bytes.data(), Type::U8, layout, box, -1);
      region.for_each_run([&](int64_t offset) {
        for (int64_t i = 0; i < region.run; ++i) visited.insert(region.start + offset + i - bytes.data());
      });
      ASSERT_EQ(std::ssize(visited), box.cells());
      for (int64_t cell = 0; cell < layout.cells(); ++cell) {
        ASSERT_EQ(visited.count(cell), box.contains(Box::of_cell(layout, cell)) ? 1 : 0);
      }
    }
    EXPECT_EQ(Region(bytes.data(), Type::U8, layout, Box::whole(layout), -1).run, layout.cells());
  } while (std::ranges::next_permutation(nesting).found);
}

TEST(BoxSet, NeverForgetsACellAndStaysSmall) {
  std::mt19937 random(2);
  const compiler::Layout layout(std::array<int64_t, 2>{1000, 1000}, std::array<int64_t, 2>{}, std::array{0, 1}, 1);
  BoxSet set;
  std::vector<Box> added;
  for (int trial = 0; trial < 100; ++trial) {
    set.add(added.emplace_back(Box::of_cell(layout, static_cast<int64_t>(random() % 1'000'000))));
    ASSERT_TRUE(std::ranges::all_of(added, [&](const Box& box) { return set.meets(box); }));
    ASSERT_LE(set.boxes().size(), 8);
  }
}

TEST(BoxSet, IsExactForTimeSteps) {
  const auto step = [](int32_t time) { return Box{{{{time, time + 1}, {0, 36}}}, 2}; };
  BoxSet set;
  for (int32_t time = 0; time < 500; ++time) {
    ASSERT_FALSE(set.meets(step(time)));
    set.add(step(time));
  }
  EXPECT_EQ(set.boxes().size(), 1);
}

}  // namespace
}  // namespace pullback::runtime
