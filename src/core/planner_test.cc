#include "core/planner.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <set>

#include "core/testing.h"

namespace pullback {
namespace {

using ::testing::HasSubstr;

// An operator that copies one float by way of its workspace.
Plan plan_copy(const Tensor& x, const Tensor& y, const Spelling& spelling = {}) {
  Planner planner("copy", spelling);
  planner.input("x", x);
  planner.input("unused", std::nullopt);
  planner.output("y", y);
  const auto work = [](Addresses addresses, std::byte* workspace) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(workspace) % 64, 0);
    std::memcpy(addresses[2], std::memcpy(workspace, addresses[0], sizeof(float)), sizeof(float));
  };
  return planner.finish(work, sizeof(float));
}

const Tensor kLayout(nullptr, DType::Float32, {1});

TEST(Plan, RunsOnTheAddressesItWasBoundTo) {
  float x[] = {1, 2};
  float y[] = {0, 0};
  const Plan plan = plan_copy({x, {1}}, {y, {1}});
  const Plan other = plan.bind(std::array<void*, 3>{x + 1, nullptr, y + 1});
  other.run();
  EXPECT_THAT(y, ::testing::ElementsAre(0, 2));
  std::vector<std::byte> workspace(plan.workspace_size() + 1);
  plan.run(workspace.data() + 1);
  EXPECT_THAT(y, ::testing::ElementsAre(1, 2));
}

TEST(Plan, NeedsNoAddressesForAbsentTensorsAtTheEnd) {
  const Spelling spelling;
  Planner planner("grown", spelling);
  planner.output("y", kLayout);
  planner.input("added", std::optional<Tensor>());
  float y = 0;
  const auto work = [](Addresses addresses, std::byte* /*workspace*/) {
    *static_cast<float*>(addresses[0]) = static_cast<float>(addresses.size());
  };
  planner.finish(work).bind(std::array<void*, 1>{&y}).run();
  EXPECT_EQ(y, 2);
}

TEST(Plan, ChecksNewAddressesUnderTheUsersNames) {
  const Plan plan = plan_copy(kLayout, kLayout, {std::string("mine"), {{"y", std::string("out")}}});
  float x[2] = {};
  const auto bind = [&](void* from, void* to) { return plan.bind(std::array<void*, 3>{from, nullptr, to}); };
  EXPECT_REFUSAL(plan.run(),
                 "mine: x has shape [1] but no data; give it an address, or bind the plan before running it");
  EXPECT_REFUSAL(plan.bind({}), "mine: bind was given 0 addresses but needs 3, for x, unused, out");
  EXPECT_REFUSAL(bind(x, nullptr), "mine: out has shape [1] but its address is null");
  EXPECT_REFUSAL(bind(x, x), "mine: out overlaps x in memory but an output must share none with another tensor");
  EXPECT_THAT(refusal([&] { bind(reinterpret_cast<char*>(x) + 2, x); }),
              HasSubstr("but float32 needs a multiple of 4"));
  EXPECT_REFUSAL(bind(x, x + 1).run(nullptr), "mine: workspace is null but must have 68 bytes");
}

TEST(Planner, RefusesBadLayouts) {
  const auto message = [](const Shape& shape, const Shape& strides) {
    return refusal([&] { plan_copy(kLayout, {nullptr, DType::Float32, shape, strides}); });
  };
  EXPECT_EQ(message({2, -1}, {}), "copy: y has shape [2, -1] but no length may be negative");
  EXPECT_EQ(message({2, 3}, {1}), "copy: y has shape [2, 3] and strides [1] but needs one stride for each axis");
  EXPECT_EQ(message({2, 3}, {2, 1}),
            "copy: y has shape [2, 3] and strides [2, 1], so its elements overlap; each element of an output needs "
            "memory of its own");
  EXPECT_THAT(message({INT64_MAX, INT64_MAX}, {}), HasSubstr("more than the 2^48 bytes that a tensor may hold"));
  for (const int64_t stride : {INT64_MIN, INT64_MAX, int64_t{1} << 45}) {
    EXPECT_THAT(message({2, 2}, {stride, stride}), HasSubstr("more than the 2^48 bytes that a tensor may span"));
  }
  EXPECT_EQ(message(Shape(128, 1), {}), "(accepted)");
  EXPECT_EQ(message(Shape(1'000'000, 1), {}), "copy: y has 1000000 axes but may have 128 at most");
  EXPECT_EQ(message({INT64_MAX, 0, INT64_MAX}, {}), "(accepted)");
  EXPECT_EQ(message({1, 2}, {INT64_MIN, 1}), "(accepted)");

  const float constant = 0;
  EXPECT_REFUSAL(plan_copy(kLayout, {&constant, {1}}), "copy: y is read-only but an output must be writable");
  EXPECT_REFUSAL(plan_copy({nullptr, static_cast<DType>(99), {1}}, kLayout),
                 "copy: x's dtype is 99 but must be from 0 to 19");
}

// Each byte of each element, as often as it is used.
std::multiset<const char*> bytes_of(const Tensor& tensor) {
  const auto size = static_cast<int64_t>(size_of(tensor.dtype));
  std::multiset<const char*> bytes;
  for (int64_t byte = 0; byte < size; ++byte) bytes.insert(static_cast<const char*>(tensor.data) + byte);
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    for (const char* byte : std::multiset(bytes)) {
      for (int64_t i = 1; i < tensor.shape[axis]; ++i) bytes.insert(byte + i * tensor.strides[axis] * size);
    }
  }
  return bytes;
}

TEST(Planner, RefusesExactlyTheViewsThatOverlap) {
  std::mt19937 engine(1);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(engine() % end); };
  std::vector<int32_t> memory(1000);
  const auto random_view = [&] {
    Tensor view(&memory[480 + below(40)], below(2) == 0 ? DType::Int16 : DType::Int32, {});
    for (int64_t axis = below(4); axis > 0; --axis) {
      view.shape.push_back(1 + below(5));
      view.strides.push_back(below(41) - 20);
    }
    return view;
  };
  int accepted = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const Tensor x = random_view();
    const Tensor y = random_view();
    const std::multiset<const char*> read = bytes_of(x);
    const std::multiset<const char*> written = bytes_of(y);
    const bool is_apart =
        std::ranges::all_of(written, [&](auto byte) { return written.count(byte) + read.count(byte) == 1; });
    ASSERT_THAT(refusal([&] { plan_copy(x, y); }), HasSubstr(is_apart ? "(accepted)" : "overlap")) << trial;
    accepted += is_apart ? 1 : 0;
  }
  EXPECT_GT(accepted, 1000);
  EXPECT_LT(accepted, 4000);
}

// These strides have distinct subset sums, but no search of bounded length can tell.
TEST(Planner, GivesUpOnContrivedStrides) {
  Shape strides;
  for (int axis = 0; axis < 30; ++axis) strides.push_back((int64_t{1} << 32) + (int64_t{1} << axis));
  EXPECT_THAT(refusal([&] { plan_copy(kLayout, {nullptr, DType::Float32, Shape(30, 2), strides}); }),
              HasSubstr("may overlap"));
}

}  // namespace
}  // namespace pullback
