#include "ops/mhc/fold_kernel.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/mhc/fold_kernel.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "ops/mhc/packs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {
namespace {

using mhc::Fold;

template <class T>
void spread_tokens(const Fold& job, Addresses addresses, int64_t first, int64_t last) {
  constexpr int64_t kPiece = kBurstBytes / sizeof(T);
  const hn::ScalableTag<uint32_t> d;
  Writer writer;
  for (int64_t token = first; token < last; ++token) {
    const Row from = job.row.at(addresses, token).first;
    const std::byte* next = job.row.at(addresses, std::min(token + 1, job.tokens - 1)).first.data;
    const Matrix streams = job.streams.at(addresses, token);
    const bool has_words = from.stride == sizeof(T) && reinterpret_cast<uintptr_t>(from.data) % sizeof(uint32_t) == 0;
    int64_t prefetched = 0;
    for (int64_t stream = 0; stream < job.count; ++stream) {
      const Row to = streams.row(stream);
      if (job.streams_results && has_words && writer.lets_stream<T>(to, job.columns)) {
        // The next token's row arrives evenly, while all the copies of this one leave.
        const int64_t words = job.columns * sizeof(T) / sizeof(uint32_t);
        const auto lanes = static_cast<int64_t>(hn::Lanes(d));
        const int64_t step = lanes * int64_t{sizeof(uint32_t)} / job.count;
        for (int64_t word = 0; word < words; word += lanes, prefetched += step) {
          prefetch(next, prefetched);
          hn::Stream(hn::LoadU(d, &from.at<uint32_t>(0) + word), d, &to.at<uint32_t>(0) + word);
        }
        continue;
      }
      for (int64_t column = 0; column < job.columns; column += kPiece) {
        const int64_t count = std::min(kPiece, job.columns - column);
        std::byte* piece = writer.open(to.from(column), count, sizeof(T), job.streams_results);
        copy_row<T>({piece, sizeof(T)}, from.from(column), count);
      }
    }
  }
}

// `kCount` is the number of streams, or zero for any.
template <class T, int kCount>
void sum_streams(const Fold& job, Addresses addresses, int64_t first, int64_t last, const void* weights, int64_t ahead,
                 int64_t prefetched) {
  using P = Pack<T>;
  using W = Wide<T>;
  const int64_t n = kCount > 0 ? kCount : job.count;
  const int64_t columns = job.columns;
  const W one = 1;
  const int64_t weight_step = weights == nullptr ? 0 : 1;
  const int64_t distance = ahead * job.token_step;
  for (int64_t token = first; token < last; ++token) {
    const W* weight = weights == nullptr ? &one : static_cast<const W*>(weights) + (token - first) * n;
    const Matrix from = job.streams.at(addresses, token);
    const Row to = job.row.at(addresses, token).first;
    const int64_t direct = std::min(direct_count<T>(from.first, columns), direct_count<T>(to, columns));
    write_direct<T>(to, 0, direct, job.streams_results, [=](int64_t column) HWY_ATTR __attribute__((always_inline)) {
      P sum = P::all(0);
      const std::byte* at = from.first.data + column * int64_t{sizeof(T)};
#pragma GCC unroll 4
      for (int64_t i = 0; i < n; ++i, at += from.pitch) {
        if (i < prefetched) prefetch_pack<T>(offset_by(at, distance), 0);
        sum = sum.plus_product(P::all(weight[i * weight_step]), P::load(reinterpret_cast<const T*>(at)));
      }
      return sum;
    });
    write_rest<T>(to, direct, columns, [&](int64_t column) HWY_ATTR {
      P sum = P::all(0);
      for (int64_t i = 0; i < n; ++i)
        sum = sum.plus_product(P::all(weight[i * weight_step]), gather_pack<T>(from.row(i), column, columns));
      return sum;
    });
  }
  if (job.streams_results) hwy::FlushStream();
}

template <class T>
void sum_tokens(const Fold& job, Addresses addresses, int64_t first, int64_t last, const void* weights, int64_t ahead,
                int64_t prefetched) {
  (job.count == 4 ? sum_streams<T, 4> : sum_streams<T, 0>)(job, addresses, first, last, weights, ahead, prefetched);
}

// The dots of `kRows` streams from `first`, which are read side by side, since that keeps more loads in flight.
template <int kRows, class T>
void dot(const Fold& job, Matrix streams, int64_t first, Row row, const std::byte* next_row, double* totals) {
  using P = Pack<T>;
  constexpr int64_t kBlock = 64 * P::kSize;
  const int64_t count = job.columns;
  const int64_t direct = std::min(direct_count<T>(streams.first, count), direct_count<T>(row, count));
  std::fill_n(totals, kRows, 0.0);
  for (int64_t column = 0; column < count;) {
    const int64_t end = std::min(column + kBlock, count);
    P sums[kRows];
#pragma GCC unroll 4
    for (P& sum : sums) sum = P::all(0);
    for (; column < std::min(end, direct); column += P::kSize) {
      prefetch_pack<T>(next_row, column);
      P factor = P::load(&row.at<T>(0) + column);
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        const T* const stream = &streams.row(first + i).at<T>(0);
        prefetch_pack<T>(offset_by(stream, job.token_step), column);
        sums[i] = sums[i].plus_product(P::load(stream + column), factor);
      }
    }
    for (; column < end; column += P::kSize) {
      P factor = gather_pack<T>(row, column, count);
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i)
        sums[i] = sums[i].plus_product(gather_pack<T>(streams.row(first + i), column, count), factor);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) totals[i] += sum_of_lanes(hn::Add(sums[i].first, sums[i].second));
  }
}

