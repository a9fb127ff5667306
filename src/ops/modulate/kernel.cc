// Rows go by in bands of a few, so that the factor and the running sums of a pack of columns are loaded once for the
// band. Scratch rows hold whole packs; where the tile has a ragged end, the last pack repeats some columns.

#include "ops/modulate/kernel.h"

#include <algorithm>
#include <functional>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/modulate/kernel.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "ops/common/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {
namespace {

template <class T>
class Modulator {
 public:
  Modulator(const ModulateJob& job, const ModulateMemory& memory)
      : job_(job),
        memory_(memory),
        factor_(reinterpret_cast<W*>(memory.scratch)),
        shift_(factor_ + job.scratch_columns),
        sums_{shift_ + job.scratch_columns, shift_ + 2 * job.scratch_columns},
        totals_{reinterpret_cast<double*>(sums_[1] + job.scratch_columns),
                reinterpret_cast<double*>(sums_[1] + job.scratch_columns) + job.scratch_columns} {}

  void run_segment(int64_t task) {
    select_tile(task / job_.segments);
    source_ = locate(job_.source);
    partner_ = locate(job_.partner);
    result_ = locate(job_.result);
    if (result_) widen(locate(job_.scale).first, job_.scale ? job_.scale_offset : 1, factor_);
    if (job_.shift) widen(locate(job_.shift).first, 0, shift_);

    const int64_t first = task % job_.segments * job_.segment_rows;
    const int64_t last = (task + 1) % job_.segments == 0 ? job_.rows : first + job_.segment_rows;
    const bool has_totals = last - first > ModulateJob::kBlockRows;
    clear(sums_);
    if (has_totals) clear(totals_);
    for (int64_t row = first; row < last; row += ModulateJob::kBlockRows) {
      run_block(row, std::min(row + ModulateJob::kBlockRows, last));
      if (has_totals) {
        for (int sum = 0; sum < 2; ++sum) add_to_total(sum, sums_[sum]);
        clear(sums_);
      }
    }
    for (int sum = 0; sum < 2; ++sum) {
      if (!job_.sums[sum]) continue;
      if (has_totals) std::copy_n(totals_[sum], slots_, sums_[sum]);
      if (job_.segments > 1) {
        std::copy_n(sums_[sum], slots_, partial(task, sum));
      } else {
        write_sum(sum);
      }
    }
  }

  void run_total(int64_t tile) {
    select_tile(tile);
    clear(totals_);
    for (int sum = 0; sum < 2; ++sum) {
      if (!job_.sums[sum]) continue;
      for (int64_t segment = 0; segment < job_.segments; ++segment) {
        add_to_total(sum, partial(tile * job_.segments + segment, sum));
      }
      std::copy_n(totals_[sum], slots_, sums_[sum]);
      write_sum(sum);
    }
  }

 private:
  using W = Wide<T>;
  using P = Pack<T>;
  static constexpr int64_t kSize = sizeof(T);
  static constexpr int64_t kBandRows = 2;
  static constexpr int64_t kPiece = kBurstBytes / kSize;

  // One piece of each row of a band, in an input.
  struct Pieces {
    const T* first;
    int64_t pitch;  // In elements.
    int64_t ahead;  // In bytes.

    HWY_INLINE const T* at(int64_t row, int64_t column) const { return first + row * pitch + column; }
  };

  void select_tile(int64_t tile) {
    batch_ = tile / job_.tiles;
    first_column_ = tile % job_.tiles * ModulateJob::kTileColumns;
    columns_ = std::min(ModulateJob::kTileColumns, job_.columns - first_column_);
    slots_ = round_up(columns_, P::kSize);
  }

  Matrix locate(const Matrices& matrices) const {
    const Matrix matrix = matrices.at(memory_.addresses, batch_);
    return {matrix.first.from(first_column_), matrix.pitch};
  }

  W* partial(int64_t task, int sum) const {
    return reinterpret_cast<W*>(memory_.partials + task * job_.partial_bytes()) +
           (job_.sums[0] ? sum : 0) * job_.scratch_columns;
  }

