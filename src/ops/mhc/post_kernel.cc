// A token goes by in tiles of columns. The sources of a tile are widened once, into the first-level cache. Each
// result row then takes one sweep over them, which also yields that row's dots: it reads one row from memory and
// writes one, so memory traffic is spread evenly over the arithmetic, and the code is the same for any number of
// streams.

#include "ops/mhc/post_kernel.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/mhc/post_kernel.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "ops/common/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {
namespace {

// One token of a `Stacked`.
struct Rows {
  Matrix streams;
  Row block;
  int64_t stream_count = 0;

  Row operator[](int64_t row) const { return row < stream_count ? streams.row(row) : block; }
};

// Where the next tile of a row starts, relative to this one.
struct Lookahead {
  const std::byte* partner;
  const std::byte* source;
};

// The sources of a tile: for each pack of columns, one pack of each row.
template <class T>
struct Tile {
  using P = Pack<T>;

  Wide<T>* packs;
  int64_t rows;
  int64_t count;

  // Calls `body(packs, column, repeated)` for each pack of columns. A ragged end is a pack that repeats some columns of
  // its neighbour. They are zeroed, lest they count twice, and it goes first, so that its neighbour has the last word.
  template <class Body>
  HWY_INLINE void for_each_pack(const Body& body) const {
    const int64_t whole = count / P::kSize * P::kSize;
    const int64_t height = rows;
    Wide<T>* pack = packs;
    if (whole < count) body(pack + whole * height, count - P::kSize, whole + P::kSize - count);
    for (int64_t column = 0; column < whole; column += P::kSize, pack += P::kSize * height) body(pack, column, 0);
  }

  static HWY_INLINE P load(const T* from, int64_t repeated) {
    return repeated == 0 ? P::load(from) : P::load(from).without_first(repeated);
  }
};

template <class T>
HWY_NOINLINE void widen_row(const Tile<T> tile, int64_t row, const T* from) {
  tile.for_each_pack([=](Wide<T>* packs, int64_t column, int64_t repeated)
                         HWY_ATTR { Tile<T>::load(from + column, repeated).save(packs + row * Pack<T>::kSize); });
}

template <class T>
HWY_NOINLINE void mix(const Tile<T> tile, const Wide<T>* weights, T* result, Lookahead next) {
  using P = Pack<T>;
  tile.for_each_pack([=](const Wide<T>* packs, int64_t column, int64_t /*repeated*/) HWY_ATTR {
    prefetch(next.source, column * sizeof(T));
    prefetch(next.partner, column * sizeof(T));
    P sum = P::all(0);
    for (int64_t row = 0; row < tile.rows; ++row) {
      sum = sum.plus_product(P::all(weights[row]), P::restore(packs + row * P::kSize));
    }
    sum.store(result + column);
  });
}

// The dots with the first `kRows` rows of the tile. With `kMixes` these are all its rows, and `mix` comes with them.
template <int kRows, bool kMixes, class T>
HWY_NOINLINE void dot(const Tile<T> tile, const T* partner, double* totals, const Wide<T>* weights, T* result,
                      Lookahead next) {
  using P = Pack<T>;
  WideVector<T> dots[kRows];
  for (auto& sum : dots) sum = hn::Zero(P::d);
  tile.for_each_pack(
      [&](const Wide<T>* packs, int64_t column, int64_t repeated) HWY_ATTR __attribute__((always_inline)) {
        prefetch(next.source, column * sizeof(T));
        prefetch(next.partner, column * sizeof(T));
        const P own = Tile<T>::load(partner + column, repeated);
        P sum = P::all(0);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          const P source = P::restore(packs + row * P::kSize);
          dots[row] = hn::MulAdd(own.second, source.second, hn::MulAdd(own.first, source.first, dots[row]));
          if constexpr (kMixes) sum = sum.plus_product(P::all(weights[row]), source);
        }
        if constexpr (kMixes) sum.store(result + column);
      });
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) totals[row] += sum_of_lanes(dots[row]);
}

// Computes one row of a tile. `partner` or `result` may be null. Every route adds in the same order.
template <class T>
HWY_INLINE void sweep(Tile<T> tile, const T* partner, double* totals, const Wide<T>* weights, T* result,
                      Lookahead next) {
  if (partner != nullptr && result != nullptr) {
    switch (tile.rows) {
      case 2: return dot<2, true>(tile, partner, totals, weights, result, next);
      case 4: return dot<4, true>(tile, partner, totals, weights, result, next);
      case 6: return dot<6, true>(tile, partner, totals, weights, result, next);
      case 8: return dot<8, true>(tile, partner, totals, weights, result, next);
      default: break;
    }
  }
  if (result != nullptr) mix(tile, weights, result, next);
  if (partner == nullptr) return;
  for (int64_t row = 0; row < tile.rows;) {
    const int64_t group = tile.rows - row >= 4 ? 4 : 1;
    (group == 4 ? dot<4, false, T> : dot<1, false, T>)(tile, partner, totals + row, weights, result, next);
    tile.packs += group * Pack<T>::kSize;
    row += group;
  }
}

