// Each product is a dot along the columns, so `x` and `fn` need no packed form. The columns go by in
// strips. Within one, tiles of tokens by outputs keep their sums in registers, and prefetch what the next strip and
// the next tiles will read. A token's squares are one more output, of the first tiles.

#include "ops/mhc/projection_kernel.h"

#include <algorithm>
#include <array>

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

constexpr int64_t kOutputsBesideSquares = 4;

template <class T>
struct Tile {
  const T* const* tokens;
  const Wide<T>* weights[kTileOutputs];
  int64_t count;
  Wide<T>* sums;
  int64_t sum_pitch;
  Upcoming next_tokens, next_weights;
};

// With `kSquares`, each token's squares go to the sum before those of the outputs.
template <int kTokens, int kOutputs, bool kSquares, class T>
HWY_NOINLINE void multiply(const Tile<T>& tile) {
  using W = Wide<T>;
  const WideTag<T> d;
  constexpr int kSums = kOutputs + kSquares;
  WideVector<T> sums[kTokens][kSums];
#pragma GCC unroll 4
  for (int token = 0; token < kTokens; ++token) {
#pragma GCC unroll 6
    for (int sum = 0; sum < kSums; ++sum) sums[token][sum] = hn::Zero(d);
  }
  for (int64_t start = 0; start < tile.count; start += kWidestPack) {
    tile.next_tokens.template prefetch<T, kWidestPack>(start);
    tile.next_weights.template prefetch<W, kWidestPack>(start);
#pragma GCC unroll 2
    for (int64_t column = start; column < start + kWidestPack; column += kLanes<T>) {
      WideVector<T> values[kTokens];
#pragma GCC unroll 4
      for (int token = 0; token < kTokens; ++token) {
        values[token] = in_register(load_wide(d, tile.tokens[token] + column));
        if constexpr (kSquares) sums[token][0] = hn::MulAdd(values[token], values[token], sums[token][0]);
      }
#pragma GCC unroll 6
      for (int sum = kSquares; sum < kSums; ++sum) {
        const auto weight = in_register(hn::LoadU(d, tile.weights[sum - kSquares] + column));
#pragma GCC unroll 4
        for (int token = 0; token < kTokens; ++token)
          sums[token][sum] = hn::MulAdd(values[token], weight, sums[token][sum]);
      }
    }
  }
  W* const first = tile.sums - kSquares * kLanes<T>;
  const int64_t pitch = tile.sum_pitch;
#pragma GCC unroll 4
  for (int token = 0; token < kTokens; ++token) {
#pragma GCC unroll 6
    for (int sum = 0; sum < kSums; ++sum) {
      W* to = first + token * pitch + sum * kLanes<T>;
      hn::Store(hn::Add(hn::Load(d, to), sums[token][sum]), d, to);
    }
  }
}

