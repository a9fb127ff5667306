// Modulate and the gated residual, in both directions.

#include "ops/modulate/job.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/modulate/modulate_kernel.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "ops/modulate/bands-inl.h"
#include "ops/modulate/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {
namespace {

template <class T>
class Modulator {
 public:
  Modulator(const ModulateJob& job, const ModulateMemory& memory)
      : job_(job), tile_(job, memory), result_(job.streams) {}

  void run_task(int64_t task) {
    tile_.run_task(task, [&](int64_t first, int64_t last) HWY_ATTR {
      source_.select(tile_.locate(job_.source));
      other_.select(tile_.locate(job_.addend ? job_.addend : job_.partner));
      result_.select(tile_.locate(job_.result), tile_.columns());
      const Bands<T, kBandRows> bands(first, last, tile_.columns());
      for (int64_t index = 0; index < bands.count(); ++index) {
        const Band band = bands[index];
        tile_.count_rows(band.size);
        band.size == 1 ? run_band<1>(bands, band) : run_band<kBandRows>(bands, band);
      }
    });
  }

 private:
  using W = Wide<T>;
  using P = Pack<T>;
  // Four rows of 32-bit elements crowd the sums out of the first-level cache, which costs a sixth of the speed.
  static constexpr int64_t kBandRows = sizeof(T) == 2 ? 4 : 2;

  template <int64_t kRows>
  HWY_NOINLINE void run_band(const Bands<T, kBandRows>& bands, const Band& band) {
    const W* const factor = tile_.factor();
    const W* const shift = tile_.shift();
    W* const products = tile_.sum(0);
    W* const plain = tile_.sum(1);
    const bool has_addend = static_cast<bool>(job_.addend);
    bands.for_each_piece([&](const Piece& piece) HWY_ATTR {
      const BandInput<T> sources = source_.read(band, piece);
      const BandInput<T> others = other_.read(band, piece);
      const auto results = result_.template open<kRows>(band, piece);
      for_each_pack<T>(piece, [&](int64_t slot, int64_t at) HWY_ATTR {
        P source[kRows];
#pragma GCC unroll 4
        for (int64_t row = 0; row < kRows; ++row) source[row] = sources.load_and_prefetch(row, at);
        if (products != nullptr) {
          P sum = P::restore(products + slot);
#pragma GCC unroll 4
          for (int64_t row = 0; row < kRows; ++row)
            sum = sum.plus_product(source[row], others.load_and_prefetch(row, at));
          sum.save(products + slot);
        }
        if (plain != nullptr) {
          P sum = P::restore(plain + slot);
#pragma GCC unroll 4
          for (int64_t row = 0; row < kRows; ++row) sum = sum.plus(source[row]);
          sum.save(plain + slot);
        }
        if (!results) return;
        P multiplier = P::restore(factor + slot);
        if (has_addend) {
#pragma GCC unroll 4
          for (int64_t row = 0; row < kRows; ++row)
            source[row] = others.load_and_prefetch(row, at).plus_product(source[row], multiplier);
        } else {
          // Minus zero is the one number whose addition keeps the sign of a zero.
          P addend = shift != nullptr ? P::restore(shift + slot) : P::all(W{-0.0});
#pragma GCC unroll 4
          for (int64_t row = 0; row < kRows; ++row) source[row] = addend.plus_product(source[row], multiplier);
        }
        results.store(source, at);
      });
    });
  }

  const ModulateJob& job_;
  Tile<T> tile_;
  BandReader<T, kBandRows> source_;
  BandReader<T, kBandRows> other_;  // The addend going forward, and the partner going backward.
  BandWriter<T, kBandRows> result_;
};

template <class T>
void run_tasks(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last) {
  Modulator<T> modulator(job, memory);
  for (int64_t task = first; task < last; ++task) modulator.run_task(task);
}

}  // namespace

void run_modulate(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last) {
  PULLBACK_FOR_FLOAT(job.dtype, run_tasks)(job, memory, first, last);
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pullback {

HWY_EXPORT(run_modulate);

void modulate_tasks(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last) {
  HWY_DYNAMIC_DISPATCH(run_modulate)(job, memory, first, last);
}

}  // namespace pullback
#endif
