// The checker's sets of bytes, against a flag for each byte.
#include "acl/check/footprint.h"

#include <gtest/gtest.h>

#include <bitset>
#include <random>

#include "acl/check/written.h"

namespace pullback::acl {
namespace {

constexpr size_t kRoom = 512;
using Bytes = std::bitset<kRoom>;

class Footprints : public testing::Test {
 protected:
  int64_t between(int64_t lowest, int64_t highest) { return std::uniform_int_distribution(lowest, highest)(random_); }

  std::pair<Footprint, Bytes> draw() {
    const int64_t first = between(200, 230);
    const int64_t size = between(0, 9) == 0 ? between(1, 90) : between(1, 4);
    const Footprint::Axis outer = {between(1, 4), between(-50, 50)};
    const Footprint::Axis inner = {between(1, 5), between(-9, 9)};
    Bytes bytes;
    for (int64_t i = 0; i < outer.count; ++i) {
      for (int64_t j = 0; j < inner.count; ++j) {
        for (int64_t k = 0; k < size; ++k) bytes.set(first + i * outer.step + j * inner.step + k);
      }
    }
    return {Footprint(first, size, {outer, inner}), bytes};
  }

 private:
  std::minstd_rand random_;
};

TEST_F(Footprints, HoldTheirBytesAndKnowWhenTheyMeet) {
  for (int round = 0; round < 5000; ++round) {
    const auto [first, first_bytes] = draw();
    const auto [second, second_bytes] = draw();
    Bytes visited;
    first.all_runs([&](size_t begin, size_t end) {
      for (size_t at = begin; at < end; ++at) visited.set(at);
      return true;
    });
    ASSERT_EQ(visited, first_bytes);
    ASSERT_TRUE(visited[first.begin()] && visited[first.end() - 1] && (visited >> first.end()).none());
    ASSERT_EQ(first.overlaps(second), (first_bytes & second_bytes).any());
  }
}

TEST_F(Footprints, WrittenBytesFollowWritesAndCopies) {
  constexpr size_t kSize = 300;
  const Bytes slack = ~Bytes() << kSize;
  WrittenBytes written(kSize);
  Bytes model = slack;
  for (int round = 0; round < 20000; ++round) {
    if (const int64_t action = between(0, 9); action < 2) {
      const size_t to = between(0, 250), from = between(0, 250), count = between(1, 150);
      const Bytes before = model;
      written.copy(to, written, from, count);
      for (size_t i = 0; i < count; ++i) model[to + i] = before[from + i];
    } else {
      const auto [footprint, bytes] = action == 2 ? std::pair(Footprint(0, kRoom), ~Bytes()) : draw();
      const bool is_written = between(0, 2) > 0;
      written.set(footprint, is_written);
      model = is_written ? model | bytes : model & ~bytes;
    }
    model |= slack;
    const auto [read, bytes] = draw();
    const auto found = written.find_unwritten(read);
    ASSERT_EQ(found.has_value(), (bytes & ~model).any());
    ASSERT_TRUE(!found || (bytes[*found] && !model[*found]));
  }
}

}  // namespace
}  // namespace pullback::acl
