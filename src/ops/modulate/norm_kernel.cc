// Adaptive layer norm and RMS norm, in both directions.
//
// A row is *measured*, which reads it from memory, and then *applied*, which finds it in the cache. One band is
// measured while the one before it is applied, a piece of each in turn, so that loads and stores flow as evenly as in a
// copy.
//
// Measuring sums d and d * d, where d = (x - pivot) * zoom. The first try has no pivot and no zoom, which serves most
// rows. One whose mean exceeds its deviation is measured again about that mean, so that the variance never cancels,
// and one whose squares leave the range of the arithmetic is measured again with a zoom.

#include <cmath>
#include <limits>
#include <type_traits>

#include "ops/modulate/job.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/modulate/norm_kernel.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "ops/modulate/bands-inl.h"
#include "ops/modulate/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {
namespace {

double read_statistic(Row row, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::Float16: return static_cast<float>(row.at<Float16>(index));
    case DType::BFloat16: return static_cast<float>(row.at<BFloat16>(index));
    case DType::Float32: return row.at<float>(index);
    default: return row.at<double>(index);
  }
}

void write_statistic(Row row, DType dtype, int64_t index, double value) {
  switch (dtype) {
    case DType::Float16: row.at<Float16>(index) = Float16(value); break;
    case DType::BFloat16: row.at<BFloat16>(index) = BFloat16(value); break;
    case DType::Float32: row.at<float>(index) = static_cast<float>(value); break;
    default: row.at<double>(index) = value;
  }
}

// Sums over a row, where e = grad_y * factor.
struct Moments {
  double d = 0, dd = 0, e = 0, ed = 0;
};

template <class T>
class Normalizer {
 public:
  Normalizer(const ModulateJob& job, const ModulateMemory& memory)
      : job_(job),
        norm_(*job.norm),
        memory_(memory),
        is_centred_(norm_.kind == Normalization::Layer),
        has_statistics_(norm_.is_backward && norm_.rstd),
        measures_gradient_(norm_.is_backward && job.result),
        share_(1 / static_cast<double>(job.columns)),
        tile_(job, memory),
        result_(job.streams) {}

  /// For a row that is not one tile. `index` counts the rows of all matrices.
  void save_terms(int64_t index) {
    const int64_t row = index % job_.rows;
    tile_.select(index / job_.rows, 0);
    locate_statistics();
    saved_terms()[index] = settle(row, measure_row(row, first_frame(row)));
  }

  void run_task(int64_t task) {
    tile_.run_task(task, [&](int64_t first, int64_t last) HWY_ATTR { run_rows(first, last); });
  }

 private:
  using W = Wide<T>;
  using P = Pack<T>;
  using Terms = RowTerms<W>;
  static constexpr int64_t kBandRows = 4;

  // A mean square below `kFaint` may have lost terms to underflow, unless the pivot is so large that they are zero.
  static constexpr bool kIsDouble = std::is_same_v<W, double>;
  static constexpr W kZoom = static_cast<W>(kIsDouble ? 0x1p600 : 0x1p80);
  static constexpr double kFaint = kIsDouble ? 0x1p-900 : 0x1p-100;
  static constexpr double kFaintPivot = kIsDouble ? 0x1p-380 : 0x1p-20;
  // A zoom, a pivot near the mean, and two corrections that make it the mean of a constant row.
  static constexpr int kRetries = 4;

  struct Frame {
    W pivot = 0;
    W zoom = 1;
    bool operator==(const Frame&) const = default;
  };

  // `Moments` by lane, over the pieces so far.
  struct LaneMoments {
    WideVector<T> d, dd, e, ed;
  };

  Terms* saved_terms() const { return reinterpret_cast<Terms*>(memory_.terms); }

  void locate_statistics() {
    mean_ = norm_.mean.at(memory_.addresses, tile_.matrix());
    rstd_ = norm_.rstd.at(memory_.addresses, tile_.matrix());
  }

  void locate_inputs() {
    x_.select(tile_.locate(norm_.is_backward ? job_.partner : job_.source));
    if (norm_.is_backward) grad_y_.select(tile_.locate(job_.source));
  }

