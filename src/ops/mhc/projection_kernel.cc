// Each product is a dot along the columns, so `fn` is used as it lies, and needs no packing and no workspace. A strip
// of every token is widened into the cache once. Tiles of tokens by outputs then keep their sums in registers, and
// prefetch what the next strip and the next tiles will read.

#include "ops/mhc/projection_kernel.h"

#include <algorithm>

#include "ops/mhc/sinkhorn_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/mhc/projection_kernel.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "ops/mhc/packs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {
namespace {

using mhc::Projection;

constexpr int64_t kTileTokens = kHasManyRegisters ? 4 : 2;
constexpr int64_t kTileOutputs = 6;

template <class W>
struct Tile {
  const W* strips;
  const W* weights[kTileOutputs];
  int64_t count;
  W* sums;
  int64_t sum_pitch;
  const void* next_weights[2];
  const void* next_strip;
  int64_t next_step;  // In bytes, for each vector.
};

template <int kTokens, int kOutputs, class W>
HWY_NOINLINE void multiply(const Tile<W>& given) {
  const WideTag<W> d;
  constexpr int64_t kPitch = Projection::kStripPitch / sizeof(W);
  WideVector<W> sums[kTokens][kOutputs];
  const W* weights[kOutputs];
#pragma GCC unroll 6
  for (int output = 0; output < kOutputs; ++output) {
    weights[output] = given.weights[output];
#pragma GCC unroll 4
    for (int token = 0; token < kTokens; ++token) sums[token][output] = hn::Zero(d);
  }
  int64_t ahead = 0;
  for (int64_t column = 0; column < given.count; column += kLanes<W>, ahead += given.next_step) {
    prefetch_far(given.next_strip, ahead);
    for (const void* row : given.next_weights) prefetch_far(row, column * int64_t{sizeof(W)});
    WideVector<W> values[kTokens];
#pragma GCC unroll 4
    for (int token = 0; token < kTokens; ++token) values[token] = hn::Load(d, given.strips + token * kPitch + column);
#pragma GCC unroll 6
    for (int output = 0; output < kOutputs; ++output) {
      const auto weight = in_register(hn::LoadU(d, weights[output] + column));
#pragma GCC unroll 4
      for (int token = 0; token < kTokens; ++token)
        sums[token][output] = hn::MulAdd(values[token], weight, sums[token][output]);
    }
  }
  W* const first = given.sums;
  const int64_t pitch = given.sum_pitch;
#pragma GCC unroll 4
  for (int token = 0; token < kTokens; ++token) {
#pragma GCC unroll 6
    for (int output = 0; output < kOutputs; ++output) {
      W* to = first + token * pitch + output * kLanes<W>;
      hn::Store(hn::Add(hn::Load(d, to), sums[token][output]), d, to);
    }
  }
}

template <int kTokens, class W>
HWY_INLINE void multiply(const Tile<W>& tile, int64_t outputs) {
  (outputs == 6 ? multiply<kTokens, 6, W> : outputs == 4 ? multiply<kTokens, 4, W> : multiply<kTokens, 1, W>)(tile);
}

// A range of a matrix's elements in row-major order.
struct Span {
  int64_t row, column, count;
  int64_t columns;  // Of the matrix.

  template <class T>
  const T* start(Matrix matrix) const {
    return &matrix.row(row).template at<T>(column);
  }

  // The elements in place or in `buffer`, and then zeros up to `padded`.
  template <class T>
  HWY_INLINE const T* read(Matrix matrix, int64_t padded, T* buffer) const {
    const bool is_dense =
        matrix.first.stride == sizeof(T) && (column + count <= columns || matrix.pitch == columns * int64_t{sizeof(T)});
    return HWY_LIKELY(is_dense && count == padded) ? start<T>(matrix) : gather(matrix, padded, buffer);
  }

  template <class T>
  HWY_NOINLINE const T* gather(Matrix matrix, int64_t padded, T* buffer) const {
    for (int64_t done = 0, at = row, from = column; done < count; ++at, from = 0) {
      const int64_t part = std::min(count - done, columns - from);
      copy_row<T>(dense_row(buffer + done), matrix.row(at).from(from), part);
      done += part;
    }
    std::fill(buffer + count, buffer + padded, T{});
    return buffer;
  }
};

template <class T>
class Projector {
 public:
  Projector(const Projection& job, Addresses addresses, int64_t first, int64_t count, std::byte* scratch)
      : job_(job),
        count_(count),
        length_(job.streams * job.columns),
        sum_pitch_((job.outputs + 1) * kLanes<W>),
        fn_(job.fn.at(addresses, 0)),
        gamma_(job.gamma.at(addresses, 0)),
        strips_(reinterpret_cast<W*>(scratch)),
        sums_(strips_ + count * kPitch) {
    for (int64_t token = 0; token < count; ++token) tokens_[token] = job.x.at(addresses, first + token);
  }

  void run(double* totals) {
    constexpr int64_t kStripsInFloat = 64;
    const int64_t sums = count_ * (job_.outputs + 1);
    std::fill_n(totals, sums, 0.0);
    for (int64_t at = 0; at < length_;) {
      std::fill_n(sums_, sums * kLanes<W>, W{0});
      for (const int64_t end = std::min(at + kStripsInFloat * kStrip, length_); at < end; at += kStrip) run_strip(at);
      for (int64_t sum = 0; sum < sums; ++sum) totals[sum] += sum_of_lanes(hn::Load(d, sums_ + sum * kLanes<W>));
    }
  }

