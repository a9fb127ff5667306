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

// One row of a tile. `partner` or `result` may be null.
template <class T>
struct Sweep {
  const Wide<T>* weights;
  const T* partner;
  double* totals;
  T* result;
  bool streams;
  const std::byte* upcoming[2];  // Pieces that later sweeps will read.

  HWY_INLINE void look_ahead(int64_t column) const {
    for (const std::byte* row : upcoming) prefetch(row, column * int64_t{sizeof(T)});
  }

  HWY_INLINE void write(Pack<T> pack, int64_t column) const {
    if (streams) {
      pack.stream(result + column);
    } else {
      pack.store(result + column);
    }
  }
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
HWY_NOINLINE void widen_row(const Tile<T>& tile, int64_t row, const T* from) {
  tile.for_each_pack([=](Wide<T>* packs, int64_t column, int64_t repeated)
                         HWY_ATTR { Tile<T>::load(from + column, repeated).save(packs + row * Pack<T>::kSize); });
}

// `kRows` is the tile's number of rows, or zero for any.
template <int kRows, class T>
HWY_NOINLINE void mix(const Tile<T>& tile, const Sweep<T>& given) {
  using P = Pack<T>;
  Sweep<T> sweep = given;
  const int64_t rows = kRows > 0 ? kRows : tile.rows;
  tile.for_each_pack([=](const Wide<T>* packs, int64_t column, int64_t /*repeated*/) HWY_ATTR
                     __attribute__((always_inline)) {
                       sweep.look_ahead(column);
                       P sum = P::all(0);
                       for (int64_t row = 0; row < rows; ++row)
                         sum = sum.plus_product(P::all(sweep.weights[row]), P::restore(packs + row * P::kSize));
                       sweep.write(sum, column);
                     });
}

// The dots with `kRows` rows of the tile, from row `first`. With `kMixes` these are all its rows, and `mix` is fused
// in.
template <int kRows, bool kMixes, class T>
HWY_NOINLINE void dot(const Tile<T>& tile, const Sweep<T>& given, int64_t first = 0) {
  using P = Pack<T>;
  Sweep<T> sweep = given;
  WideVector<T> dots[kRows];
  WideVector<T> weights[kRows];
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    dots[row] = hn::Zero(P::d);
    weights[row] = hn::Set(P::d, kMixes ? sweep.weights[row] : 0);
  }
  tile.for_each_pack(
      [&](const Wide<T>* packs, int64_t column, int64_t repeated) HWY_ATTR __attribute__((always_inline)) {
        sweep.look_ahead(column);
        P partner = Tile<T>::load(sweep.partner + column, repeated);
        P sum = P::all(0);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          P source = P::restore(packs + (kMixes ? row : first + row) * P::kSize).in_registers();
          dots[row] = hn::MulAdd(partner.second, source.second, hn::MulAdd(partner.first, source.first, dots[row]));
          if constexpr (kMixes) sum = sum.plus_product({weights[row], weights[row]}, source);
        }
        if constexpr (kMixes) sweep.write(sum, column);
      });
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) sweep.totals[first + row] += sum_of_lanes(dots[row]);
}

// The usual numbers of streams have loops of their own. Every route adds in the same order.
template <class T>
HWY_INLINE void run_sweep(const Tile<T>& tile, const Sweep<T>& sweep) {
  if (sweep.partner != nullptr && sweep.result != nullptr) {
    switch (tile.rows) {
      case 2: return dot<2, true>(tile, sweep);
      case 4: return dot<4, true>(tile, sweep);
      case 6: return dot<6, true>(tile, sweep);
      case 8: return dot<8, true>(tile, sweep);
      default: break;
    }
  }
  if (sweep.result != nullptr) {
    switch (tile.rows) {
      case 4 + 1: mix<5>(tile, sweep); break;
      case 6 + 1: mix<7>(tile, sweep); break;
      case 8 + 1: mix<9>(tile, sweep); break;
      default: mix<0>(tile, sweep);
    }
  }
  if (sweep.partner == nullptr) return;
  int64_t row = 0;
  for (; row + 4 <= tile.rows; row += 4) dot<4, false>(tile, sweep, row);
  for (; row < tile.rows; ++row) dot<1, false>(tile, sweep, row);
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

  // Two sweeps ahead is enough. A whole tile ahead crowds the first-level cache, and costs a tenth of the speed.
  const std::byte* later_partner(int64_t row, int64_t column) const {
    const int64_t later = row + 2;
    return later < job_.result_rows ? partners_[later].from(column).data
                                    : after(partners_, next_partners_, later - job_.result_rows, column);
  }

  void run_tile(int64_t column) {
    const int64_t count = std::min(job_.tile_columns, job_.columns - column);
    const Tile<T> tile{packs_, job_.source_rows, padded_count<T>(count)};
    for (int64_t row = 0; row < job_.source_rows; ++row) {
      widen_row(tile, row, read_piece(sources_[row].from(column), count, buffer_));
    }
    for (int64_t row = 0; row < job_.result_rows; ++row) {
      Sweep<T> sweep{.weights = weights_ + row * tile.rows, .totals = totals_ + row * tile.rows};
      if (const Row partner = partners_[row]) sweep.partner = read_piece(partner.from(column), count, buffer_);
      if (const Row result = results_[row].from(column)) {
        // With one tile to a row, the streams' rows are written in their order in memory.
        Writer& writer = writers_[row == job_.streams     ? kStreamWriters
                                  : count == job_.columns ? 0
                                                          : row % kStreamWriters];
        sweep.streams = job_.streams_results && writer.lets_stream<T>(result, count);
        sweep.result = sweep.streams ? &result.at<T>(0) : writer.open<T>(result, count, job_.streams_results);
      }
      sweep.upcoming[0] = after(sources_, next_sources_, std::min(row, tile.rows - 1), column);
      // The forward pass has no partners but one source more than it has sweeps, which takes their turn.
      sweep.upcoming[1] =
          job_.is_forward ? after(sources_, next_sources_, tile.rows - 1, column) : later_partner(row, column);
      run_sweep(tile, sweep);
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