  HWY_NOINLINE void run_rows(int64_t first, int64_t last) {
    locate_statistics();
    locate_inputs();
    addend_.select(tile_.locate(job_.addend));
    result_.select(tile_.locate(job_.result), tile_.columns());
    const Bands<T, kBandRows> bands(first, last, tile_.columns());
    const bool measures = job_.tiles == 1;
    Band band;
    for (int64_t index = 0; index <= bands.count(); ++index) {
      const Band next = bands[index];
      Frame frames[kBandRows];
      LaneMoments moments[kBandRows];
      Terms* const next_terms = terms_of_bands_[index % 2];
      for (int64_t row = 0; has_statistics_ && row < next.size; ++row) frames[row] = first_frame(next.row(row));
      tile_.count_rows(band.size);
      bands.for_each_piece([&](const Piece& piece) HWY_ATTR {
        if (measures && next.size > 0) measure(next, piece, has_statistics_ ? frames : nullptr, moments);
        // Before the last piece is applied, which hides the wait for the square roots.
        for (int64_t row = 0; piece.is_last && row < next.size; ++row) {
          next_terms[row] = measures ? settle(next.row(row), add_lanes(moments[row]))
                                     : saved_terms()[tile_.matrix() * job_.rows + next.row(row)];
        }
        if (band.size == kBandRows) apply<kBandRows>(band, measures ? next : band, piece);
        if (band.size == 1) apply<1>(band, measures ? next : band, piece);
      });
      terms_ = next_terms;
      band = next;
    }
  }

  HWY_INLINE Frame first_frame(int64_t row) const {
    return {has_statistics_ && mean_ ? static_cast<W>(read_statistic(mean_, norm_.mean.dtype(), row)) : 0};
  }

  // Null `frames` have no pivot and no zoom.
  HWY_INLINE void measure(const Band& band, const Piece& piece, const Frame* frames, LaneMoments* moments) {
    if (!measures_gradient_) return add_piece<false>(band, piece, frames, moments);
    frames == nullptr ? add_piece<true, true>(band, piece, frames, moments)
                      : add_piece<true>(band, piece, frames, moments);
  }

  template <bool kHasGradient, bool kIsPlain = false>
  HWY_NOINLINE void add_piece(const Band& band, const Piece& piece, const Frame* frames, LaneMoments* moments) {
    const BandInput<T> xs = x_.read(band, piece);
    const BandInput<T> grads = kHasGradient ? grad_y_.read(band, piece) : BandInput<T>();
    const W* const factor = tile_.factor() + piece.column;
    const int64_t count = piece.count;
    for (int64_t row = 0; row < band.size; ++row) {
      const Frame frame = frames == nullptr ? Frame() : frames[row];
      P zoom = P::all(frame.zoom);
      P start = P::all(-frame.pivot * frame.zoom);
      P sum_d = P::all(0), sum_dd = sum_d, sum_e = sum_d, sum_ed = sum_d;
      const auto add = [&]([[maybe_unused]] int64_t slot, int64_t at, const auto& trim) HWY_ATTR {
        P x = xs.load_and_prefetch(row, at);
        P deviation = trim(kIsPlain ? x : start.plus_product(x, zoom));
        sum_d = sum_d.plus(deviation);
        sum_dd = sum_dd.plus_product(deviation, deviation);
        if constexpr (kHasGradient) {
          P e = trim(grads.load_and_prefetch(row, at).times(P::restore(factor + slot)));
          sum_e = sum_e.plus(e);
          sum_ed = sum_ed.plus_product(e, deviation);
        }
      };
      int64_t slot = 0;
      for (; slot + P::kSize <= count; slot += P::kSize) add(slot, slot, [](P pack) HWY_ATTR { return pack; });
      if (slot == 0) {
        add(0, 0, [&](P pack) HWY_ATTR { return pack.minus(pack.without_first(count)); });
      } else if (slot < count) {
        add(slot, count - P::kSize, [&](P pack) HWY_ATTR { return pack.without_first(slot + P::kSize - count); });
      }
      const auto join = [&](WideVector<T>& total, P sum) HWY_ATTR {
        const auto both = hn::Add(sum.first, sum.second);
        total = piece.column == 0 ? both : hn::Add(total, both);
      };
      join(moments[row].d, sum_d);
      join(moments[row].dd, sum_dd);
      if constexpr (kHasGradient) {
        join(moments[row].e, sum_e);
        join(moments[row].ed, sum_ed);
      }
    }
  }

