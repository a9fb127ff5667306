// Rows go by in bands of a few, so that the factor and the running sums of a pack of columns are loaded once for the
// band. Scratch rows hold whole packs; where the tile has a ragged end, the last pack repeats some columns.

#include "ops/modulate/kernel.h"

#include <algorithm>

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
  static constexpr int64_t kBandRows = 4;
  static constexpr int64_t kPiece = kBurstBytes / 2 / kSize;

  // One piece of each row of a band.
  struct Band {
    const T* source[kBandRows];
    const T* partner[kBandRows];
    T* result[kBandRows];
    int64_t source_ahead;
    int64_t partner_ahead;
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
    for (int64_t slot = 0; slot < slots_; ++slot) total[slot] += values[slot];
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
        const P values = P::load(from + std::min(slot, padded_count<T>(count) - P::kSize));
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
    int64_t row = first;
    for (; row + kBandRows <= last; row += kBandRows) run_band<kBandRows>(row);
    for (; row < last; ++row) run_band<1>(row);
  }

  template <int64_t kRows>
  void run_band(int64_t first) {
    // Short rows that touch must share a writer, or most cache lines would be split between two.
    const bool is_joined = result_.first.stride == kSize && result_.pitch == columns_ * kSize && columns_ >= P::kSize &&
                           columns_ <= kPiece;
    for (int64_t column = 0; column < columns_; column += kPiece) {
      const int64_t count = std::min(kPiece, columns_ - column);
      Band band{};
      for (int64_t row = 0; row < kRows; ++row) {
        band.source[row] = read_piece(source_.row(first + row).from(column), count, buffers_[2 * row]);
        if (partner_)
          band.partner[row] = read_piece(partner_.row(first + row).from(column), count, buffers_[2 * row + 1]);
        if (!result_) continue;
        band.result[row] = is_joined && row > 0
                               ? band.result[row - 1] + count
                               : writers_[row].open<T>(result_.row(first + row).from(column),
                                                       is_joined ? kRows * count : count, job_.streams);
      }
      const bool ends_row = column + kPiece >= columns_;
      band.source_ahead = ends_row ? kRows * source_.pitch - column * kSize : kPiece * kSize;
      band.partner_ahead = ends_row ? kRows * partner_.pitch - column * kSize : kPiece * kSize;
      sweep<kRows>(band, column, padded_count<T>(count));
    }
  }

  template <int64_t kRows>
  HWY_INLINE void sweep(const Band band, int64_t column, int64_t count) const {
    const W* const factor = job_.result ? factor_ + column : nullptr;
    const W* const shift = job_.shift ? shift_ + column : nullptr;
    W* const products = job_.sums[0] ? sums_[0] + column : nullptr;
    W* const plain = job_.sums[1] ? sums_[1] + column : nullptr;
    for (int64_t slot = 0; slot < count; slot += P::kSize) {
      const int64_t at = std::min(slot, count - P::kSize);
      P source[kRows];
      for (int64_t row = 0; row < kRows; ++row) {
        prefetch(band.source[row] + at, band.source_ahead);
        source[row] = P::load(band.source[row] + at);
      }
      if (products != nullptr) {
        P sum = P::restore(products + slot);
        for (int64_t row = 0; row < kRows; ++row) {
          prefetch(band.partner[row] + at, band.partner_ahead);
          sum = sum.plus_product(source[row], P::load(band.partner[row] + at));
        }
        sum.save(products + slot);
      }
      if (plain != nullptr) {
        P sum = P::restore(plain + slot);
        for (int64_t row = 0; row < kRows; ++row) sum = sum.plus(source[row]);
        sum.save(plain + slot);
      }
      if (factor != nullptr) {
        const P multiplier = P::restore(factor + slot);
        // Minus zero is the one number whose addition keeps the sign of a zero.
        const P addend = shift != nullptr ? P::restore(shift + slot) : P::all(W{-0.0});
        for (int64_t row = 0; row < kRows; ++row)
          addend.plus_product(source[row], multiplier).store(band.result[row] + at);
      }
    }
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

  T buffers_[2 * kBandRows][kPiece];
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
