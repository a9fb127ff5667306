#include <set>
#include <thread>

#include "tests/fixture.h"

namespace pullback::simulator {
namespace {

constexpr const char* kSpinUntilSet =
    "again: ld.volatile.u32 %r0, [%b]; setp.eq.u32 %p0, %r0, 0; @%p0 bra again; st.global.u32 [%own], %r0;";

// Each launch appends a decimal digit to one cell, which so records what ran and in which order.
class Streams : public Simulator {
 protected:
  void SetUp() override {
    Simulator::SetUp();
    cell = zeros(1);
    appender = compile("ld.global.u32 %r0, [%a]; cvt.u32.u64 %r1, %b; mad.lo.u32 %r0, %r0, 10, %r1; st.u32 [%a], %r0;");
  }

  void append(int digit, CUstream stream = {}) const { EXPECT_CUDA(launch(appender, 1, 1, cell, digit, stream)); }

  uint32_t take_digits() const {
    const uint32_t digits = word_at(cell);
    EXPECT_CUDA(cuMemsetD8_v2(cell, 0, 4));
    EXPECT_CUDA(cuStreamSynchronize({}));
    return digits;
  }

  static CUstream new_stream(unsigned flags) {
    CUstream stream{};
    EXPECT_CUDA(cuStreamCreate(&stream, flags));
    return stream;
  }

  static CUevent record(CUstream stream, unsigned flags = 0) {
    CUevent event{};
    EXPECT_CUDA(cuEventCreate(&event, flags));
    EXPECT_CUDA(cuEventRecord(event, stream));
    return event;
  }

  static std::pair<uint32_t*, CUdeviceptr> mapped_word() {
    void* pointer = nullptr;
    CUdeviceptr address = 0;
    EXPECT_CUDA(cuMemHostAlloc(&pointer, 4, CU_MEMHOSTALLOC_DEVICEMAP));
    EXPECT_CUDA(cuMemHostGetDevicePointer_v2(&address, pointer, 0));
    *static_cast<uint32_t*>(pointer) = 0;
    return {static_cast<uint32_t*>(pointer), address};
  }