  template <class Number>
  void clear(Number* const (&rows)[2]) const {
    for (int sum = 0; sum < 2; ++sum) {
      if (job_.sums[sum]) std::fill_n(rows[sum], slots_, Number{0});
    }
  }

  void add_to_total(int sum, const W* HWY_RESTRICT values) const {
    if (!job_.sums[sum]) return;
    double* HWY_RESTRICT total = totals_[sum];
    std::transform(values, values + slots_, total, total, std::plus<double>());
  }

  // An absent row counts as zero.
  void widen(Row row, W offset, W* to) {
    if (!row) {
      std::fill_n(to, slots_, offset);
      return;
    }
    for (int64_t column = 0; column < columns_; column += kPiece) {
      const int64_t count = std::min(kPiece, columns_ - column);
      const T* from = read_piece(row.from(column), count, buffers_[0]);
      for (int64_t slot = 0; slot < count; slot += P::kSize) {
        P values = P::load(from + std::min(slot, padded_count<T>(count) - P::kSize));
        (offset == 0 ? values : values.plus(P::all(offset))).save(to + column + slot);
      }
    }
  }

  void write_sum(int sum) {
    const Row row = locate(job_.sums[sum]).first;
    for (int64_t column = 0; column < columns_; column += kPiece) {
      const int64_t count = std::min(kPiece, columns_ - column);
      T* to = sum_writer_.open<T>(row.from(column), count, false);
      for (int64_t slot = 0; slot < count; slot += P::kSize) {
        P::restore(sums_[sum] + column + slot).store(to + std::min(slot, padded_count<T>(count) - P::kSize));
      }
    }
  }

  void run_block(int64_t first, int64_t last) {
    const int64_t rest = last - (last - first) % kBandRows;
    if (job_.result && job_.sum_count() == 2) {
      run_bands<true, kBandRows>(first, rest);
    } else {
      run_bands<false, kBandRows>(first, rest);
    }
    run_bands<false, 1>(rest, last);
  }

  template <bool kIsWhole, int64_t kRows>
  HWY_NOINLINE void run_bands(int64_t first, int64_t last) {
    const int64_t columns = columns_;
    const bool streams = job_.streams;
    // Short rows that touch must share a writer, or most cache lines would be split between two.
    const bool is_joined =
        result_.first.stride == kSize && result_.pitch == columns * kSize && columns >= P::kSize && columns <= kPiece;
    // Long rows prefetch their next piece, and short ones the same piece of a later band.
    const bool is_long = columns > 3 * kPiece;
    const int64_t rows_ahead = divide_up(kPiece, columns) * kRows;
    for (int64_t top = first; top < last; top += kRows) {
      for (int64_t column = 0; column < columns; column += kPiece) {
        const int64_t count = std::min(kPiece, columns - column);
        const auto read = [&](const Matrix& matrix, T* buffer) HWY_ATTR {
          int64_t ahead = rows_ahead * matrix.pitch;
          if (is_long) ahead = column + kPiece < columns ? kBurstBytes : ahead - column * kSize;
          const T* piece = read_piece(matrix.row(top).from(column), count, buffer);
          if (HWY_LIKELY(piece != buffer)) return Pieces{piece, matrix.pitch / kSize, ahead};
          for (int64_t row = 1; row < kRows; ++row)
            read_piece(matrix.row(top + row).from(column), count, buffer + row * kPiece);
          return Pieces{buffer, kPiece, 0};
        };
        T* results[kRows] = {};
        if (result_) {
#pragma GCC unroll 4
          for (int64_t row = 0; row < kRows; ++row) {
            results[row] = is_joined && row > 0
                               ? results[0] + row * count
                               : writers_[row].template open<T>(result_.row(top + row).from(column),
                                                                is_joined ? kRows * count : count, streams);
          }
        }
        sweep<kIsWhole>(read(source_, buffers_[0]), partner_ ? read(partner_, buffers_[1]) : Pieces{}, results, column,
                        padded_count<T>(count));
      }
    }
  }