  HWY_INLINE Moments add_lanes(const LaneMoments& lanes) const {
    if (!measures_gradient_) return {sum_of_lanes(lanes.d), sum_of_lanes(lanes.dd)};
    return {sum_of_lanes(lanes.d), sum_of_lanes(lanes.dd), sum_of_lanes(lanes.e), sum_of_lanes(lanes.ed)};
  }

  HWY_NOINLINE Moments measure_row(int64_t row, Frame frame) {
    Moments total;
    for (int64_t tile = 0; tile < job_.tiles; ++tile) {
      if (job_.tiles > 1) {
        tile_.select(tile_.matrix(), tile);
        locate_inputs();
        if (measures_gradient_) tile_.load_coefficients();
      }
      const Bands<T, kBandRows> bands(row, row + 1, tile_.columns());
      LaneMoments lanes;
      bands.for_each_piece([&](const Piece& piece) HWY_ATTR { measure(bands[0], piece, &frame, &lanes); });
      const Moments part = add_lanes(lanes);
      total = {total.d + part.d, total.dd + part.dd, total.e + part.e, total.ed + part.ed};
    }
    return total;
  }

  // The mean of d, and its variance or mean square.
  HWY_INLINE double drift_of(const Moments& moments) const { return is_centred_ ? moments.d * share_ : 0; }
  HWY_INLINE double variance_of(const Moments& moments) const {
    return moments.dd * share_ - drift_of(moments) * drift_of(moments);
  }

  // `moments` are those in the row's first frame.
  HWY_INLINE Terms settle(int64_t row, const Moments& moments) {
    if (has_statistics_) {
      return conclude(row, first_frame(row), moments, 0, read_statistic(rstd_, norm_.rstd.dtype(), row));
    }
    const double drift = drift_of(moments);
    const double variance = variance_of(moments);
    const double square = variance + norm_.eps;
    if (HWY_LIKELY(drift * drift <= variance && square >= kFaint && square <= std::numeric_limits<W>::max())) {
      return conclude(row, {}, moments, drift, 1 / std::sqrt(static_cast<W>(square)));
    }
    return settle_slowly(row, moments);
  }

  HWY_NOINLINE Terms settle_slowly(int64_t row, Moments moments) {
    Frame frame;
    for (int retry = 0; retry < kRetries; ++retry) {
      const double drift = drift_of(moments);
      Frame better = frame;
      if (!std::isfinite(moments.dd)) {
        better.zoom = 1 / kZoom;
      } else if (frame.zoom == 1 && moments.dd * share_ + norm_.eps < kFaint && std::abs(frame.pivot) < kFaintPivot) {
        better.zoom = kZoom;
      } else if (drift * drift > variance_of(moments)) {
        better.pivot = static_cast<W>(frame.pivot + drift / frame.zoom);
      }
      if (better == frame) break;
      frame = better;
      moments = measure_row(row, frame);
    }
    const double deviation = std::sqrt(std::max(variance_of(moments), 0.0)) / frame.zoom;
    return conclude(row, frame, moments, drift_of(moments), 1 / std::hypot(deviation, std::sqrt(norm_.eps)));
  }

  HWY_INLINE Terms conclude(int64_t row, Frame frame, const Moments& moments, double drift, double rstd) const {
    Terms terms{frame.pivot, static_cast<W>(rstd), static_cast<W>(-drift / frame.zoom * rstd)};
    if (!norm_.is_backward) {
      if (mean_) write_statistic(mean_, norm_.mean.dtype(), row, frame.pivot + drift / frame.zoom);
      if (rstd_) write_statistic(rstd_, norm_.rstd.dtype(), row, rstd);
      return terms;
    }
    const double mean_e = is_centred_ ? moments.e * share_ : 0;
    const double mean_ed = moments.ed * share_ - drift * mean_e;
    terms.lift = static_cast<W>(-mean_e);
    terms.slope = static_cast<W>(-mean_ed / frame.zoom * rstd);
    // A lone column's z is always zero. Its gradient should be too, rather than a rounding error times a large rstd.
    terms.gain = is_centred_ && job_.columns == 1 && !has_statistics_ ? 0 * terms.rstd : terms.rstd;
    return terms;
  }

  static HWY_INLINE P normalize(P x, const Terms& terms) {
    return P::all(terms.offset).plus_product(x.minus(P::all(terms.pivot)), P::all(terms.rstd));
  }

  template <int64_t kRows>
  HWY_INLINE void apply(const Band& band, const Band& leader, const Piece& piece) {
    norm_.is_backward ? apply_backward<kRows>(band, leader, piece) : apply_forward<kRows>(band, leader, piece);
  }

