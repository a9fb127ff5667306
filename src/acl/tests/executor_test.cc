// The second phase, and what may happen between the phases.
#include "acl/tests/operator_support.h"
#include "aclnnop/aclnn_modulate.h"
#include "aclnnop/aclnn_modulate_backward.h"

namespace pullback::acl::test {
namespace {

const Description kPair = {ACL_FLOAT, {1, 1, 2}};
constexpr int64_t kRoom = 1 << 20;  // More workspace than a pair can need.

// Doubles two numbers, with aclnnModulate and a scale of one.
class Executor : public OnDevice {
 protected:
  void SetUp() override {
    OnDevice::SetUp();
    tensors_.emplace(
        Descriptions{{"x", kPair}, {"y", kPair}, {"z", kPair}, {"ones", kPair}, {"workspace", {ACL_UINT8, {kRoom}}}});
    at("x").write({1, 2});
    at("ones").write({1, 1});
  }

  const TestTensor& at(const std::string& name) const { return (*tensors_)[name]; }

  aclnnStatus try_plan(const aclTensor* from, aclTensor* to) {
    uint64_t size = 0;
    return aclnnModulateGetWorkspaceSize(from, at("ones"), nullptr, to, &size, &planned_);
  }
  aclOpExecutor* plan(const aclTensor* from, aclTensor* to) {
    EXPECT_OK(try_plan(from, to));
    return planned_;
  }
  aclOpExecutor* plan() { return plan(at("x"), at("y")); }
  aclnnStatus queue(aclOpExecutor* executor) {
    return aclnnModulate(at("workspace").storage(), kRoom, executor, stream);
  }

  // A view of two floats.
  static aclTensor* view(void* storage, int64_t stride, int64_t offset, int64_t storage_count) {
    const int64_t strides[] = {0, 0, stride};
    return aclCreateTensor(kPair.shape.data(), 3, ACL_FLOAT, strides, offset, ACL_FORMAT_ND, &storage_count, 1,
                           storage);
  }

