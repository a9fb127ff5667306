// PULLBACK_CHECK. Each program here runs in a process of its own, with blocking launches and without, since a report
// must not depend on when the work really ran.
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "acl/tests/operator_support.h"
#include "aclnnop/aclnn_ada_layer_norm.h"
#include "aclnnop/aclnn_constant_pad_nd.h"
#include "aclnnop/aclnn_modulate.h"
#include "aclnnop/aclnn_modulate_backward.h"
#include "aclnnop/aclnn_slice.h"

namespace pullback::acl::test {
namespace {

constexpr auto kKind = ACL_MEMCPY_DEFAULT;
using Texts = std::vector<std::string>;
using Program = std::function<void()>;

// A child's failed expectations would go unseen.
void must(int status) {
  if (status == ACL_SUCCESS) return;
  std::fprintf(stderr, "%s\n", newest_message().c_str());
  std::abort();
}

[[noreturn]] void run_as_main(const Program& program) {
  std::signal(SIGSEGV, SIG_DFL);  // In place of a sanitizer's.
  must(aclInit(nullptr));
  must(aclrtSetDevice(0));
  program();
  must(aclrtResetDevice(0));
  must(aclFinalize());
  std::exit(0);
}

void expect_output(const Program& program, const std::function<bool(int)>& ending, int reports, const Texts& texts) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const Variable checking("PULLBACK_CHECK", "1");
  // An emulator adds a line of its own to a crash.
  const std::string count = "(pullback: [^\n]*\n(  [^\n]*\n)*){" + std::to_string(reports) + "}(qemu: [^\n]*\n)?";
  std::vector<testing::Matcher<const std::string&>> matchers = {testing::MatchesRegex(count)};
  for (const std::string& text : texts) matchers.emplace_back(testing::HasSubstr(text));
  for (const char* blocks : {"0", "1"}) {
    const Variable blocking("ASCEND_LAUNCH_BLOCKING", blocks);
    EXPECT_EXIT(run_as_main(program), ending, testing::AllOfArray(matchers));
  }
}

void expect_report(const Texts& texts, const Program& program, int reports = 1) {
  expect_output(program, testing::ExitedWithCode(1), reports, texts);
}

void expect_silence(const Program& program) { expect_output(program, testing::ExitedWithCode(0), 0, {}); }

class Buffer {
 public:
  explicit Buffer(size_t bytes) { must(aclrtMalloc(&data_, bytes, ACL_MEM_MALLOC_HUGE_FIRST)); }
  explicit Buffer(const std::vector<float>& values) : Buffer(values.size() * sizeof(float)) { write(values); }
  Buffer(const Buffer&) = delete;
  ~Buffer() { must(aclrtFree(data_)); }
  operator char*() const { return static_cast<char*>(data_); }

  void write(const std::vector<float>& values) const {
    must(aclrtMemcpy(data_, values.size() * sizeof(float), values.data(), values.size() * sizeof(float), kKind));
  }
  float first() const {
    float value = 0;
    must(aclrtMemcpy(&value, sizeof value, data_, sizeof value, kKind));
    return value;
  }

 private:
  void* data_ = nullptr;
};

class View {
 public:
  View(char* data, const Shape& shape = {1, 1, 2}, const Shape& strides = {}, aclDataType type = ACL_FLOAT)
      : handle_(aclCreateTensor(shape.data(), shape.size(), type, strides.empty() ? nullptr : strides.data(), 0,
                                ACL_FORMAT_ND, nullptr, 0, data)) {}
  View(const View&) = delete;
  ~View() { aclDestroyTensor(handle_); }
  operator aclTensor*() const { return handle_; }