  template <int64_t kRows>
  HWY_NOINLINE void apply_forward(const Band& band, const Band& leader, const Piece& piece) {
    const BandInput<T> xs = x_.read_behind(band, leader, piece);
    const auto results = result_.template open<kRows>(band, piece);
    const W* const factor = tile_.factor();
    const W* const shift = tile_.shift();
    const Terms* const terms = terms_;
    for_each_pack<T>(piece, [&](int64_t slot, int64_t at) HWY_ATTR {
      P multiplier = P::restore(factor + slot);
      P addend = shift != nullptr ? P::restore(shift + slot) : P::all(W{-0.0});
      P y[kRows];
#pragma GCC unroll 4
      for (int64_t row = 0; row < kRows; ++row) {
        y[row] = addend.plus_product(normalize(xs.load_and_prefetch(row, at), terms[row]), multiplier);
      }
      results.store(y, at);
    });
  }

  template <int64_t kRows>
  HWY_NOINLINE void apply_backward(const Band& band, const Band& leader, const Piece& piece) {
    const BandInput<T> xs = x_.read_behind(band, leader, piece);
    const BandInput<T> grads = grad_y_.read_behind(band, leader, piece);
    const BandInput<T> addends = addend_.read(band, piece);
    const auto results = result_.template open<kRows>(band, piece);
    const W* const factor = tile_.factor();
    W* const products = tile_.sum(0);
    W* const plain = tile_.sum(1);
    const Terms* const band_terms = terms_;
    for_each_pack<T>(piece, [&](int64_t slot, int64_t at) HWY_ATTR {
      P product_sum = products != nullptr ? P::restore(products + slot) : P::all(0);
      P plain_sum = plain != nullptr ? P::restore(plain + slot) : P::all(0);
      P multiplier = results ? P::restore(factor + slot) : P::all(0);
      P grad_x[kRows];
#pragma GCC unroll 4
      for (int64_t row = 0; row < kRows; ++row) {
        const Terms& terms = band_terms[row];
        P z = normalize(xs.load_and_prefetch(row, at), terms);
        P grad = grads.load_and_prefetch(row, at);
        product_sum = product_sum.plus_product(grad, z);
        plain_sum = plain_sum.plus(grad);
        P centred = P::all(terms.lift).plus_product(grad, multiplier);
        grad_x[row] = centred.plus_product(z, P::all(terms.slope)).times(P::all(terms.gain));
      }
      if (products != nullptr) product_sum.save(products + slot);
      if (plain != nullptr) plain_sum.save(plain + slot);
      if (addends) {
#pragma GCC unroll 4
        for (int64_t row = 0; row < kRows; ++row) grad_x[row] = grad_x[row].plus(addends.load_and_prefetch(row, at));
      }
      if (results) results.store(grad_x, at);
    });
  }

  const ModulateJob& job_;
  const ModulateJob::Norm& norm_;
  const ModulateMemory& memory_;
  const bool is_centred_;
  const bool has_statistics_;
  const bool measures_gradient_;
  const double share_;  // Of one element in a row's mean.

  Tile<T> tile_;
  Row mean_, rstd_;
  Terms terms_of_bands_[2][kBandRows];
  const Terms* terms_ = nullptr;  // Of the band that is being applied.
  BandReader<T, kBandRows> x_, grad_y_, addend_;
  BandWriter<T, kBandRows> result_;
};

template <class T>
void run_items(const ModulateJob& job, const ModulateMemory& memory, bool are_rows, int64_t first, int64_t last) {
  Normalizer<T> normalizer(job, memory);
  for (int64_t item = first; item < last; ++item) are_rows ? normalizer.save_terms(item) : normalizer.run_task(item);
}

}  // namespace

void run_norm(const ModulateJob& job, const ModulateMemory& memory, bool are_rows, int64_t first, int64_t last) {
  PULLBACK_FOR_FLOAT(job.dtype, run_items)(job, memory, are_rows, first, last);
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pullback {

HWY_EXPORT(run_norm);

void measure_rows(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last) {
  HWY_DYNAMIC_DISPATCH(run_norm)(job, memory, true, first, last);
}

void normalize_tasks(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last) {
  HWY_DYNAMIC_DISPATCH(run_norm)(job, memory, false, first, last);
}

}  // namespace pullback
#endif