 private:
  std::optional<Tensors> tensors_;
  aclOpExecutor* planned_ = nullptr;
};

TEST_F(Executor, QueuesItsWorkInOrder) {
  Gate gate(stream);
  EXPECT_OK(queue(plan()));
  aclTensor* short_lived = view(at("z").storage(), 1, 0, 2);
  EXPECT_OK(queue(plan(at("y"), short_lived)));
  EXPECT_OK(aclDestroyTensor(short_lived));
  EXPECT_TRUE(at("y").is_untouched());
  gate.open();
  EXPECT_OK(aclrtSynchronizeStream(stream));
  EXPECT_TRUE(at("z").holds({4, 8}));
}

TEST_F(Executor, NeedsNoSynchronisingWhenLaunchesBlock) {
  const Variable blocking("ASCEND_LAUNCH_BLOCKING", "1");
  stream = new_stream();
  EXPECT_OK(queue(plan()));
  EXPECT_TRUE(at("y").holds({2, 4}));
}

TEST_F(Executor, IsSpentByAnyLaunch) {
  aclOpExecutor* executor = plan();
  EXPECT_OK(queue(executor));
  EXPECT_REFUSED(queue(executor), 161002, "aclnnModulate: executor was already launched");
  executor = plan();
  EXPECT_REFUSED(aclnnModulateBackward(nullptr, 0, executor, stream), 161002, "executor was made for aclnnModulate");
  EXPECT_REFUSED(aclDestroyAclOpExecutor(executor), 161002, "already launched");
  EXPECT_REFUSED(aclnnModulate(nullptr, 8, plan(), stream), 161001, "workspace must not be null");
  EXPECT_REFUSED(queue(nullptr), 161001, "executor must not be null");
  EXPECT_REFUSED(queue(reinterpret_cast<aclOpExecutor*>(this)), 161002, "was it left uninitialised?");
  EXPECT_OK(aclrtDestroyStream(stream));
  EXPECT_REFUSED(queue(plan()), 361001, "stream is an aclrtStream that was already destroyed");
}

TEST_F(Executor, RepeatsOnTheAddressesOfEachLaunch) {
  aclTensor* from = view(nullptr, 1, 0, 2);
  aclTensor* to = view(nullptr, 1, 0, 2);
  aclTensorList* list = aclCreateTensorList(&to, 1);
  aclOpExecutor* executor = plan(from, to);
  EXPECT_OK(aclSetAclOpExecutorRepeatable(executor));
  EXPECT_REFUSED(queue(executor), 161001, "self has elements but its data is null");

  Gate gate(stream);
  EXPECT_OK(aclSetInputTensorAddr(executor, 0, from, at("x").storage()));
  EXPECT_OK(AclSetTensorAddr(executor, 99, to, at("y").storage()));  // Modulate ignores the index.
  EXPECT_OK(queue(executor));
  EXPECT_OK(aclSetRawTensorAddr(from, at("y").storage()));
  EXPECT_OK(aclSetDynamicOutputTensorAddr(executor, 0, 0, list, at("z").storage()));
  EXPECT_OK(queue(executor));
  EXPECT_REFUSED(AclSetDynamicTensorAddr(executor, 0, 1, list, nullptr), 161002, "relativeIndex is 1");
  EXPECT_OK(aclDestroyAclOpExecutor(executor));
  gate.open();
  EXPECT_OK(aclrtSynchronizeStream(stream));
  EXPECT_TRUE(at("y").holds({2, 4}));
  EXPECT_TRUE(at("z").holds({4, 8}));
}

TEST_F(Executor, ItsOwnCallsAnswerNullWithTheInnerCode) {
  EXPECT_REFUSED(aclSetAclOpExecutorRepeatable(nullptr), 561103, "executor must not be null");
  EXPECT_REFUSED(aclDestroyAclOpExecutor(nullptr), 561103, "executor must not be null");
  EXPECT_REFUSED(aclSetTensorAddr(nullptr, 0, at("x"), nullptr), 561103, "executor must not be null");
  EXPECT_REFUSED(aclSetOutputTensorAddr(plan(), 0, nullptr, nullptr), 561103, "tensor must not be null");
  EXPECT_REFUSED(aclSetDynamicInputTensorAddr(plan(), 0, 0, nullptr, nullptr), 561103, "tensors must not be null");
}

TEST_F(Executor, NoticesWhatHappenedToItsTensors) {
  aclTensor* to = view(at("y").storage(), 1, 0, 2);
  aclOpExecutor* executor = plan(at("x"), to);
  EXPECT_OK(aclSetAclOpExecutorRepeatable(executor));
  float host[2];
  const Block pinned(8, 0, Block::Pinned);
  const Block small(1, 0);
  const std::pair<void*, std::string> moves[] = {
      {host, "is host memory and did not come from aclrtMalloc"},
      {pinned, "out (shape [1, 1, 2], ACL_FLOAT) is in memory from aclrtMallocHost"},
      {small + 60, "spans bytes 60 to 68 of a block of 1 bytes"},
      {at("ones").storage(), "scaleOptional"}};
  for (const auto& [address, text] : moves) {
    EXPECT_OK(aclSetRawTensorAddr(to, address));
    EXPECT_REFUSED(queue(executor), 161002, text);
  }
  EXPECT_OK(aclInitTensor(to, nullptr, 0, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, nullptr, 0, at("y").storage()));
  EXPECT_REFUSED(queue(executor), 161002, "out was given another layout");
  EXPECT_OK(aclDestroyTensor(to));
  EXPECT_REFUSED(queue(executor), 161002, "out is an aclTensor that was already destroyed");
  EXPECT_FALSE(is_busy(stream));
  EXPECT_TRUE(at("y").is_untouched());
}

TEST_F(Executor, ViewsAreBoundByTheirBlockAndOnlyStridedOnesByStorageDims) {
  const TestTensor four({ACL_FLOAT, {4}});
  four.write({1, 2, 3, 4});
  const auto doubles_to = [&](aclTensor* from, const Values& expected) {
    EXPECT_OK(queue(plan(from, at("y"))));
    EXPECT_OK(aclrtSynchronizeStream(stream));
    return at("y").holds(expected);
  };
  EXPECT_TRUE(doubles_to(view(four.storage(), 1, 2, 2), {6, 8}));
  EXPECT_TRUE(doubles_to(view(four.storage(), 0, 1, 2), {4, 4}));
  EXPECT_TRUE(doubles_to(view(four.storage(), -3, 3, 4), {8, 2}));
  EXPECT_REFUSED(try_plan(view(four.storage(), 2, 0, 2), at("y")), 561103, "self spans elements 0 to 2");
  EXPECT_REFUSED(try_plan(view(four.storage(), 1, -1, 2), at("y")), 161002, "spans bytes -4 to 4 of a block of 16");
  EXPECT_REFUSED(try_plan(at("x"), view(four.storage(), 1, INT64_MAX / 2, 2)), 161002, "out has shape [1, 1, 2]");
  EXPECT_REFUSED(try_plan(at("x"), view(four.storage(), 0, 0, 2)), 161002, "out");
}

TEST_F(Executor, WantsTheWholeWorkspaceInDeviceMemory) {
  // A long sum is split into blocks, whose partial results need somewhere to go.
  const Description tokens = {ACL_FLOAT, {1, 4096, 64}};
  const Description features = {ACL_FLOAT, {1, 64}};
  const Tensors t({{"grad_y", tokens}, {"grad_x", tokens}, {"grad_shift", features}});
  t["grad_y"].write(Values(count_of(tokens.shape), 1));
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  ASSERT_OK(aclnnModulateBackwardGetWorkspaceSize(t("grad_y"), t("grad_y"), nullptr, nullptr, t("grad_x"), nullptr,
                                                  t("grad_shift"), &size, &executor));
  ASSERT_GT(size, 64);
  EXPECT_OK(aclSetAclOpExecutorRepeatable(executor));
  const Block workspace(size, 0);
  const Block small(1, 0);
  std::string host(size, 0);
  EXPECT_REFUSED(aclnnModulateBackward(nullptr, 0, executor, stream), 161002, "workspaceSize is 0 but the first phase");
  EXPECT_REFUSED(aclnnModulateBackward(workspace, size - 1, executor, stream), 161002,
                 "asked for " + std::to_string(size));
  EXPECT_REFUSED(aclnnModulateBackward(small, size, executor, stream), 161002,
                 "workspace is at byte 0 of a block of 1");
  EXPECT_REFUSED(aclnnModulateBackward(host.data(), size, executor, stream), 161002, "did not come from aclrtMalloc");
  EXPECT_REFUSED(aclnnModulateBackward(t["grad_x"].storage(), size, executor, stream), 161002,
                 "workspace overlaps grad_input");
  EXPECT_OK(aclnnModulateBackward(workspace, size, executor, stream));
  EXPECT_OK(aclrtSynchronizeStream(stream));
  EXPECT_TRUE(t["grad_shift"].holds(Values(64, 4096)));
}

}  // namespace
}  // namespace pullback::acl::test