 private:
  using W = Wide<T>;
  static constexpr WideTag<T> d{};
  static constexpr int64_t kStrip = Projection::kStripBytes / sizeof(W);
  static constexpr int64_t kPitch = Projection::kStripPitch / sizeof(W);

  Span span_at(int64_t at) const {
    return {at / job_.columns, at % job_.columns, std::min(kStrip, length_ - at), job_.columns};
  }

  // Widens a token's strip, and adds its squares to the token's last sum.
  template <bool kHasGamma>
  HWY_INLINE void widen(int64_t token, const T* from, const W* gamma, int64_t count, const void* next) {
    W* const to = strips_ + token * kPitch;
    WideVector<T> squares[2] = {hn::Zero(d), hn::Zero(d)};
    for (int64_t pair = 0; pair < count; pair += 2 * kLanes<W>) {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const int64_t column = pair + half * kLanes<W>;
        if (half == 0 || sizeof(T) > 2) prefetch_far(next, column * int64_t{sizeof(T)});
        const auto value = load_wide(d, from + column);
        squares[half] = hn::MulAdd(value, value, squares[half]);
        hn::Store(kHasGamma ? hn::Mul(value, hn::LoadU(d, gamma + column)) : value, d, to + column);
      }
    }
    W* const sum = sums_ + (token + 1) * sum_pitch_ - kLanes<W>;
    hn::Store(hn::Add(hn::Load(d, sum), hn::Add(squares[0], squares[1])), d, sum);
  }

  void run_strip(int64_t at) {
    const Span span = span_at(at);
    const int64_t next_at = at + kStrip < length_ ? at + kStrip : 0;
    const Span next = span_at(next_at);
    const int64_t padded = round_up(span.count, 2 * kLanes<W>);
    const auto next_strip = [&](int64_t token) -> const void* {
      return next_at != 0 && token < count_ ? next.start<T>(tokens_[token]) : static_cast<const void*>(strips_);
    };

    // Each tile prefetches one token's next strip. Where there are too few tiles, the widening does the rest.
    const int64_t tiles = divide_up(job_.outputs, kTileOutputs) * (count_ / kTileTokens);
    const W* gamma = gamma_ ? span.read(gamma_, padded, weight_buffers_[0]) : nullptr;
    for (int64_t token = 0; token < count_; ++token) {
      const T* from = span.read(tokens_[token], padded, buffer_);
      const void* upcoming = token >= tiles ? next_strip(token) : from;
      if (gamma == nullptr) {
        widen<false>(token, from, gamma, padded, upcoming);
      } else {
        widen<true>(token, from, gamma, padded, upcoming);
      }
    }

    Tile<W> tile{.count = padded, .sum_pitch = sum_pitch_, .next_step = kLanes<W> * sizeof(T)};
    const Span weights{0, at, span.count, length_};
    int64_t prefetched = 0;
    for (int64_t output = 0; output < job_.outputs;) {
      const int64_t height = tile_height(job_.outputs - output);
      for (int64_t row = 0; row < height; ++row)
        tile.weights[row] = weights.read(Matrix{fn_.row(output + row)}, padded, weight_buffers_[row]);
      const bool is_last = output + height == job_.outputs;
      int64_t next_row = is_last ? 0 : output + height;
      const int64_t last_row = std::min(next_row + kTileOutputs, job_.outputs) - 1;
      for (int64_t token = 0; token < count_;) {
        tile.strips = strips_ + token * kPitch;
        tile.sums = sums_ + token * sum_pitch_ + output * kLanes<W>;
        tile.next_strip = next_strip(prefetched++);
        for (const void*& row : tile.next_weights)
          row = fn_.row(std::min(next_row++, last_row)).from(is_last ? next_at : at).data;
        if (token + kTileTokens <= count_) {
          multiply<kTileTokens>(tile, height);
          token += kTileTokens;
        } else {
          multiply<1>(tile, height);
          ++token;
        }
      }
      output += height;
    }
  }

  const Projection& job_;
  const int64_t count_, length_, sum_pitch_;
  const Matrix fn_, gamma_;
  W* const strips_;
  W* const sums_;
  Matrix tokens_[mhc::kGroup];
  HWY_ALIGN T buffer_[kStrip];
  HWY_ALIGN W weight_buffers_[kTileOutputs][kStrip];
};

template <class T>
void project(const Projection& job, Addresses addresses, int64_t first, int64_t count, std::byte* scratch,
             double* totals) {
  Projector<T>(job, addresses, first, count, scratch).run(totals);
}

}  // namespace

void run_projection(const Projection& job, Addresses addresses, int64_t first, int64_t count, std::byte* scratch,
                    double* totals) {
  PULLBACK_FOR_FLOAT(job.dtype, project)(job, addresses, first, count, scratch, totals);
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pullback {

HWY_EXPORT(run_projection);

void mhc::Projection::run(Addresses addresses, int64_t first, int64_t count, std::byte* scratch, double* totals) const {
  HWY_DYNAMIC_DISPATCH(run_projection)(*this, addresses, first, count, scratch, totals);
}

}  // namespace pullback
#endif
