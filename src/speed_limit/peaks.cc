#include "speed_limit/peaks.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/fail.h"
#include "core/machine.h"
#include "core/parallel.h"
#include "core/rounding.h"
#include "pullback/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "speed_limit/peaks.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace pullback::bench::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Copies `parts` stretches side by side, in bursts, since several streams keep more loads in flight than one.
void stream(std::byte* to, const std::byte* from, int64_t bytes, int64_t parts, int64_t ahead) {
  constexpr int64_t kBurst = 512;
  const hn::ScalableTag<uint32_t> d;
  const int64_t part_bytes = bytes / parts / kBurst * kBurst;
  for (int64_t burst = 0; burst < part_bytes; burst += kBurst) {
    for (int64_t part = 0; part < parts; ++part) {
      for (int64_t line = 0; line < kBurst; line += kCacheLine) {
        const int64_t at = part * part_bytes + burst + line;
        if (ahead != 0) __builtin_prefetch(from + at + ahead);
        for (size_t word = 0; word < kCacheLine / sizeof(uint32_t); word += hn::Lanes(d)) {
          hn::Stream(hn::Load(d, reinterpret_cast<const uint32_t*>(from + at) + word), d,
                     reinterpret_cast<uint32_t*>(to + at) + word);
        }
      }
    }
  }
  std::memcpy(to + parts * part_bytes, from + parts * part_bytes, bytes - parts * part_bytes);
  hwy::FlushStream();
}

int64_t spin(int64_t count) {
  // Enough independent chains to hide the latency of every pipe.
  constexpr int kChains = 12;
  const hn::ScalableTag<float> d;
  volatile float opaque = 0.5F;
  const auto factor = hn::Set(d, opaque);
  hn::Vec<decltype(d)> chains[kChains];
  for (auto& chain : chains) chain = hn::Set(d, opaque);
  const auto per_round = static_cast<int64_t>(kChains * hn::Lanes(d));
  for (int64_t round = 0; round < count / per_round; ++round) {
#pragma GCC unroll 12
    for (auto& chain : chains) chain = hn::MulAdd(chain, factor, factor);
  }
  for (const auto& chain : chains) opaque = hn::GetLane(hn::SumOfLanes(d, chain));
  return count / per_round * per_round;
}

}  // namespace pullback::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pullback::bench {

HWY_EXPORT(stream);
HWY_EXPORT(spin);

constexpr int64_t kChunkBytes = 1 << 20;
constexpr int64_t kFurthestPrefetch = 6144;

struct Form {
  int64_t parts;  ///< Zero for `memcpy`.
  int64_t ahead;
};
constexpr Form kForms[] = {{0, 0}, {1, 2048}, {1, kFurthestPrefetch}, {2, 0}, {2, 4096}, {4, 0}, {4, 2048}};

Copies::Copies(int64_t bytes) : bytes_(bytes), from_(bytes + kFurthestPrefetch), to_(bytes) {
  auto* words = reinterpret_cast<uint32_t*>(from_.data());
  std::iota(words, words + from_.size() / sizeof(uint32_t), 1);
}

std::vector<Action> Copies::forms() const {
  std::vector<Action> forms;
  // Waking threads may not pay for a small block.
  if (bytes_ < kChunkBytes) forms.emplace_back([this] { std::memcpy(to_.data(), from_.data(), bytes_); });
  const int threads = thread_count();
  // Chunks let a thread that is ahead help the others, as the operators' threads do.
  const int64_t chunk_bytes = std::min(round_up(divide_up(bytes_, threads), kCacheLine), kChunkBytes);
  for (const Form form : kForms) {
    forms.emplace_back([=, this] {
      parallel_for(divide_up(bytes_, chunk_bytes), threads, [&](int64_t chunk, int /*worker*/) {
        const int64_t at = chunk * chunk_bytes;
        const int64_t count = std::min(chunk_bytes, bytes_ - at);
        if (form.parts == 0) {
          std::memcpy(to_.data() + at, from_.data() + at, count);
        } else {
          HWY_DYNAMIC_DISPATCH(stream)(to_.data() + at, from_.data() + at, count, form.parts, form.ahead);
        }
      });
    });
  }
  return forms;
}

void Copies::check(const Action& form) const {
  std::memset(to_.data(), 0, bytes_);
  form();
  if (std::memcmp(to_.data(), from_.data(), bytes_) != 0) fail<InternalError>("a copy of {} bytes is wrong", bytes_);
}

int64_t multiply_adds(int64_t count) {
  const int threads = thread_count();
  std::vector<int64_t> done(threads);
  parallel_for(threads, threads,
               [&](int64_t chunk, int /*worker*/) { done[chunk] = HWY_DYNAMIC_DISPATCH(spin)(count / threads); });
  return std::reduce(done.begin(), done.end());
}

}  // namespace pullback::bench
#endif
