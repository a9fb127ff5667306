// usage: acl_load [CALLS [SEED]]
//
// Eight threads launch that many small operators between them, each across streams of its own that only events order,
// with refused calls in between. Fails on a wrong result, another thread's message, or memory that grows.
#include <fmt/core.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <cstdlib>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "acl/acl.h"
#include "aclnnop/aclnn_modulate.h"
#include "aclnnop/aclnn_modulate_backward.h"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
extern "C" size_t __sanitizer_get_current_allocated_bytes();
#endif

namespace {

constexpr int kThreads = 8;
constexpr int kStages = 4;  // Memory is measured after each.
constexpr int64_t kLongestChain = 48;
constexpr int64_t kWidest = 24;
constexpr size_t kWorkspaceBytes = 1 << 14;
constexpr auto kKind = ACL_MEMCPY_DEFAULT;

size_t heap_bytes() {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  return __sanitizer_get_current_allocated_bytes();
#else
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
#endif
}

[[noreturn]] void give_up(const std::string& reason) {
  fmt::print(stderr, "acl_load: {}\n", reason);
  std::abort();
}

std::string messages() {
  const char* text = aclGetRecentErrMsg();
  return text == nullptr ? "" : text;
}

void must(int status) {
  if (status != ACL_SUCCESS) give_up(messages());
}

void must_refuse(int status, int code, const std::string& text) {
  const std::string got = messages();
  if (status == code && got.find(text) != std::string::npos && got.find('\n') == std::string::npos) return;
  give_up(fmt::format("wanted {} and \"{}\", got {} and \"{}\"", code, text, status, got));
}

struct Row {
  Row(int64_t length, int rank) : bytes(length * sizeof(float)) {
    const std::array<int64_t, 3> shape = {1, 1, length};
    must(aclrtMalloc(&data, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    tensor = aclCreateTensor(shape.data() + 3 - rank, rank, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, nullptr, 0, data);
  }
  Row(const Row&) = delete;
  ~Row() {
    must(aclDestroyTensor(tensor));
    must(aclrtFree(data));
  }

  size_t bytes;
  void* data = nullptr;
  aclTensor* tensor;
};

class Client {
 public:
  explicit Client(uint32_t seed) : random_(seed) {
    must(aclrtSetDevice(0));
    for (aclrtStream& stream : streams_) must(aclrtCreateStream(&stream));
    must(aclrtCreateEvent(&event_));
    must(aclrtMalloc(&workspace_, kWorkspaceBytes, ACL_MEM_MALLOC_HUGE_FIRST));
    must(aclrtMallocHost(&pinned_, kWidest * sizeof(float)));
  }
  Client(const Client&) = delete;
  ~Client() {
    must(aclrtFreeHost(pinned_));
    must(aclrtFree(workspace_));
    must(aclrtDestroyEvent(event_));
    for (aclrtStream stream : streams_) must(aclrtDestroyStream(stream));
    must(aclrtResetDevice(0));
  }

  void make_calls(int64_t calls) {
    while (calls > 0) {
      const int64_t length = std::min(calls, 1 + below(kLongestChain));
      run_chain(length);
      calls -= length;
    }
  }

 private:
  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  // Each call takes the result of the one before, and either adds a row or multiplies by it. The row has only 1 and -1,
  // so every value is exact.
  void run_chain(int64_t length) {
    const int64_t width = 1 + below(kWidest);
    const Row first(width, 3), second(width, 3), coefficients(width, 2);
    std::vector<float> signs(width), expected(width);
    for (float& sign : signs) sign = below(2) == 0 ? 1 : -1;
    for (float& value : expected) value = static_cast<float>(below(1000));
    must(aclrtMemcpy(coefficients.data, first.bytes, signs.data(), first.bytes, kKind));
    auto* pinned = static_cast<float*>(pinned_);
    std::ranges::copy(expected, pinned);
    must(aclrtMemcpyAsync(first.data, first.bytes, pinned, first.bytes, kKind, current_));

    const Row* from = &first;
    const Row* to = &second;
    for (int64_t call = 0; call < length; ++call, std::swap(from, to)) {
      if (below(4) == 0) change_stream();
      if (below(4) == 0) make_mistake(*from, *to, width);
      const bool adds = below(2) == 0;
      must(adds ? aclnnModulateGetWorkspaceSize(from->tensor, nullptr, coefficients.tensor, to->tensor, &size_,
                                                &executor_)
                : aclnnModulateBackwardGetWorkspaceSize(from->tensor, from->tensor, coefficients.tensor, nullptr,
                                                        to->tensor, nullptr, nullptr, &size_, &executor_));
      must((adds ? aclnnModulate : aclnnModulateBackward)(workspace_, size_, executor_, current_));
      for (int64_t i = 0; i < width; ++i) expected[i] = adds ? expected[i] + signs[i] : expected[i] * signs[i];
    }

    must(aclrtMemcpyAsync(pinned, first.bytes, from->data, first.bytes, kKind, current_));
    must(aclrtRecordEvent(event_, current_));
    must(below(2) == 0 ? aclrtSynchronizeEvent(event_) : aclrtSynchronizeStream(current_));
    if (!std::equal(expected.begin(), expected.end(), pinned)) give_up("a chain of calls gave a wrong result");
    if (below(32) == 0) replace_stream();
  }

  void change_stream() {
    must(aclrtRecordEvent(event_, current_));
    std::swap(current_, streams_[1 + below(std::ssize(streams_) - 1)]);
    must(aclrtStreamWaitEvent(current_, event_));
  }

  void replace_stream() {
    must(aclrtDestroyStream(current_));
    must_refuse(aclrtSynchronizeStream(current_), 107017, "already destroyed");
    must(aclrtCreateStream(&current_));
  }

  void make_mistake(const Row& from, const Row& to, int64_t width) {
    aclOpExecutor* executor = nullptr;
    const int64_t wrong = width + 1 + below(kWidest);
    switch (below(5)) {
      case 0:
        return must_refuse(
            aclnnModulateGetWorkspaceSize(from.tensor, nullptr, nullptr, Row(wrong, 3).tensor, &size_, &executor),
            161002, fmt::format("[1, 1, {}]", wrong));
      case 1:
        must(aclnnModulateGetWorkspaceSize(from.tensor, nullptr, nullptr, to.tensor, &size_, &executor));
        must_refuse(aclnnModulateBackward(workspace_, size_, executor, current_), 161002, "made for aclnnModulate");
        return must_refuse(aclnnModulate(workspace_, size_, executor, current_), 161002, "already launched");
      case 2:
        return must_refuse(aclrtMemsetAsync(to.data, to.bytes, 0, to.bytes + wrong, current_), 107000,
                           fmt::format("count is {} ", to.bytes + wrong));
      case 3: return must_refuse(aclrtFree(static_cast<void*>(&executor)), 107000, "did not come from aclrtMalloc");
      default: return must_refuse(aclrtStreamWaitEvent(current_, current_), 107017, "must be an aclrtEvent");
    }
  }

  std::mt19937 random_;
  std::array<aclrtStream, 3> streams_ = {};
  aclrtStream& current_ = streams_[0];
  aclrtEvent event_ = nullptr;
  void* workspace_ = nullptr;
  void* pinned_ = nullptr;
  uint64_t size_ = 0;
  aclOpExecutor* executor_ = nullptr;
};

}  // namespace

int main(int count, char** words) {
  const int64_t calls = count > 1 ? std::atoll(words[1]) : 1'000'000;
  const uint32_t seed = count > 2 ? std::atoll(words[2]) : 1;
  if (calls <= 0) give_up("usage: acl_load [CALLS [SEED]]");
  must(aclInit(nullptr));

  std::vector<size_t> heap;
  std::barrier stage_end(kThreads, [&]() noexcept { heap.push_back(heap_bytes()); });
  {
    std::array<std::jthread, kThreads> threads;
    for (int index = 0; index < kThreads; ++index) {
      threads[index] = std::jthread([&, index] {
        Client client(seed * kThreads + index);
        for (int stage = 0; stage < kStages; ++stage) {
          client.make_calls((calls - 1) / (int64_t{kThreads} * kStages) + 1);
          stage_end.arrive_and_wait();
        }
      });
    }
  }
  must(aclFinalize());

  fmt::print("{} calls gave the right results. KiB in use after each quarter:", calls);
  for (const size_t bytes : heap) fmt::print(" {}", bytes >> 10);
  fmt::print("\n");
  // Pools and the allocator's caches take this much to fill. The smallest leak in each of 40000 calls is more.
  constexpr size_t kMaxGrowth = 512 << 10;
  if (heap.back() > heap.front() + kMaxGrowth) give_up("memory grew");
}
