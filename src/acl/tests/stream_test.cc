// Streams and events. Gates hold the streams still, so nothing here depends on how fast a thread runs.
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <stdexcept>
#include <thread>
#include <vector>

#include "acl/tests/support.h"

namespace pullback::acl::test {
namespace {

using Stream = OnDevice;
using Event = OnDevice;

aclrtEvent new_event() {
  aclrtEvent event = nullptr;
  EXPECT_OK(aclrtCreateEvent(&event));
  return event;
}

bool is_pending(aclrtEvent event) {
  aclrtEventRecordedStatus status = ACL_EVENT_RECORDED_STATUS_NOT_READY;
  EXPECT_OK(aclrtQueryEventStatus(event, &status));
  return status != ACL_EVENT_RECORDED_STATUS_COMPLETE;
}

void throw_up() { throw std::runtime_error("out of luck"); }

TEST_F(Stream, RunsLaterAndInOrder) {
  std::vector<int> order;
  Gate gate(stream);
  for (int i = 0; i < 100; ++i) EXPECT_OK(launch(stream, [&order, i] { order.push_back(i); }));
  EXPECT_TRUE(is_busy(stream));
  EXPECT_REFUSED(aclrtSynchronizeStreamWithTimeout(stream, 1), 507046, "still busy after 1 ms");
  EXPECT_TRUE(order.empty());
  gate.open();
  EXPECT_OK(aclrtSynchronizeStreamWithTimeout(stream, -1));
  EXPECT_FALSE(is_busy(stream));
  std::vector<int> expected(100);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(order, expected);
}

TEST_F(Stream, NoneWaitsForAnotherNotEvenTheDefault) {
  aclrtStream other = nullptr;
  EXPECT_OK(aclrtCreateStreamWithConfig(&other, 0, ACL_STREAM_FAST_LAUNCH));
  const Gate gate(stream);
  for (aclrtStream open : {other, aclrtStream{}}) {
    bool ran = false;
    EXPECT_OK(launch(open, [&] { ran = true; }));
    EXPECT_OK(aclrtSynchronizeStream(open));
    EXPECT_TRUE(ran);
  }
  EXPECT_TRUE(is_busy(stream));
}

TEST_F(Stream, BlockingLaunchesRunOnTheCallersThread) {
  const Variable blocking("ASCEND_LAUNCH_BLOCKING", "1");
  aclrtStream synchronous = new_stream();
  std::thread::id runner;
  EXPECT_OK(launch(synchronous, [&] { runner = std::this_thread::get_id(); }));
  EXPECT_EQ(runner, std::this_thread::get_id());
  EXPECT_OK(launch(synchronous, throw_up));
  EXPECT_REFUSED(aclrtSynchronizeStream(synchronous), 507000, "out of luck");
}

// Far more tasks than a queue holds.
TEST_F(Stream, EveryWayOfWaitingSeesTheWorkDone) {
  const std::function<int(aclrtStream)> waits[] = {
      aclrtDestroyStream, [](aclrtStream) { return aclrtSynchronizeDevice(); },
      [](aclrtStream) { return aclnnFinalize(); }, [](aclrtStream) { return aclrtResetDevice(0); }};
  for (const auto& wait : waits) {
    aclrtStream busy = new_stream();
    int done = 0;
    for (int i = 0; i < 20000; ++i) ASSERT_OK(launch(busy, [&] { ++done; }));
    EXPECT_OK(wait(busy));
    EXPECT_EQ(done, 20000);
  }
}

TEST_F(Stream, ForcedDestructionDropsWhatHasNotStarted) {
  const Block block(1, '.');
  aclrtEvent event = new_event();
  Gate gate(stream);
  EXPECT_OK(aclrtMemsetAsync(block, 1, 'x', 1, stream));
  EXPECT_OK(aclrtRecordEvent(event, stream));
  std::thread opener([&] {
    EXPECT_OK(aclrtSetDevice(0));
    aclrtStreamStatus status = ACL_STREAM_STATUS_RESERVED;
    while (aclrtStreamQuery(stream, &status) == ACL_SUCCESS) std::this_thread::yield();
    gate.open();
  });
  EXPECT_OK(aclrtDestroyStreamForce(stream));
  opener.join();
  EXPECT_EQ(block.text(), ".");
  EXPECT_FALSE(is_pending(event));
}

TEST_F(Stream, AFailureIsReportedOnceAndLaterWorkRuns) {
  const Block block(1, '.');
  EXPECT_OK(launch(stream, throw_up));
  EXPECT_OK(aclrtMemsetAsync(block, 1, 'x', 1, stream));
  EXPECT_REFUSED(aclrtSynchronizeStream(stream), 507000, "work queued by aclrtLaunchHostFunc failed: out of luck");
  EXPECT_OK(aclrtSynchronizeStream(stream));
  EXPECT_EQ(block.text(), "x");
}

TEST_F(Stream, MayStopOnFailure) {
  const Block block(1, '.');
  EXPECT_REFUSED(aclrtSetStreamFailureMode(stream, 2), 100000, "mode is 2");
  EXPECT_OK(aclrtSetStreamFailureMode(stream, ACL_STOP_ON_FAILURE));
  Gate gate(stream);
  EXPECT_OK(launch(stream, throw_up));
  EXPECT_OK(aclrtMemsetAsync(block, 1, 'x', 1, stream));
  gate.open();
  EXPECT_REFUSED(aclrtSynchronizeDevice(), 507000, "out of luck");
  EXPECT_REFUSED(aclrtMemsetAsync(block, 1, 'y', 1, stream), 507000, "stream has stopped");
  EXPECT_EQ(block.text(), ".");
}

TEST_F(Stream, AHostFunctionCannotWaitForItself) {
  int status = ACL_SUCCESS;
  EXPECT_OK(launch(stream, [&] {
    aclrtSetDevice(0);
    status = aclrtSynchronizeStream(stream);
  }));
  EXPECT_OK(aclrtSynchronizeStream(stream));
  EXPECT_EQ(status, ACL_ERROR_RT_FEATURE_NOT_SUPPORT);
}

TEST_F(Stream, BadHandlesAreNamed) {
  int local = 0;
  EXPECT_REFUSED(aclrtDestroyStream(nullptr), 100000, "stream must not be null");
  EXPECT_REFUSED(aclrtLaunchHostFunc(stream, nullptr, nullptr), 100000, "fn must not be null");
  EXPECT_REFUSED(aclrtSynchronizeStreamWithTimeout(stream, -2), 107000, "timeout is -2");
  EXPECT_REFUSED(aclrtSynchronizeStream(&local), 107017, "which is not an aclrtStream");
  EXPECT_REFUSED(aclrtSynchronizeStream(new_event()), 107017, "stream is an aclrtEvent but must be an aclrtStream");
  EXPECT_OK(aclrtDestroyStream(stream));
  EXPECT_NE(new_stream(), stream);
  EXPECT_REFUSED(aclrtDestroyStream(stream), 107017, "already destroyed");
}

TEST_F(Stream, ThreadsShareOneAndKeepTheirOwnOrder) {
  constexpr int kRounds = 500;
  int total = 0;  // Needs no lock, since one stream runs every increment.
  const auto work = [&] {
    EXPECT_OK(aclrtSetDevice(0));
    aclrtStream own = new_stream();
    aclrtEvent event = new_event();
    const Block block(1, 0);
    for (int round = 0; round < kRounds; ++round) {
      char seen = 0;
      EXPECT_OK(launch(stream, [&] { ++total; }));
      EXPECT_OK(aclrtMemsetAsync(block, 1, round % 100, 1, stream));
      EXPECT_OK(aclrtRecordEvent(event, stream));
      EXPECT_OK(aclrtStreamWaitEvent(own, event));
      EXPECT_OK(aclrtMemcpyAsync(&seen, 1, block, 1, ACL_MEMCPY_DEVICE_TO_HOST, round % 2 == 0 ? own : stream));
      ASSERT_EQ(seen, round % 100);
    }
  };
  std::thread threads[] = {std::thread(work), std::thread(work), std::thread(work), std::thread(work)};
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(total, 4 * kRounds);
}

// A user's static object, destroyed after the runtime's own exit handler has run.
struct LateUser {
  ~LateUser() {
    const int status = launch(nullptr, [] { std::fputs("late work ran", stderr); });
    if (status != ACL_SUCCESS || aclrtResetDevice(0) != ACL_SUCCESS) std::abort();
  }
};

[[noreturn]] void exit_with_leaks_and_queued_work() {
  static const LateUser late_user;
  constexpr size_t kBytes = 16 << 20;
  void* leaked = nullptr;
  aclInit(nullptr);
  aclrtSetDevice(0);
  aclrtMalloc(&leaked, kBytes, ACL_MEM_MALLOC_HUGE_FIRST);
  for (int i = 0; i < 10; ++i) aclrtMemsetAsync(leaked, kBytes, i, kBytes, nullptr);
  launch(nullptr, [] { std::fputs("queued work ran, ", stderr); });
  std::exit(3);
}

TEST(Exit, FinishesQueuedWorkAndServesStaticDestructors) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_leaks_and_queued_work(), testing::ExitedWithCode(3), "queued work ran, late work ran");
}

