// The part of a task that does not depend on what is done to each row: coefficients in, sums out.
//
// Scratch rows hold whole packs. Where the tile has a ragged end, the last pack repeats some columns.

#if defined(PULLBACK_OPS_MODULATE_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULLBACK_OPS_MODULATE_TILE_INL_H
#undef PULLBACK_OPS_MODULATE_TILE_INL_H
#else
#define PULLBACK_OPS_MODULATE_TILE_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

#include "ops/common/lanes-inl.h"
#include "ops/modulate/job.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {

template <class T>
class Tile {
 public:
  using W = Wide<T>;

  Tile(const ModulateJob& job, const ModulateMemory& memory);

  /// Calls `run_rows(first, last)` for each matrix of the task, with the matrix selected and its coefficients loaded.
  template <class RunRows>
  HWY_INLINE void run_task(int64_t task, const RunRows& run_rows) {
    const int64_t segment = task % job_.segments;
    const int64_t group = task / job_.segments / job_.tiles;
    const int64_t tile = task / job_.segments % job_.tiles;
    const int64_t first_row = segment * job_.segment_rows;
    const int64_t last_row = segment + 1 == job_.segments ? job_.rows : first_row + job_.segment_rows;
    const int64_t last_matrix = group + 1 == job_.groups ? job_.batch : (group + 1) * job_.group_size;
    select(group * job_.group_size, tile);
    begin_group();
    for (; matrix_ < last_matrix; ++matrix_) {
      begin_rows();
      run_rows(first_row, last_row);
      end_rows(task);
    }
    if (job_.segments == 1) end_group(task);
  }

  /// Announces that `count` more rows are about to be added to the sums.
  HWY_INLINE void count_rows(int64_t count) {
    if (block_rows_ + count > ModulateJob::kBlockRows) end_block();
    block_rows_ += count;
  }

  void add_segments(int64_t item);
  void add_groups(int64_t tile);

  void select(int64_t matrix, int64_t tile) {
    matrix_ = matrix;
    first_column_ = tile * job_.tile_columns;
    columns_ = std::min(job_.tile_columns, job_.columns - first_column_);
    slots_ = round_up(columns_, Pack<T>::kSize);
  }

  /// Fills the factor and the shift.
  void load_coefficients();

  Matrix locate(const Matrices& matrices) const {
    const Matrix matrix = matrices.at(memory_.addresses, matrix_);
    return {matrix.first.from(first_column_), matrix.pitch};
  }

  int64_t matrix() const { return matrix_; }
  int64_t columns() const { return columns_; }
  const W* factor() const { return factor_; }
  /// These two are null if absent.
  const W* shift() const { return shift_; }
  W* sum(int index) const { return sums_[index]; }

 private:
  void begin_group();
  void begin_rows();
  void end_block();
  void end_rows(int64_t task);
  void end_matrix();
  void end_group(int64_t task);

  void load(const Coefficients& from, W offset, W* to) const;
  void store(const W* from, const Coefficients& to) const;
  void add_partials(int64_t first_task, int64_t step, int64_t count);
  void save_partials(int64_t task) const;
  W* partial(int64_t task, int sum) const;

  const ModulateJob& job_;
  const ModulateMemory& memory_;
  W* factor_;
  W* spare_;
  W* shift_ = nullptr;
  W* sums_[2] = {};
  double* totals_[2] = {};        // Over the blocks of a segment, or over partial sums.
  double* group_totals_[2] = {};  // Over the matrices of a group.

  int64_t matrix_ = 0;
  int64_t first_column_ = 0;
  int64_t columns_ = 0;
  int64_t slots_ = 0;
  int64_t block_rows_ = 0;
  bool has_totals_ = false;
};

extern template class Tile<Float16>;
extern template class Tile<BFloat16>;
extern template class Tile<float>;
extern template class Tile<double>;

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