  // `kIsWhole` promises a backward pass with all three gradients, which spares the loop its tests.
  template <bool kIsWhole, int64_t kRows>
  HWY_INLINE void sweep(Pieces sources, Pieces partners, T* const (&results)[kRows], int64_t column,
                        int64_t count) const {
    const bool has_result = kIsWhole || job_.result;
    const bool has_shift = !kIsWhole && job_.shift;
    const bool has_products = kIsWhole || job_.sums[0];
    const bool has_plain = kIsWhole || job_.sums[1];
    const W* const factor = factor_ + column;
    const W* const shift = shift_ + column;
    W* const products = sums_[0] + column;
    W* const plain = sums_[1] + column;
    const auto run_pack = [&](int64_t slot, int64_t at, bool prefetches) HWY_ATTR __attribute__((always_inline)) {
      P source[kRows];
      for (int64_t row = 0; row < kRows; ++row) {
        if (prefetches) prefetch(sources.at(row, at), sources.ahead);
        if (prefetches && has_products) prefetch(partners.at(row, at), partners.ahead);
        source[row] = P::load(sources.at(row, at));
      }
      if (has_products) {
        P sum = P::restore(products + slot);
        for (int64_t row = 0; row < kRows; ++row) sum = sum.plus_product(source[row], P::load(partners.at(row, at)));
        sum.save(products + slot);
      }
      if (has_plain) {
        P sum = P::restore(plain + slot);
        for (int64_t row = 0; row < kRows; ++row) sum = sum.plus(source[row]);
        sum.save(plain + slot);
      }
      if (has_result) {
        P multiplier = P::restore(factor + slot);
        // Minus zero is the one number whose addition keeps the sign of a zero.
        P addend = has_shift ? P::restore(shift + slot) : P::all(W{-0.0});
        for (int64_t row = 0; row < kRows; ++row) addend.plus_product(source[row], multiplier).store(results[row] + at);
      }
    };
    // Packs that share a cache line share a prefetch.
    constexpr int64_t kStep = (P::kSize * kSize < kCacheLine ? 2 : 1) * P::kSize;
    int64_t slot = 0;
    for (; slot + kStep <= count; slot += kStep) {
      run_pack(slot, slot, true);
      if constexpr (kStep > P::kSize) run_pack(slot + P::kSize, slot + P::kSize, false);
    }
    for (; slot < count; slot += P::kSize) run_pack(slot, std::min(slot, count - P::kSize), true);
  }

  const ModulateJob& job_;
  const ModulateMemory& memory_;
  W* const factor_;
  W* const shift_;
  W* const sums_[2];
  double* const totals_[2];

  int64_t batch_ = 0;
  int64_t first_column_ = 0;
  int64_t columns_ = 0;
  int64_t slots_ = 0;
  Matrix source_, partner_, result_;

  T buffers_[2][kBandRows * kPiece];
  Writer writers_[kBandRows];
  Writer sum_writer_;
};

template <class T>
void run_tasks(const ModulateJob& job, const ModulateMemory& memory, bool is_second_step, int64_t first, int64_t last) {
  Modulator<T> modulator(job, memory);
  for (int64_t task = first; task < last; ++task) {
    if (is_second_step) {
      modulator.run_total(task);
    } else {
      modulator.run_segment(task);
    }
  }
}

}  // namespace

void run_modulate(const ModulateJob& job, const ModulateMemory& memory, bool is_second_step, int64_t first,
                  int64_t last) {
  PULLBACK_FOR_FLOAT(job.dtype, run_tasks)(job, memory, is_second_step, first, last);
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pullback {

HWY_EXPORT(run_modulate);

void modulate_segments(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last) {
  HWY_DYNAMIC_DISPATCH(run_modulate)(job, memory, false, first, last);
}

void modulate_totals(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last) {
  HWY_DYNAMIC_DISPATCH(run_modulate)(job, memory, true, first, last);
}

}  // namespace pullback
#endif
