#include "core/parallel.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <latch>
#include <stdexcept>
#include <thread>
#include <vector>

#include "core/testing.h"
#include "pullback/threads.h"

namespace pullback {
namespace {

int64_t sum_in_parallel(int64_t chunks) {
  std::atomic<int64_t> sum = 0;
  parallel_for(chunks, 2, [&](int64_t chunk, int /*worker*/) { sum += chunk; });
  return sum;
}

TEST(ParallelFor, RunsEachChunkOnceAndNeverSharesAWorker) {
  for (const int workers : {1, 2, 5}) {
    for (const int64_t chunks : {0, 1, 3, 1000}) {
      std::vector<int> visits(chunks);
      std::vector<std::atomic<bool>> is_busy(workers);
      parallel_for(chunks, workers, [&](int64_t chunk, int worker) {
        EXPECT_FALSE(is_busy.at(worker).exchange(true));
        ++visits.at(chunk);
        is_busy[worker] = false;
      });
      EXPECT_THAT(visits, ::testing::Each(1));
    }
  }
}

TEST(ParallelFor, UsesSeveralThreads) {
  std::latch both(2);
  std::thread::id threads[2];
  parallel_for(2, 2, [&](int64_t chunk, int /*worker*/) {
    threads[chunk] = std::this_thread::get_id();
    both.arrive_and_wait();
  });
  EXPECT_NE(threads[0], threads[1]);
}

TEST(ParallelFor, RethrowsAndStaysUsable) {
  for (const int workers : {1, 3}) {
    const auto failing = [](int64_t chunk, int /*worker*/) {
      if (chunk == 77) throw InvalidArgument("chunk 77");
    };
    EXPECT_REFUSAL(parallel_for(100, workers, failing), "chunk 77");
    EXPECT_EQ(sum_in_parallel(100), 4950);
  }
}

TEST(ParallelFor, Nests) {
  std::atomic<int64_t> total = 0;
  parallel_for(4, 2, [&](int64_t /*chunk*/, int /*worker*/) { total += sum_in_parallel(100); });
  EXPECT_EQ(total, 4 * 4950);
}

TEST(ParallelFor, WorksInAForkedChild) {
  ASSERT_EQ(sum_in_parallel(100), 4950);
  GTEST_FLAG_SET(death_test_style, "fast");
  const auto child = [] {
    alarm(60);  // Turns a deadlock into a failure.
    std::_Exit(sum_in_parallel(100) == 4950 ? 0 : 1);
  };
  EXPECT_EXIT(child(), ::testing::ExitedWithCode(0), "");
}

// The variable is read once, so each value needs a process of its own.
void expect_from_environment(const char* value, const char* expected) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto child = [=] {
    setenv("PULLBACK_THREADS", value, 1);
    std::fputs(refusal([] { std::fprintf(stderr, "%d threads", thread_count()); }).c_str(), stderr);
    std::_Exit(0);
  };
  EXPECT_EXIT(child(), ::testing::ExitedWithCode(0), ::testing::HasSubstr(expected));
}

TEST(ThreadCount, ComesFromTheEnvironment) {
  expect_from_environment("37", "37 threads");
  expect_from_environment("", " threads");
  expect_from_environment("0", "PULLBACK_THREADS is \"0\" but must be a whole number from 1 to 1024");
  expect_from_environment("2x", "PULLBACK_THREADS is \"2x\" but must be a whole number from 1 to 1024");
}

TEST(ThreadCount, CanBeSetAndReset) {
  const int usual = thread_count();
  set_thread_count(usual + 1);
  EXPECT_EQ(thread_count(), usual + 1);
  EXPECT_REFUSAL(set_thread_count(-1),
                 "set_thread_count: count is -1 but must be from 1 to 1024, or 0 for the default");
  set_thread_count(0);
  EXPECT_EQ(thread_count(), usual);
}

TEST(ThreadCount, GivesWayToAScope) {
  const int usual = thread_count();
  {
    const ThreadCountScope scope(usual + 2);
    EXPECT_EQ(threads_here(), usual + 2);
    std::thread([&] { EXPECT_EQ(threads_here(), usual); }).join();
  }
  EXPECT_EQ(threads_here(), usual);
}

}  // namespace
}  // namespace pullback