  CUdeviceptr cell = 0;
  CUfunction appender{};
};

TEST_F(Streams, NothingRunsBeforeAWait) {
  const Growth kernels("kernels_run");
  const Growth waits("waits");
  uint32_t seen = 0;
  append(1);
  append(2);
  EXPECT_CUDA(cuMemcpyDtoHAsync_v2(&seen, cell, 4, {}));
  EXPECT_EQ(pullbackSimulatorGet("pending"), 3);
  EXPECT_EQ(kernels(), 0);
  EXPECT_EQ(seen, 0);
  EXPECT_CUDA(cuStreamSynchronize(CU_STREAM_LEGACY));
  EXPECT_EQ(seen, 12);
  EXPECT_CUDA(cuCtxSynchronize());
  EXPECT_EQ(word_at(cell), 12);
  EXPECT_EQ(waits(), 1);
}

TEST_F(Streams, TheLegacyStreamOrdersOnlyWithBlockingStreams) {
  const CUstream first = new_stream(0);
  const CUstream second = new_stream(0);
  append(9, new_stream(CU_STREAM_NON_BLOCKING));
  append(1, first);
  append(2);
  append(3, second);
  EXPECT_CUDA(cuStreamSynchronize(second));
  EXPECT_EQ(take_digits(), 123);

  append(1, first);
  append(2, second);
  EXPECT_CUDA(cuStreamSynchronize(second));
  EXPECT_EQ(take_digits(), 21);
  EXPECT_CUDA(cuCtxSynchronize());
  EXPECT_EQ(take_digits(), 9);
}

TEST_F(Streams, AnEventOrdersOnlyWhatCameBeforeIt) {
  const CUstream producer = new_stream(CU_STREAM_NON_BLOCKING);
  append(1, producer);
  const CUevent event = record(producer);
  append(3, producer);
  EXPECT_CUDA(cuStreamWaitEvent({}, event, 0));
  EXPECT_CUDA(cuEventDestroy_v2(event));
  EXPECT_CUDA(cuStreamDestroy_v2(producer));
  append(2);
  EXPECT_EQ(take_digits(), 12);
  EXPECT_EQ(cuStreamQuery(producer), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_CUDA(cuCtxSynchronize());
  EXPECT_EQ(take_digits(), 3);
}

TEST_F(Streams, EventsHaveTimesOnceTheyAreReached) {
  const CUevent start = record({});
  const CUevent untimed = record({}, CU_EVENT_DISABLE_TIMING);
  const CUevent end = record({});
  float time = -1;
  EXPECT_EQ(cuEventElapsedTime(&time, start, end), CUDA_ERROR_NOT_READY);
  EXPECT_CUDA(cuEventSynchronize(end));
  EXPECT_CUDA(cuEventQuery(start));
  EXPECT_CUDA(cuEventElapsedTime(&time, start, end));
  EXPECT_GE(time, 0);
  EXPECT_EQ(cuEventElapsedTime(&time, start, untimed), CUDA_ERROR_INVALID_HANDLE);
}

TEST_F(Streams, OnlyPinnedMemoryIsReadLate) {
  uint32_t pageable = 0;
  for (uint32_t* source : {&pageable, mapped_word().first}) {
    *source = 1;
    EXPECT_CUDA(cuMemcpyHtoDAsync_v2(cell, source, 4, {}));
    *source = 2;
    EXPECT_EQ(word_at(cell), source == &pageable ? 1 : 2);
  }
}

TEST_F(Streams, ANonBlockingStreamCanOvertakeASynchronousUpload) {
  const CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
  uint32_t value = 7;
  EXPECT_CUDA(cuMemcpyHtoD_v2(cell, &value, 4));
  EXPECT_CUDA(cuMemcpyDtoHAsync_v2(&value, cell, 4, stream));
  EXPECT_CUDA(cuStreamSynchronize(stream));
  EXPECT_EQ(value, 0);
  EXPECT_EQ(word_at(cell), 7);
}

TEST_F(Streams, AQueryReturnsInTheMiddleOfAnEndlessKernel) {
  const auto [flag, address] = mapped_word();
  EXPECT_CUDA(launch(compile(kSpinUntilSet), 1, 1, cell, address));
  for (int poll = 0; poll < 3; ++poll) EXPECT_EQ(cuStreamQuery({}), CUDA_ERROR_NOT_READY);
  *flag = 5;
  EXPECT_CUDA(cuStreamQuery({}));
  EXPECT_EQ(word_at(cell), 5);
}

TEST_F(Streams, AWaitLetsOtherThreadsCall) {
  const CUdeviceptr flag = zeros(1);
  const CUstream side = new_stream(CU_STREAM_NON_BLOCKING);
  const Growth waits("waits");
  EXPECT_CUDA(launch(compile(kSpinUntilSet), 1, 1, cell, flag));
  std::thread other([&] {
    while (waits() == 0) std::this_thread::yield();
    EXPECT_CUDA(cuCtxSetCurrent(context));
    EXPECT_CUDA(cuMemsetD32Async(flag, 6, 1, side));
    EXPECT_CUDA(cuStreamSynchronize(side));
  });
  EXPECT_EQ(word_at(cell), 6);
  other.join();
}

TEST_F(Streams, FreeingWaitsButUnloadingDoesNot) {
  append(1, new_stream(CU_STREAM_NON_BLOCKING));
  EXPECT_CUDA(cuMemFree_v2(allocate(4)));
  EXPECT_EQ(pullbackSimulatorGet("pending"), 0);
  append(2);
  EXPECT_CUDA(cuModuleUnload(module));
  EXPECT_EQ(launch(appender, 1, 1, cell), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_INVALID_PC);
}

class Graphs : public Streams {
 protected:
  void SetUp() override {
    Streams::SetUp();
    EXPECT_CUDA(cuGraphCreate(&graph, 0));
  }

  const CUDA_KERNEL_NODE_PARAMS_v2* appending(uint64_t digit) {
    digit_ = digit;
    request_ = {appender, 1, 1, 1, 1, 1, 1, 0, parameters_.data()};
    return &request_;
  }

  CUgraphNode add(int digit, const std::vector<CUgraphNode>& after = {}) {
    CUgraphNode node{};
    EXPECT_CUDA(cuGraphAddKernelNode_v2(&node, graph, after.data(), after.size(), appending(digit)));
    return node;
  }

  CUgraph graph{};
  CUgraphExec executable{};

 private:
  uint64_t digit_ = 0;
  std::vector<void*> parameters_ = {&cell, &digit_};
  CUDA_KERNEL_NODE_PARAMS_v2 request_{};
};

TEST_F(Graphs, NodesRunInEveryOrderThatIsAllowed) {
  const CUgraphNode top = add(1);
  add(4, {add(2, {top}), add(3, {top})});
  EXPECT_CUDA(cuGraphInstantiateWithFlags(&executable, graph, 0));
  EXPECT_CUDA(cuGraphDestroy(graph));
  const Growth calls("launch_calls");
  const Growth kernels("kernels_run");
  std::set<uint32_t> orders;
  for (int round = 0; round < 20; ++round) {
    EXPECT_CUDA(cuGraphLaunch(executable, {}));
    orders.insert(take_digits());
  }
  EXPECT_THAT(orders, testing::ElementsAre(1234, 1324));
  EXPECT_EQ(calls(), 20);
  EXPECT_EQ(kernels(), 80);
}

TEST_F(Graphs, AnUpdateChangesOnlyLaterLaunches) {
  const CUgraphNode node = add(2, {add(1)});
  EXPECT_CUDA(cuGraphInstantiateWithFlags(&executable, graph, 0));
  EXPECT_CUDA(cuGraphLaunch(executable, {}));
  EXPECT_CUDA(cuGraphExecKernelNodeSetParams_v2(executable, node, appending(7)));
  EXPECT_CUDA(cuGraphLaunch(executable, {}));
  EXPECT_EQ(cuGraphExecKernelNodeSetParams_v2(executable, add(3), appending(8)), CUDA_ERROR_INVALID_VALUE);
  EXPECT_CUDA(cuGraphDestroy(graph));
  EXPECT_EQ(cuGraphExecKernelNodeSetParams_v2(executable, node, appending(8)), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_CUDA(cuGraphExecDestroy(executable));
  EXPECT_EQ(take_digits(), 1217);
}

}  // namespace
}  // namespace pullback::simulator
