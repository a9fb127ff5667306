// Every operator of the family, in both directions, is one pass over the rows of a batch of matrices:
//
//     result  = source * factor + shift + addend        sums[0] = sum over rows of source * partner
//                                                       sums[1] = sum over rows of source
//
// Any part may be absent. A norm does the same with x normalised, where x is the source going forward and the partner
// going backward. The factor and the shift fold in the weight and the bias, and the gradients of all four coefficients
// follow from the two sums.
//
// The columns are cut into tiles. A task is one tile of either a segment of a long matrix or a group of short ones.
// Sums that span several tasks wait in the workspace for a later step, which adds them in order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "ops/common/floats.h"
#include "ops/common/matrices.h"
#include "ops/common/schedule.h"
#include "pullback/modulate.h"

namespace pullback {

/// One row for each matrix, in a dtype of its own.
class Coefficients {
 public:
  Coefficients() = default;
  /// With a `batch_rank` of zero, all matrices share the row.
  Coefficients(const Operand& operand, size_t batch_rank)
      : matrices_(operand, batch_rank),
        dtype_(operand.dtype),
        is_upright_(operand.rank() == batch_rank + 2 && operand.shape.back() == 1) {}

  explicit operator bool() const { return static_cast<bool>(matrices_); }
  DType dtype() const { return dtype_; }

  Row at(Addresses addresses, int64_t batch) const {
    const Matrix matrix = matrices_.at(addresses, batch);
    return is_upright_ ? Row{matrix.first.data, matrix.pitch} : matrix.first;
  }

 private:
  Matrices matrices_;
  DType dtype_ = {};
  bool is_upright_ = false;  // As in [..., L, 1].
};

/// What a norm knows of a row once it has seen all of it. `z = (x - pivot) * rstd + offset`.
template <class W>
struct RowTerms {
  W pivot, rstd, offset;
  W lift, slope, gain;  ///< `grad_x = (grad_y * factor + lift + z * slope) * gain`.
};

struct ModulateJob {
  /// Rows that are added up in `Wide` precision before their sum joins a total in double.
  static constexpr int64_t kBlockRows = 128;

  struct Norm {
    Normalization kind;
    double eps;
    bool is_backward;
    Coefficients mean, rstd;  ///< Outputs going forward, and inputs going backward.
  };

  Matrices source, partner, addend, result;
  Coefficients scale, shift, weight, bias;
  Coefficients grad_scale, grad_shift, grad_weight, grad_bias;
  float scale_offset = 1;  ///< Added to a scale that is present.
  std::optional<Norm> norm;

  // `plan_job` fills in the rest.
  DType dtype = {};
  int64_t batch = 0, rows = 0, columns = 0;
  int64_t tiles = 0, tile_columns = 0;     ///< `tile_columns` is whole packs: the length of a row in scratch memory.
  int64_t segments = 0, segment_rows = 0;  ///< The last segment also takes the remainder.
  int64_t groups = 0, group_size = 0;      ///< So does the last group. Matrices with segments are not grouped.
  bool streams = false;

  bool needs_sum(int sum) const {
    return sum == 0 ? grad_scale || grad_weight : grad_shift || grad_bias || (grad_scale && bias);
  }
  int64_t sum_count() const { return (needs_sum(0) ? 1 : 0) + (needs_sum(1) ? 1 : 0); }
  bool sums_over_batch() const { return grad_weight || grad_bias; }

  /// A worker keeps four rows in `Wide` precision, and two in double for each level of sums.
  int64_t scratch_bytes() const {
    const int64_t levels = (sum_count() > 0 ? 1 : 0) + (sums_over_batch() ? 1 : 0);
    return tile_columns * (4 * wide_size(dtype) + 2 * levels * int64_t{sizeof(double)});
  }
  /// What one task leaves for later steps.
  int64_t partial_bytes() const {
    return segments > 1 || (groups > 1 && sums_over_batch()) ? sum_count() * tile_columns * wide_size(dtype) : 0;
  }
};

struct ModulateMemory {
  Addresses addresses;
  std::byte* scratch;   ///< This worker's.
  std::byte* partials;  ///< Everyone's, in the order of the tasks.
  std::byte* terms;     ///< The `RowTerms` of every row, if a norm's rows are not one tile.
};

/// Splits the work and ends the planning. `activation` gives the shape and the dtype.
Plan plan_job(Planner& planner, const Operand& activation, ModulateJob job);

// The steps of a job, in order. Each does items [first, last).

/// Items are the rows of all matrices. Fills `memory.terms`.
void measure_rows(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last);

/// Items are tasks, numbered by group, then tile, then segment. A job takes one of the two.
void modulate_tasks(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last);
void normalize_tasks(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last);

/// Items are numbered by matrix, then tile.
void add_segments(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last);

/// Items are tiles.
void add_groups(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last);

}  // namespace pullback