TEST_F(Event, OrdersOneStreamAfterAnother) {
  aclrtStream follower = new_stream();
  aclrtEvent event = new_event();
  std::string order;
  Gate gate(stream);
  EXPECT_OK(launch(stream, [&] { order += "first "; }));
  EXPECT_OK(aclrtRecordEvent(event, stream));
  EXPECT_OK(aclrtStreamWaitEvent(follower, event));
  EXPECT_OK(launch(follower, [&] { order += "second"; }));
  EXPECT_TRUE(is_pending(event));

  // The wait holds on to the record that it saw.
  EXPECT_OK(aclrtRecordEvent(event, nullptr));
  EXPECT_OK(aclrtSynchronizeEvent(event));
  EXPECT_OK(aclrtDestroyEvent(event));
  EXPECT_EQ(aclrtSynchronizeStreamWithTimeout(follower, 10), ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
  gate.open();
  EXPECT_OK(aclrtSynchronizeStream(follower));
  EXPECT_EQ(order, "first second");
}

TEST_F(Event, CoversOnlyTheWorkBeforeIt) {
  aclrtEvent event = nullptr;
  EXPECT_OK(aclrtCreateEventWithFlag(&event, ACL_EVENT_SYNC));
  bool ran = false;
  EXPECT_OK(launch(stream, [&] { ran = true; }));
  EXPECT_OK(aclrtRecordEvent(event, stream));
  const Gate gate(stream);
  EXPECT_OK(aclrtSynchronizeEvent(event));
  EXPECT_TRUE(ran);
  EXPECT_TRUE(is_busy(stream));
}

TEST_F(Event, WithoutARecordHoldsNothingUp) {
  aclrtEvent event = nullptr;
  EXPECT_OK(aclrtCreateEventExWithFlag(&event, ACL_EVENT_TIME_LINE));
  EXPECT_FALSE(is_pending(event));
  EXPECT_OK(aclrtSynchronizeEvent(event));
  const Gate gate(stream);
  EXPECT_OK(aclrtRecordEvent(event, stream));
  EXPECT_OK(aclrtResetEvent(event, stream));
  EXPECT_OK(aclrtStreamWaitEvent(nullptr, event));
  EXPECT_OK(aclrtSynchronizeStream(nullptr));
  EXPECT_OK(aclrtDestroyEvent(event));
  EXPECT_REFUSED(aclrtRecordEvent(event, stream), 107017, "event is an aclrtEvent that was already destroyed");
}

TEST_F(Event, MeasuresTheTimeBetweenRecords) {
  aclrtEvent before = new_event();
  aclrtEvent after = new_event();
  float forward = 0;
  float backward = 0;
  EXPECT_REFUSED(aclrtEventElapsedTime(nullptr, before, after), 100000, "ms must not be null");
  EXPECT_REFUSED(aclrtEventElapsedTime(&forward, before, nullptr), 100000, "endEvent must not be null");
  EXPECT_REFUSED(aclrtEventElapsedTime(&forward, before, after), 507000, "startEvent was never recorded");
  Gate gate(stream);
  EXPECT_OK(aclrtRecordEvent(before, stream));
  EXPECT_OK(launch(stream, [] { std::this_thread::sleep_for(std::chrono::milliseconds(2)); }));
  EXPECT_OK(aclrtRecordEvent(after, stream));
  EXPECT_REFUSED(aclrtEventElapsedTime(&forward, before, after), 107006, "has not reached startEvent");
  gate.open();
  EXPECT_OK(aclrtSynchronizeStream(stream));
  EXPECT_OK(aclrtEventElapsedTime(&forward, before, after));
  EXPECT_OK(aclrtEventElapsedTime(&backward, after, before));
  EXPECT_GE(forward, 2);  // A sleep is never short, however loaded the machine is.
  EXPECT_EQ(backward, -forward);
}

}  // namespace
}  // namespace pullback::acl::test
