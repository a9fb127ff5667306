// A token goes by in tiles of columns, small enough to stay in the first-level cache. *Sweeps* cross a tile with a few
// rows in registers: some take dots, and some mix. Each also prefetches a share of the next tile, so that memory is
// busy all the time, and the code is the same for any number of streams.

#include "ops/mhc/post_kernel.h"

#include <algorithm>
#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/mhc/post_kernel.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "ops/mhc/packs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {
namespace {

constexpr int kMaxRows = kHasManyRegisters ? 5 : 4;
constexpr int kMaxSources = kHasManyRegisters ? 4 : 2;

// What all sweeps of a tile share.
template <class T>
struct Sweep {
  int64_t count;
  Upcoming upcoming;

  // Calls `body(column, repeated)` for each pack of columns. A ragged end is a pack that repeats some columns of its
  // neighbour. It goes first, so that its neighbour has the last word.
  template <class Body>
  HWY_INLINE void for_each_pack(const Body& body) const {
    constexpr int64_t kSize = Pack<T>::kSize;
    const int64_t whole = count & -kSize;
    if (whole < count) body(count - kSize, whole + kSize - count);
    for (int64_t column = 0; column < whole; column += kSize) {
      upcoming.prefetch<T>(column);
      body(column, 0);
    }
  }
};

// Adds to a vector of sums for each partner and source. `pitch` lies between the vectors of two partners.
template <int kRows, int kSources, class T>
HWY_NOINLINE void dot(const Sweep<T>& sweep, const T* const* partners, const T* const* sources, Wide<T>* sums,
                      int64_t pitch) {
  using P = Pack<T>;
  WideVector<T> dots[kRows][kSources];
#pragma GCC unroll 5
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int j = 0; j < kSources; ++j) dots[row][j] = hn::Load(P::d, sums + row * pitch + j * kLanes<T>);
  }
  sweep.for_each_pack([&](int64_t column, int64_t repeated) HWY_ATTR __attribute__((always_inline)) {
    // Repeated columns are zeroed on both sides, lest they count twice or meet an infinity.
    const auto load = [=](const T* row) HWY_ATTR __attribute__((always_inline)) {
      return repeated == 0 ? P::load(row + column).in_registers() : P::load(row + column).without_first(repeated);
    };
    P values[kSources];
#pragma GCC unroll 4
    for (int j = 0; j < kSources; ++j) values[j] = load(sources[j]);
#pragma GCC unroll 5
    for (int row = 0; row < kRows; ++row) {
      P partner = load(partners[row]);
#pragma GCC unroll 4
      for (int j = 0; j < kSources; ++j) {
        dots[row][j] =
            hn::MulAdd(partner.second, values[j].second, hn::MulAdd(partner.first, values[j].first, dots[row][j]));
      }
    }
  });
#pragma GCC unroll 5
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int j = 0; j < kSources; ++j) hn::Store(dots[row][j], P::d, sums + row * pitch + j * kLanes<T>);
  }
}

template <class T>
struct Mixture {
  const T* const* sources;
  int64_t source_rows;
  const Wide<T>* weights;  // Those of one source are neighbours.
  int64_t pitch;
  T* results[kMaxRows];
  bool streams;
};

template <int kRows, class T>
HWY_NOINLINE void mix(const Sweep<T>& sweep, const Mixture<T>& given) {
  using P = Pack<T>;
  const T* const* const sources = given.sources;
  const int64_t source_rows = given.source_rows;
  const int64_t pitch = given.pitch;
  sweep.for_each_pack([&](int64_t column, int64_t /*repeated*/) HWY_ATTR __attribute__((always_inline)) {
    P sums[kRows];
#pragma GCC unroll 5
    for (int row = 0; row < kRows; ++row) sums[row] = P::all(0);
    const Wide<T>* weights = given.weights;
    for (int64_t j = 0; j < source_rows; ++j, weights += pitch) {
      P source = P::load(sources[j] + column).in_registers();
#pragma GCC unroll 5
      for (int row = 0; row < kRows; ++row) sums[row] = sums[row].plus_product(P::all(weights[row]), source);
    }
    if (given.streams) {
#pragma GCC unroll 5
      for (int row = 0; row < kRows; ++row) sums[row].stream(given.results[row] + column);
    } else {
#pragma GCC unroll 5
      for (int row = 0; row < kRows; ++row) sums[row].store(given.results[row] + column);
    }
  });
}