template <class T>
class Mixer {
 public:
  Mixer(const MhcPostJob& job, Addresses addresses, std::byte* scratch)
      : job_(job),
        addresses_(addresses),
        packs_(reinterpret_cast<W*>(scratch)),
        totals_(reinterpret_cast<double*>(scratch + job.tile_bytes())),
        weights_(reinterpret_cast<W*>(totals_ + job.result_rows * job.source_rows)) {}

  void run(int64_t first, int64_t last) {
    next_sources_ = locate(job_.sources, first);
    next_partners_ = locate(job_.partners, first);
    for (int64_t token = first; token < last; ++token) {
      sources_ = next_sources_;
      partners_ = next_partners_;
      if (token + 1 < last) {
        next_sources_ = locate(job_.sources, token + 1);
        next_partners_ = locate(job_.partners, token + 1);
      }
      results_ = locate(job_.results, token);
      read_weights(locate(job_.weights, token));
      std::fill_n(totals_, job_.result_rows * job_.source_rows, 0.0);
      for (int64_t column = 0; column < job_.columns; column += job_.tile_columns) run_tile(column);
      write_dots(locate(job_.dots, token));
    }
  }

 private:
  using W = Wide<T>;
  // Rows beyond the eighth stream share writers, which costs them a little speed.
  static constexpr int64_t kStreamWriters = 8;

  Rows locate(const Stacked& stacked, int64_t token) const {
    return {stacked.streams.at(addresses_, token), stacked.block.at(addresses_, token).first, job_.streams};
  }

  void read_weights(const Rows& weights) {
    const int64_t row_step = job_.is_forward ? 1 : job_.source_rows;
    const int64_t stream_step = job_.is_forward ? job_.source_rows : 1;
    for (int64_t row = 0; row < std::max(job_.source_rows, job_.result_rows); ++row) {
      const Row from = weights[row];
      if (!from) continue;
      for (int64_t stream = 0; stream < job_.streams; ++stream)
        weights_[row * row_step + stream * stream_step] = from.at<W>(stream);
    }
  }

  void write_dots(const Rows& dots) const {
    for (int64_t row = 0; row < job_.result_rows; ++row) {
      const Row to = dots[row];
      if (!to) continue;
      for (int64_t stream = 0; stream < job_.streams; ++stream)
        to.at<W>(stream) = static_cast<W>(totals_[row * job_.streams + stream]);
    }
  }

  // Where a row's next tile lies, which may be in the next token.
  const std::byte* after(const Rows& rows, const Rows& next_rows, int64_t row, int64_t column) const {
    const int64_t next = column + job_.tile_columns;
    return next < job_.columns ? rows[row].from(next).data : next_rows[row].data;
  }

  void run_tile(int64_t column) {
    const int64_t count = std::min(job_.tile_columns, job_.columns - column);
    const Tile<T> tile{packs_, job_.source_rows, padded_count<T>(count)};
    for (int64_t row = 0; row < job_.source_rows; ++row) {
      widen_row(tile, row, read_piece(sources_[row].from(column), count, buffer_));
    }
    for (int64_t row = 0; row < job_.result_rows; ++row) {
      const Row partner = partners_[row];
      const Row result = results_[row];
      // With one tile to a row, the streams' rows are written in their order in memory.
      Writer& writer = writers_[row == job_.streams     ? kStreamWriters
                                : count == job_.columns ? 0
                                                        : row % kStreamWriters];
      // The forward pass has no partners but one source too many, which takes their turn.
      const Lookahead next{job_.is_forward ? after(sources_, next_sources_, job_.source_rows - 1, column)
                                           : after(partners_, next_partners_, row, column),
                           after(sources_, next_sources_, std::min(row, job_.source_rows - 1), column)};
      sweep(tile, partner ? read_piece(partner.from(column), count, buffer_) : nullptr,
            totals_ + row * job_.source_rows, weights_ + row * job_.source_rows,
            result ? writer.open<T>(result.from(column), count, job_.streams_results) : nullptr, next);
    }
  }

  const MhcPostJob& job_;
  const Addresses addresses_;
  W* const packs_;
  double* const totals_;
  W* const weights_;

  Rows sources_, partners_, results_, next_sources_, next_partners_;
  T buffer_[kBurstBytes / sizeof(T)];
  Writer writers_[kStreamWriters + 1];
};

template <class T>
void run_tokens(const MhcPostJob& job, Addresses addresses, std::byte* scratch, int64_t first, int64_t last) {
  Mixer<T>(job, addresses, scratch).run(first, last);
}

}  // namespace

void run_mhc_post(const MhcPostJob& job, Addresses addresses, std::byte* scratch, int64_t first, int64_t last) {
  PULLBACK_FOR_FLOAT(job.dtype, run_tokens)(job, addresses, scratch, first, last);
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pullback {

HWY_EXPORT(run_mhc_post);

void mhc_post_tokens(const MhcPostJob& job, Addresses addresses, std::byte* scratch, int64_t first, int64_t last) {
  HWY_DYNAMIC_DISPATCH(run_mhc_post)(job, addresses, scratch, first, last);
}

}  // namespace pullback
#endif
