#include "device/stream.h"

#include <chrono>
#include <thread>
#include <utility>

namespace pullback::device {
namespace {

constexpr size_t kLargestBatch = 256;
constexpr size_t kSmallestBatch = 8;
// A kernel's first few launches go at once, so a program that is not a loop never leaves the GPU idle.
constexpr int kLaunchesBeforeHolding = 4;
constexpr size_t kMaxCountedKernels = 4096;

constexpr unsigned kEventWithoutTiming = 2;
constexpr unsigned kMappedToDevice = 2;
// Streams up to this handle are the default ones, which order themselves with ours.
constexpr uintptr_t kLastDefaultStream = 2;

void launch_now(const Context::Scope& cuda, KernelCall& call) {
  void* words = call.words.data();
  cuda.check(
      cuda->cuLaunchKernel(call.module->function(), call.blocks, 1, 1, call.threads, 1, 1, 0, nullptr, &words, nullptr),
      "launch a kernel");
}

}  // namespace

Stream::~Stream() {
  if (event_ != nullptr) context_.clean_up([&](const Driver& cuda) { cuda.cuEventDestroy_v2(event_); });
}

void Stream::launch(KernelCall call, bool may_hold) {
  if (launch_counts_.size() == kMaxCountedKernels) launch_counts_.clear();
  int& count = launch_counts_[call.module.get()];
  count = std::min(count + 1, kLaunchesBeforeHolding + 1);
  const bool holds = may_hold && count > kLaunchesBeforeHolding;
  if (holds) held_.push_back(std::move(call));
  if (holds && held_.size() < kLargestBatch) return;
  const Context::Scope cuda(context_);
  send_held(cuda);
  if (!holds) launch_now(cuda, call);  // NOLINT(bugprone-use-after-move)
}

void Stream::send_held(const Context::Scope& cuda) {
  std::vector<KernelCall> batch = std::exchange(held_, {});
  if (batch.size() >= kSmallestBatch && graphs_.launch(cuda, batch)) return;
  for (KernelCall& call : batch) launch_now(cuda, call);
}

// The driver's own wait could not be interrupted.
void Stream::wait(const std::function<void()>& meanwhile) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kPeriod{1};
  constexpr std::chrono::milliseconds kLongestSpin{20};
  const Context::Scope cuda(context_);
  send_held(cuda);
  const Clock::time_point start = Clock::now();
  Clock::time_point next = start + kPeriod;
  Result result = kNotReady;
  while ((result = cuda->cuStreamQuery(nullptr)) == kNotReady) {
    const Clock::time_point now = Clock::now();
    if (now - start > kLongestSpin) std::this_thread::sleep_for(std::chrono::microseconds(100));
    if (now < next) continue;
    meanwhile();
    next = now + kPeriod;
  }
  cuda.check(result, "finish its work");
}

void Stream::upload(Address target, const void* source, size_t bytes) {
  const Context::Scope cuda(context_);
  send_held(cuda);
  if (bytes != 0) cuda.check(cuda->cuMemcpyHtoD_v2(target, source, bytes), "copy from the host");
}

void Stream::download(void* target, Address source, size_t bytes) {
  const Context::Scope cuda(context_);
  send_held(cuda);
  if (bytes != 0) cuda.check(cuda->cuMemcpyDtoH_v2(target, source, bytes), "copy to the host");
}

void Stream::clear(Address target, size_t bytes) {
  const Context::Scope cuda(context_);
  send_held(cuda);
  cuda.check(cuda->cuMemsetD8_v2(target, 0, bytes), "clear memory");
}

void Stream::order(uintptr_t other, bool ours_first) {
  if (other <= kLastDefaultStream) return;
  const Context::Scope cuda(context_);
  send_held(cuda);
  if (event_ == nullptr) cuda.check(cuda->cuEventCreate(&event_, kEventWithoutTiming), "make an event");
  auto* const theirs = reinterpret_cast<Handle>(other);  // NOLINT(performance-no-int-to-ptr)
  cuda.check(cuda->cuEventRecord(event_, ours_first ? nullptr : theirs), "mark a stream");
  cuda.check(cuda->cuStreamWaitEvent(ours_first ? theirs : nullptr, event_, 0), "order two streams");
}

MappedWord::MappedWord(const Context& context) : context_(context) {
  const Context::Scope cuda(context);
  cuda.check(cuda->cuMemHostAlloc(&word_, sizeof(uint32_t), kMappedToDevice), "share a flag with the host");
  set(0);
  cuda.check(cuda->cuMemHostGetDevicePointer_v2(&address_, word_, 0), "share a flag with the host");
}

MappedWord::~MappedWord() {
  context_.clean_up([&](const Driver& cuda) { cuda.cuMemFreeHost(word_); });
}

}  // namespace pullback::device
