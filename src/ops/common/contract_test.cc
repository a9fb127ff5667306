// Promises that hold for every operator, tried on one with a workspace and two steps.

#include <array>
#include <thread>

#include "ops/testing/checks.h"

namespace pullback {
namespace {

const Shape kRows{2, 600, 512};
const Shape kSums{2, 512};

TEST(Contract, APlanOutlivesTheThreadCountAndServesManyThreads) {
  Random random(1);
  const Array grad_y = Array::of(DType::Float32, kRows, random.values(element_count(kRows)));
  const Array expected(DType::Float32, kSums);
  set_thread_count(1);
  modulate_backward({.grad_y = grad_y, .grad_shift = expected});
  set_thread_count(2);
  const Plan plan = plan_modulate_backward({.grad_y = floats(kRows), .grad_shift = floats(kSums)});
  set_thread_count(64);

  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const Array sums(DType::Float32, kSums);
      const Array workspace(DType::UInt8, {static_cast<int64_t>(plan.workspace_size())});
      const std::array<void*, 7> addresses{grad_y.tensor().data, {}, {}, {}, {}, {}, sums.tensor().data};
      for (int round = 0; round < 5; ++round) plan.bind(addresses).run(workspace.tensor().data);
      EXPECT_EQ(sums.values(), expected.values());
      EXPECT_TRUE(workspace.has_clean_gaps());
    });
  }
  threads = {};
  set_thread_count(0);
}

TEST(Contract, ARefusedCallWritesNothing) {
  const Array grad_y = Array::of(DType::Float32, {2, 2}, counting(4));
  const Array grad_x = Array::of(DType::Float32, {2, 2}, counting(4));
  const Tensor first_row(grad_x.tensor().data, DType::Float32, {2});
  EXPECT_REFUSAL(
      modulate_backward({.grad_y = grad_y, .grad_x = grad_x, .grad_shift = first_row}),
      "modulate_backward: grad_shift overlaps grad_x in memory but an output must share none with another tensor");
  EXPECT_EQ(grad_x.values(), counting(4));
}

TEST(Contract, EmptyTensorsMayHaveAnyOtherLengths) {
  const Tensor empty = floats({INT64_MAX, INT64_MAX, 0, INT64_MAX});
  for (const Plan& plan :
       {plan_modulate({.x = empty, .y = empty}), plan_mhc_post_backward({.grad_y = empty}),
        plan_pad({.x = empty, .pads = {1, -1}, .y = empty}), plan_strided_slice({empty, {}, empty})}) {
    EXPECT_EQ(plan.workspace_size(), 0);
    plan.run(nullptr);
  }
}

}  // namespace
}  // namespace pullback