template <int kTokens, class T>
HWY_INLINE void multiply(const Tile<T>& tile, int64_t outputs, bool has_squares) {
  static constexpr std::array kPlain = {multiply<kTokens, 1, false, T>, multiply<kTokens, 2, false, T>,
                                        multiply<kTokens, 3, false, T>, multiply<kTokens, 4, false, T>,
                                        multiply<kTokens, 5, false, T>, multiply<kTokens, 6, false, T>};
  if (!has_squares) return kPlain[outputs - 1](tile);
  (outputs == 0 ? multiply<kTokens, 0, true, T> : multiply<kTokens, kOutputsBesideSquares, true, T>)(tile);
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
        sums_(reinterpret_cast<W*>(scratch)),
        buffers_(reinterpret_cast<T*>(sums_ + count * sum_pitch_)) {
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
  static constexpr int64_t kStrip = Projection::kStrip;

  Span span_at(int64_t at) const {
    return {at / job_.columns, at % job_.columns, std::min(kStrip, length_ - at), job_.columns};
  }

  void read_weights(Tile<T>& tile, int64_t first, int64_t count, const Span& span, const W* gamma) {
    // The rows of `fn` and of a wide `x` tend to share the sets of the first-level cache, and together overflow them.
    const bool prefers_copies = sizeof(T) == sizeof(W) && count_ == mhc::kGroup;
    for (int64_t row = 0; row < count; ++row) {
      W* const buffer = weight_buffers_[row];
      const W* from = tile.weights[row] = span.read(Matrix{fn_.row(first + row)}, tile.count, buffer);
      if (gamma == nullptr && !prefers_copies) continue;
      for (int64_t column = 0; column < tile.count; column += kLanes<T>) {
        const auto weight = hn::LoadU(d, from + column);
        hn::Store(gamma == nullptr ? weight : hn::Mul(weight, hn::LoadU(d, gamma + column)), d, buffer + column);
      }
      tile.weights[row] = buffer;
    }
  }

  void run_strip(int64_t at) {
    const Span span = span_at(at);
    const int64_t next_at = at + kStrip < length_ ? at + kStrip : 0;
    const Span next = span_at(next_at);
    Tile<T> tile{.count = round_up(span.count, kWidestPack), .sum_pitch = sum_pitch_};
    const T* strips[mhc::kGroup];
    const std::byte* next_strips[mhc::kGroup];
    for (int64_t token = 0; token < count_; ++token) {
      strips[token] = span.read(tokens_[token], tile.count, buffers_ + token * kStrip);
      // After the last strip comes the first of the next block.
      next_strips[token] = offset_by(next.start<T>(tokens_[token]), next_at == 0 ? count_ * job_.token_step : 0);
    }
    const W* gamma = gamma_ ? span.read(gamma_, tile.count, weight_buffers_[kTileOutputs]) : nullptr;

    const int64_t token_tiles = count_ / kTileTokens + count_ % kTileTokens;
    Shares token_shares(next_strips, count_, groups_ * token_tiles);
    for (int64_t group = 0, output = 0; group < groups_; ++group) {
      const int64_t height = height_of(group);
      read_weights(tile, output, height, {0, at, span.count, length_}, gamma);
      const bool is_last = group + 1 == groups_;
      const int64_t next_height = height_of(is_last ? 0 : group + 1);
      const std::byte* next_weights[kTileOutputs];
      for (int64_t row = 0; row < next_height; ++row)
        next_weights[row] = is_last ? fn_.row(row).from(next_at).data : fn_.row(output + height + row).from(at).data;
      Shares weight_shares(next_weights, next_height, token_tiles);
      for (int64_t token = 0; token < count_;) {
        tile.tokens = strips + token;
        tile.sums = sums_ + token * sum_pitch_ + (output + 1) * kLanes<T>;
        tile.next_tokens = token_shares.next();
        tile.next_weights = weight_shares.next();
        if (token + kTileTokens <= count_) {
          multiply<kTileTokens>(tile, height, group == 0);
          token += kTileTokens;
        } else {
          multiply<1>(tile, height, group == 0);
          ++token;
        }
      }
      output += height;
    }
  }

  // The outputs after the first group's are shared out evenly.
  int64_t height_of(int64_t group) const { return group == 0 ? first_height_ : height_ + (group <= taller_ ? 1 : 0); }

  const Projection& job_;
  const int64_t count_, length_, sum_pitch_;
  const int64_t first_height_ = job_.outputs >= kOutputsBesideSquares ? kOutputsBesideSquares : 0;
  const int64_t groups_ = 1 + divide_up(job_.outputs - first_height_, kTileOutputs);
  const int64_t height_ = (job_.outputs - first_height_) / std::max<int64_t>(groups_ - 1, 1);
  const int64_t taller_ = job_.outputs - first_height_ - height_ * (groups_ - 1);
  const Matrix fn_, gamma_;
  W* const sums_;
  T* const buffers_;
  Matrix tokens_[mhc::kGroup];
  HWY_ALIGN W weight_buffers_[kTileOutputs + 1][kStrip];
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