 private:
  aclTensor* handle_;
};

template <class FirstPhase, class... Arguments>
void queue(aclrtStream stream, FirstPhase first_phase, decltype(aclnnModulate) second_phase,
           const Arguments&... arguments) {
  // One for each stream, released by a static destructor as programs do.
  static std::map<aclrtStream, Buffer> workspaces;
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  must(first_phase(arguments..., &size, &executor));
  must(second_phase(workspaces.try_emplace(stream, 1 << 20).first->second, size, executor, stream));
}

void modulate(const View& x, const View& y, aclrtStream stream = nullptr, const aclTensor* scale = nullptr) {
  queue(stream, aclnnModulateGetWorkspaceSize, aclnnModulate, x, scale, nullptr, y);
}

void synchronize(aclrtStream stream = nullptr) { must(aclrtSynchronizeStream(stream)); }

aclrtStream new_stream() {
  aclrtStream stream = nullptr;
  must(aclrtCreateStream(&stream));
  return stream;
}

struct Event {
  explicit Event(aclrtStream stream) {
    must(aclrtCreateEvent(&handle));
    must(aclrtRecordEvent(handle, stream));
  }
  Event(const Event&) = delete;
  ~Event() { aclrtDestroyEvent(handle); }
  aclrtEvent handle = nullptr;
};

const std::vector<float> kPair = {1, 2};

std::string line(int number) { return "check_test.cc:" + std::to_string(number) + "\n"; }

TEST(Check, MemoryFreedUnderQueuedWork) {
  const int first = __LINE__ + 2;
  const auto program = [] {
    auto x = std::make_unique<Buffer>(kPair);
    const Buffer y(8);
    modulate({*x}, {y});
    x.reset();
    synchronize();
  };
  expect_report({"early-free: aclrtFree frees memory that aclnnModulate reads as self (shape [1, 1, 2], ACL_FLOAT)",
                 "aclnnModulate was queued at\n    pullback::acl::test::queue /",
                 "the block of 8 bytes was allocated at", line(first), line(first + 2), line(first + 3)},
                program);
}

TEST(Check, WorkspaceFreedUnderQueuedWork) {
  expect_report({"early-free: aclrtFree frees memory that aclnnModulateBackward writes as workspace ("}, [] {
    const Shape tokens = {1, 4096, 64};
    const Buffer in(std::vector<float>(size_t{4096} * 64, 1)), out(size_t{4096} * 64 * 4), sum(256);
    const View grad_y(in, tokens), grad_x(out, tokens), grad_shift(sum, {1, 64});
    uint64_t size = 0;
    aclOpExecutor* executor = nullptr;
    must(aclnnModulateBackwardGetWorkspaceSize(grad_y, grad_y, nullptr, nullptr, grad_x, nullptr, grad_shift, &size,
                                               &executor));
    must(aclnnModulateBackward(Buffer(size), size, executor, nullptr));
    synchronize();
  });
}

TEST(Check, ResultReadBeforeSynchronisingIsReportedOnceInALoop) {
  expect_report({"unsynchronized: aclrtMemcpy reads src (4 bytes) while aclnnModulate writes the same memory as out "
                 "(shape [1, 1, 2], ACL_FLOAT)"},
                [] {
                  const Buffer x(kPair), y(8);
                  for (int round = 0; round < 5; ++round) {
                    modulate({x}, {y});
                    y.first();
                    synchronize();
                  }
                });
}

TEST(Check, InputOverwrittenAfterWaitingForTheWrongStream) {
  expect_report({"unsynchronized: aclrtMemcpy writes dst (8 bytes) while aclnnModulate reads the same memory as self"},
                [] {
                  const Buffer x(kPair), y(8);
                  aclrtStream stream = new_stream();
                  modulate({x}, {y}, stream);
                  synchronize();
                  x.first();
                  x.write(kPair);
                  synchronize(stream);
                });
}

TEST(Check, PinnedMemoryUsedUnderAQueuedCopy) {
  const auto program = [](bool downloads) {
    return [=] {
      const Buffer device(kPair);
      const Block pinned(8, 0, Block::Pinned);
      volatile char* bytes = pinned;
      must(aclrtMemcpyAsync(downloads ? +pinned : +device, 8, downloads ? +device : +pinned, 8, kKind, nullptr));
      bytes[5] = bytes[3];
      synchronize();
    };
  };
  const std::string place = line(__LINE__ - 4);
  expect_report({"host code uses byte 3 of pinned memory that aclrtMemcpyAsync writes as dst (8 bytes)", place},
                program(true));
  expect_report({"host code writes byte 5 of pinned memory that aclrtMemcpyAsync reads as src (8 bytes)", place},
                program(false));
}

TEST(Check, PinnedMemoryIsFreeOutsideACopyAndAfterIt) {
  expect_silence([] {
    constexpr size_t kHalf = 100'000;
    const Block device(kHalf, 'd');
    const Block pinned(2 * kHalf, '.', Block::Pinned);
    must(aclrtMemcpyAsync(pinned + kHalf, kHalf, device, kHalf, kKind, nullptr));
    std::memset(pinned, 'h', kHalf);
    synchronize();
    if (pinned[kHalf] != 'd') std::abort();
    for (int round = 0; round < 3; ++round) {
      must(aclrtMemcpyAsync(pinned, kHalf, device, kHalf, kKind, nullptr));
      must(launch(nullptr, [&] { must(pinned[0] - 'd'); }));
    }
    synchronize();
  });
}

TEST(Check, TwoStreamsWithoutAnEvent) {
  expect_report({"race: aclnnModulate reads self (shape [1, 1, 2], ACL_FLOAT) while aclnnModulate writes the same "
                 "memory as out (shape [1, 1, 2], ACL_FLOAT) in another stream"},
                [] {
                  const Buffer x(kPair), y(8), z(8);
                  aclrtStream other = new_stream();
                  const Event too_early(nullptr);
                  modulate({x}, {y});
                  must(aclrtStreamWaitEvent(other, too_early.handle));
                  modulate({y}, {z}, other);
                  must(aclrtSynchronizeDevice());
                });
}

TEST(Check, StreamsMayShareInputsAndInterleaveOutputs) {
  const auto program = [](size_t second_column) {
    return [=] {
      const Shape shape = {1, 3, 2};
      const Shape strides = {0, 5, 1};
      const Buffer x(std::vector<float>(6, 1)), y(60);
      modulate({x, shape}, {y, shape, strides});
      modulate({x, shape}, {y + 4 * second_column, shape, strides}, new_stream());
      must(aclrtSynchronizeDevice());
    };
  };
  expect_silence(program(2));
  expect_report({"race: aclnnModulate writes out (shape [1, 3, 2], ACL_FLOAT) while aclnnModulate writes"}, program(1));
}

TEST(Check, EveryWayOfWaitingCounts) {
  expect_silence([] {
    const std::function<void(aclrtStream)> waits[] = {
        [](aclrtStream stream) { must(aclrtSynchronizeStreamWithTimeout(stream, 100'000)); },
        [](aclrtStream stream) { must(aclrtDestroyStream(stream)); },
        [](aclrtStream) { must(aclrtSynchronizeDevice()); },
        [](aclrtStream stream) { must(aclrtSynchronizeEvent(Event(stream).handle)); },
        [](aclrtStream stream) {
          while (is_busy(stream)) std::this_thread::yield();
        },
        [](aclrtStream stream) {
          const Event event(stream);
          auto status = ACL_EVENT_RECORDED_STATUS_NOT_READY;
          while (status != ACL_EVENT_RECORDED_STATUS_COMPLETE) must(aclrtQueryEventStatus(event.handle, &status));
        },
        [](aclrtStream stream) {
          char ordinary = 0;
          must(aclrtMemcpyAsync(&ordinary, 1, Buffer(kPair), 1, kKind, stream));
        },
        [](aclrtStream stream) {
          aclrtStream middle = new_stream();
          must(aclrtStreamWaitEvent(middle, Event(stream).handle));
          must(aclrtStreamWaitEvent(nullptr, Event(middle).handle));
          synchronize();
        },
        [](aclrtStream stream) {
          std::thread([&] {
            must(aclrtSetDevice(0));
            synchronize(stream);
            must(aclrtResetDevice(0));
          }).join();
        },
        [](aclrtStream stream) {
          static std::promise<void> done;
          must(launch(stream, [] { done.set_value(); }));
          done.get_future().wait();
        }};
    for (const auto& wait : waits) {
      const Buffer x(kPair), y(8);
      aclrtStream stream = new_stream();
      modulate({x}, {y}, stream);
      wait(stream);
      if (y.first() != 1) std::abort();
    }
  });
}

TEST(Check, HostCodeDereferencesDeviceMemory) {
  const std::string place = line(__LINE__ + 3);
  const auto program = [] {
    const Buffer x(kPair);
    std::exit(static_cast<volatile char*>(x)[4]);
  };
  expect_report({"host-access: host code dereferences device memory, at byte 4 of a block of 8 bytes", place,
                 "the block of 8 bytes was allocated at"},
                program);
  expect_report({"host-access", "and freed at"}, [] {
    volatile char* stale = Buffer(kPair);
    *stale = 1;
  });
}

TEST(Check, OtherCrashesStayCrashes) {
  expect_output([] { std::raise(SIGSEGV); }, testing::KilledBySignal(SIGSEGV), 0, {});
}

TEST(Check, UseOfTheSlack) {
  expect_report({"slack: aclrtMemcpy reads src (32 bytes), which ends at byte 32 of a block of 16 bytes"}, [] {
    char host[32];
    must(aclrtMemcpy(host, 32, Buffer(16), 32, kKind));
  });
  expect_report({"slack: aclnnModulate writes out (shape [1, 1, 2], ACL_FLOAT), which ends at byte 8 of a block of 7"},
                [] {
                  const Buffer x(kPair), y(7);
                  modulate({x}, {y});
                  synchronize();
                });
}

TEST(Check, AnOperatorReadsWhatNothingWrote) {
  expect_report({"unwritten: aclnnModulate reads self (shape [1, 1, 2], ACL_FLOAT), but nothing has written byte 4"},
                [] {
                  const Buffer half(8), copy(kPair), y(8), z(8);
                  half.write({1});
                  must(aclrtMemcpy(copy, 8, half, 8, kKind));
                  modulate({copy}, {y});
                  modulate({y}, {z});
                  synchronize();
                });
}

TEST(Check, OnlyTheElementsThatAreReadNeedValues) {
  const auto slice_to = [](int64_t end) {
    return [=] {
      const Buffer cache(32), y(32);
      cache.write({1, 2, 3});
      queue(nullptr, aclnnSliceGetWorkspaceSize, aclnnSlice, View(cache, {8}), 0, 1, end, 1, View(y, {end - 1}));
      synchronize();
    };
  };
  expect_silence(slice_to(3));
  expect_report({"aclnnSlice reads self (shape [8], ACL_FLOAT), but nothing has written byte 12"}, slice_to(4));
  expect_silence([] {
    const Buffer half(16), y(16), grad_y(kPair), never_read(8), grad_x(8);
    half.write(kPair);
    float mask = -INFINITY;
    aclScalar* value = aclCreateScalar(&mask, ACL_FLOAT);
    queue(nullptr, aclnnConstantPadNdGetWorkspaceSize, aclnnConstantPadNd, View(half, {4}), IntArray({2, -2}), value,
          View(y, {4}));
    aclDestroyScalar(value);
    queue(nullptr, aclnnModulateBackwardGetWorkspaceSize, aclnnModulateBackward, View(grad_y), View(never_read),
          nullptr, View(never_read, {1, 2}), View(grad_x), nullptr, nullptr);
    synchronize();
  });
}

TEST(Check, OnlyTheFirstOperatorToMakeAnInfinityIsNamed) {
  expect_report({"non-finite: aclnnModulate turns finite inputs into infinity at [0, 70000, 1] of out (shape [1, "
                 "70001, 2], ACL_FLOAT)"},
                [] {
                  const Shape shape = {1, 70001, 2};
                  std::vector<float> values(size_t{70001} * 2, 1);
                  values.back() = 3e38F;
                  const Buffer x(values), scale(kPair), y(values), z(values);
                  modulate({x, shape}, {y, shape}, nullptr, View(scale));
                  modulate({y, shape}, {z, shape}, nullptr, View(scale));
                  synchronize();
                });
  // Bytes of 0x7B are close to the largest value of either type.
  for (const aclDataType type : {ACL_FLOAT16, ACL_BF16}) {
    expect_report({"infinity at [0, 0, 0] of out (shape [1, 1, 3], ACL_"}, [=] {
      const Block large(6, 0x7B), y(6, 0);
      const View x(large, {1, 1, 3}, {}, type);
      modulate(x, {y, {1, 1, 3}, {}, type}, nullptr, x);
      synchronize();
    });
  }
}

TEST(Check, LeaksAreGroupedByWhereTheyWereMade) {
  expect_report(
      {"leak: 3 blocks from aclrtMalloc, with 30 bytes, were never freed", "leak: 1 aclIntArray was never destroyed"},
      [] {
        void* block = nullptr;
        for (int i = 0; i < 3; ++i) must(aclrtMalloc(&block, 10, ACL_MEM_MALLOC_HUGE_FIRST));
        aclCreateIntArray(nullptr, 0);
      },
      2);
}

TEST(Check, AStreamLeaksOnlyIfItsDeviceIsNeverReset) {
  expect_silence(new_stream);
  expect_report({"leak: 1 aclrtStream was never destroyed"}, [] { new_stream(), std::exit(0); });
}

TEST(Check, ATensorInFreedMemory) {
  expect_report(
      {"misuse: aclnnModulate: self (shape [1, 1, 2], ACL_FLOAT) is in a block of 8 bytes that was already freed",
       "was allocated at", "and freed at"},
      [] {
        const View x{Buffer(kPair)};
        const Buffer y(8), workspace(1 << 20);
        const View out(y);
        uint64_t size = 0;
        aclOpExecutor* executor = nullptr;
        must(aclnnModulateGetWorkspaceSize(x, nullptr, nullptr, out, &size, &executor));
        aclnnModulate(workspace, size, executor, nullptr);
      });
}

TEST(Check, NotANumberIsToldFromInfinity) {
  expect_report({"aclnnAdaLayerNorm turns finite inputs into NaN at [0, 0, 0] of out"}, [] {
    const Buffer constant(std::vector<float>{3, 3}), y(8);
    const View x(constant);
    queue(nullptr, aclnnAdaLayerNormGetWorkspaceSize, aclnnAdaLayerNorm, x, x, x, nullptr, nullptr, 0.0, View(y));
    synchronize();
  });
}

TEST(Check, MisuseIsReportedEvenIfItsStatusIsDropped) {
  expect_report(
      {"misuse: aclrtFree: devPtr is a block of 8 bytes that was already freed (error 107000)", "and freed at"}, [] {
        char* stale = Buffer(8);
        aclrtFree(stale);
      });
  expect_silence([] {
    const Buffer x(kPair), y(8);
    uint64_t size = 0;
    aclOpExecutor* executor = nullptr;
    aclnnModulateGetWorkspaceSize(View(x), nullptr, nullptr, View(y, {2}), &size, &executor);
    aclrtFree(nullptr);
  });
}

TEST(Check, ACallAfterTearDownIsReportedButAskingForTheDeviceIsNot) {
  const auto after_tear_down = [](const Program& program) {
    return [program] {
      must(aclrtResetDevice(0));
      must(aclFinalize());
      program();
      std::exit(0);
    };
  };
  expect_report({"misuse: aclrtMalloc", "(error 107002)"}, after_tear_down([] {
                  void* memory = nullptr;
                  aclrtMalloc(&memory, 8, ACL_MEM_MALLOC_HUGE_FIRST);
                }));
  expect_silence(after_tear_down([] {
    int32_t device = 0;
    aclrtGetDevice(&device);
  }));
}

void leak() { aclCreateIntArray(nullptr, 0); }

TEST(Check, AProgramsOwnFailureKeepsItsStatus) {
  expect_output([] { leak(), std::exit(7); }, testing::ExitedWithCode(7), 1, {"leak: "});
}

TEST(Check, AForkedChildDoesNotAnswerForItsParent) {
  expect_silence([] {
    const Buffer parents(8);
    if (fork() == 0) std::exit(0);
    int status = -1;
    wait(&status);
    must(status);
  });
}

TEST(Check, KindsMayBeIgnored) {
  const Variable ignored("PULLBACK_CHECK_IGNORE", "slack,leak");
  expect_silence(leak);
}

TEST(Check, AMisspeltKindIsRefused) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const Variable checking("PULLBACK_CHECK", "1");
  const Variable ignored("PULLBACK_CHECK_IGNORE", "leaks");
  EXPECT_EXIT(std::exit(aclInit(nullptr) == ACL_ERROR_INVALID_PARAM ? 2 : 0), testing::ExitedWithCode(2),
              "has \"leaks\" but may list only misuse, ");
}

}  // namespace
}  // namespace pullback::acl::test