template <class T>
void dot_tokens(const Fold& job, Addresses addresses, int64_t first, int64_t last, double* results) {
  for (int64_t token = first; token < last; ++token, results += job.count) {
    const Matrix streams = job.streams.at(addresses, token);
    const Row row = job.row.at(addresses, token).first;
    const std::byte* next_row = job.row.at(addresses, std::min(token + 1, job.tokens - 1)).first.data;
    int64_t i = 0;
    for (; i + 4 <= job.count; i += 4) dot<4, T>(job, streams, i, row, next_row, results + i);
    for (; i < job.count; ++i) dot<1, T>(job, streams, i, row, next_row, results + i);
  }
}

}  // namespace

void run_spread(const Fold& job, Addresses addresses, int64_t first, int64_t last) {
  PULLBACK_FOR_FLOAT(job.dtype, spread_tokens)(job, addresses, first, last);
}

void run_sum(const Fold& job, Addresses addresses, int64_t first, int64_t last, const void* weights, int64_t ahead,
             int64_t prefetched) {
  PULLBACK_FOR_FLOAT(job.dtype, sum_tokens)(job, addresses, first, last, weights, ahead, prefetched);
}

void run_dots(const Fold& job, Addresses addresses, int64_t first, int64_t last, double* results) {
  PULLBACK_FOR_FLOAT(job.dtype, dot_tokens)(job, addresses, first, last, results);
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pullback {

HWY_EXPORT(run_spread);
HWY_EXPORT(run_sum);
HWY_EXPORT(run_dots);

void mhc::Fold::spread(Addresses addresses, int64_t first, int64_t last) const {
  HWY_DYNAMIC_DISPATCH(run_spread)(*this, addresses, first, last);
}

void mhc::Fold::sum(Addresses addresses, int64_t first, int64_t last, const void* weights, int64_t ahead,
                    int64_t prefetched) const {
  if (row) HWY_DYNAMIC_DISPATCH(run_sum)(*this, addresses, first, last, weights, ahead, prefetched);
}

void mhc::Fold::dots(Addresses addresses, int64_t first, int64_t last, double* results) const {
  if (!row) return std::fill(results, results + (last - first) * count, 0.0);
  HWY_DYNAMIC_DISPATCH(run_dots)(*this, addresses, first, last, results);
}

}  // namespace pullback
#endif