template <class T, class = std::make_integer_sequence<int, kMaxRows>>
struct Sweeps;

// By the number of rows, less one.
template <class T, int... kIndex>
struct Sweeps<T, std::integer_sequence<int, kIndex...>> {
  static constexpr std::array kWideDots = {dot<kIndex + 1, kMaxSources, T>...};
  static constexpr std::array kNarrowDots = {dot<kIndex + 1, 2, T>...};
  static constexpr std::array kMixes = {mix<kIndex + 1, T>...};
};

// The rows of a `Stacked` that are present, in groups of nearly equal size.
struct Groups {
  Groups(const Stacked& stacked, int64_t streams)
      : first(stacked.streams ? 0 : streams),
        last(stacked.block ? streams + 1 : streams),
        count(divide_up(last - first, kMaxRows)),
        height(divide_up(last - first, std::max<int64_t>(count, 1))) {}

  int64_t first, last, count, height;
};

// One token of a `Stacked`.
struct Rows {
  Matrix streams;
  Row block;
  int64_t stream_count = 0;

  Row operator[](int64_t row) const { return row < stream_count ? streams.row(row) : block; }
};

template <class T>
class Mixer {
 public:
  Mixer(const MhcPostJob& job, Addresses addresses, std::byte* scratch)
      : job_(job),
        addresses_(addresses),
        partner_groups_(job.partners, job.streams),
        result_groups_(job.results, job.streams),
        sum_pitch_(job.sum_columns() * kLanes<T>),
        sums_(reinterpret_cast<W*>(scratch)),
        buffers_(reinterpret_cast<T*>(scratch + job.buffers_offset())),
        pieces_(reinterpret_cast<const T**>(scratch + job.pointers_offset())),
        upcoming_(reinterpret_cast<const std::byte**>(pieces_ + job.input_rows() + 1)),
        totals_(reinterpret_cast<double*>(scratch + job.totals_offset())),
        weights_(reinterpret_cast<W*>(totals_ + job.result_rows * job.source_rows)) {}

  void run(int64_t first, int64_t last) {
    // No lane adds more than this many terms, or a tile's, before they move to a total in double.
    constexpr int64_t kLongestSum = 512;
    const int64_t block = std::max<int64_t>(kLongestSum * kLanes<T> / job_.tile_columns, 1) * job_.tile_columns;
    next_sources_ = locate(job_.sources, first);
    next_partners_ = locate(job_.partners, first);
    for (int64_t token = first; token < last; ++token) {
      sources_ = next_sources_;
      partners_ = next_partners_;
      if (token + 1 < job_.tokens) {
        next_sources_ = locate(job_.sources, token + 1);
        next_partners_ = locate(job_.partners, token + 1);
      }
      results_ = locate(job_.results, token);
      read_weights(locate(job_.weights, token));
      if (!job_.is_forward) std::fill_n(totals_, job_.result_rows * job_.source_rows, 0.0);
      for (int64_t column = 0; column < job_.columns;) {
        std::fill(sums_ + partner_groups_.first * sum_pitch_, sums_ + partner_groups_.last * sum_pitch_, W{0});
        for (const int64_t end = std::min(column + block, job_.columns); column < end; column += job_.tile_columns)
          run_tile(column);
        add_sums();
      }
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
    const int64_t row_step = job_.is_forward ? job_.result_rows : 1;
    const int64_t stream_step = job_.is_forward ? 1 : job_.result_rows;
    for (int64_t row = 0; row < std::max(job_.source_rows, job_.result_rows); ++row) {
      const Row from = weights[row];
      if (!from) continue;
      for (int64_t stream = 0; stream < job_.streams; ++stream)
        weights_[row * row_step + stream * stream_step] = from.at<W>(stream);
    }
  }

  void add_sums() {
    for (int64_t row = partner_groups_.first; row < partner_groups_.last; ++row) {
      for (int64_t j = 0; j < job_.streams; ++j)
        totals_[row * job_.streams + j] += sum_of_lanes(hn::Load(Pack<T>::d, sums_ + row * sum_pitch_ + j * kLanes<T>));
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

  // Fills `pieces_` with the sources, one to spare, and the partners, and `upcoming_` with their next tiles.
  int64_t read_pieces(int64_t column, int64_t count) {
    const int64_t next = column + job_.tile_columns;
    int64_t input = 0;
    const auto read = [&](const Rows& rows, const Rows& next_rows, int64_t row) HWY_ATTR {
      const Row from = rows[row];
      upcoming_[input] = next < job_.columns ? from.from(next).data : next_rows[row].data;
      return read_piece(from.from(column), count, buffers_ + input++ * job_.tile_columns);
    };
    const T** piece = pieces_;
    for (int64_t row = 0; row < job_.source_rows; ++row) *piece++ = read(sources_, next_sources_, row);
    // An odd source is paired with a repeat of the first, whose sums are never read.
    *piece++ = pieces_[0];
    for (int64_t row = partner_groups_.first; row < partner_groups_.last; ++row)
      *piece++ = read(partners_, next_partners_, row);
    return input;
  }

  void open_results(Mixture<T>& mixture, int64_t first, int64_t rows, int64_t column, int64_t count) {
    const auto writer_of = [&](int64_t row) -> Writer& {
      return writers_[row == job_.streams ? kStreamWriters : row % kStreamWriters];
    };
    mixture.streams = job_.streams_results && (kStreamsRowsInTurn || rows == 1);
    for (int64_t row = 0; row < rows && mixture.streams; ++row) {
      const Row result = results_[first + row].from(column);
      mixture.streams = writer_of(first + row).template lets_stream<T>(result, count);
      mixture.results[row] = &result.at<T>(0);
    }
    if (mixture.streams) return;
    // Short rows that follow each other in memory leave as one piece.
    int64_t joined = 0;
    if (count >= Pack<T>::kSize && results_.streams.first.stride == sizeof(T) && count == job_.columns &&
        rows * count * int64_t{sizeof(T)} <= kStageBytes && results_.streams.pitch == count * int64_t{sizeof(T)}) {
      joined = std::min(rows, job_.streams - first);
      T* piece = joined == 0 ? nullptr : writers_[0].open<T>(results_[first], joined * count, job_.streams_results);
      for (int64_t row = 0; row < joined; ++row) mixture.results[row] = piece + row * count;
    }
    for (int64_t row = joined; row < rows; ++row)
      mixture.results[row] =
          writer_of(first + row).template open<T>(results_[first + row].from(column), count, job_.streams_results);
  }

  void run_tile(int64_t column) {
    const int64_t count = std::min(job_.tile_columns, job_.columns - column);
    const int64_t inputs = read_pieces(column, count);
    Shares shares(upcoming_, inputs,
                  partner_groups_.count * divide_up(job_.streams, kMaxSources) + result_groups_.count);
    const auto next_sweep = [&]() HWY_ATTR { return Sweep<T>{padded_count<T>(count), shares.next()}; };

    const T* const* partners = pieces_ + job_.source_rows + 1;
    for (int64_t row = partner_groups_.first; row < partner_groups_.last; row += partner_groups_.height) {
      const int64_t rows = std::min(partner_groups_.height, partner_groups_.last - row);
      for (int64_t j = 0; j < job_.streams; j += kMaxSources) {
        const auto& dots = job_.streams - j > 2 ? Sweeps<T>::kWideDots : Sweeps<T>::kNarrowDots;
        dots[rows - 1](next_sweep(), partners, pieces_ + j, sums_ + row * sum_pitch_ + j * kLanes<T>, sum_pitch_);
      }
      partners += rows;
    }
    for (int64_t row = result_groups_.first; row < result_groups_.last; row += result_groups_.height) {
      const int64_t rows = std::min(result_groups_.height, result_groups_.last - row);
      Mixture<T> mixture{pieces_, job_.source_rows, weights_ + row, job_.result_rows};
      open_results(mixture, row, rows, column, count);
      Sweeps<T>::kMixes[rows - 1](next_sweep(), mixture);
    }
  }

  const MhcPostJob& job_;
  const Addresses addresses_;
  const Groups partner_groups_, result_groups_;
  const int64_t sum_pitch_;
  W* const sums_;
  T* const buffers_;
  const T** const pieces_;
  const std::byte** const upcoming_;
  double* const totals_;
  W* const weights_;

  Rows sources_, partners_, results_, next_sources_, next_partners_;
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
