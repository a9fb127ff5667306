#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string_view>

#include "core/planner.h"
#include "ops/common/floats.h"
#include "ops/common/matrices.h"
#include "ops/common/schedule.h"
#include "ops/mhc/fold_kernel.h"

namespace pullback::mhc {

/// The rules that tie each operand to the streams [..., N, D], and the views that follow from them.
class Layout {
 public:
  Layout(Planner& planner, const Operand& streams)
      : planner_(planner), streams_(streams), batch_rank_(streams.rank() - 2) {
    require_float(planner, streams);
    if (streams.rank() < 2) planner.refuse("{} has shape {} but must be [..., N, D]", streams.name, streams.shape);
  }

  Planner& planner() const { return planner_; }
  const Operand& streams() const { return streams_; }
  size_t batch_rank() const { return batch_rank_; }
  int64_t count() const { return streams_.shape[batch_rank_]; }
  int64_t columns() const { return streams_.shape.back(); }
  /// Only for a call that has work: the lengths of an empty tensor are unbounded.
  int64_t tokens() const {
    const auto batch = streams_.shape.begin() + static_cast<int64_t>(batch_rank_);
    return std::find(streams_.shape.begin(), batch, 0) != batch ? 0 : batch_size(streams_, batch_rank_);
  }

  int64_t token_step() const { return batch_rank_ == 0 ? 0 : streams_.strides[batch_rank_ - 1]; }

  void require_at_most(int64_t most) const {
    if (count() <= most) return;
    planner_.refuse("{} has shape {} but may have {} streams at most", streams_.name, streams_.shape, most);
  }

  void check_streams(const Operand& operand) const { planner_.require_like(operand, streams_); }

  /// One row for each token.
  void check_row(const Operand& operand) const {
    planner_.require_same_dtype(operand, streams_);
    planner_.require_shape(operand, batch_shape(streams_, batch_rank_, {columns()}), streams_);
  }

  void check_parameter(const Operand& operand, const Shape& shape) const {
    planner_.require_dtype(operand, {wide_dtype(streams_.dtype)});
    planner_.require_shape(operand, shape, streams_);
  }

  /// A block of shape `each` for each token.
  void check_coefficients(const Operand& operand, std::initializer_list<int64_t> each) const {
    if (operand) check_parameter(operand, batch_shape(streams_, batch_rank_, each));
  }

  Matrices view(const Operand& operand) const {
    if (!operand || operand.rank() > batch_rank_) return {operand, batch_rank_};
    Operand as_rows = operand;
    as_rows.shape.push_back(1);
    as_rows.strides.push_back(0);
    return {as_rows, batch_rank_};
  }

  /// An input that no requested gradient needs is not read.
  Matrices view_for(const Operand& gradient, const Operand& needed) const {
    planner_.require_with(gradient, needed);
    return gradient ? view(needed) : Matrices();
  }

  Fold fold(const Operand& row) const {
    return {.streams = view(streams_),
            .row = view(row),
            .dtype = streams_.dtype,
            .tokens = tokens(),
            .count = count(),
            .columns = columns(),
            .token_step = token_step(),
            .streams_results = streams_results()};
  }

  bool streams_results() const { return planner_.total_bytes() > tuning.streaming_bytes; }

  /// A schedule whose workers fit into the workspace with `scratch_bytes` each.
  Schedule schedule(int64_t tasks, int64_t task_bytes, int64_t scratch_bytes) const {
    Schedule schedule(tasks, task_bytes);
    schedule.fit_scratch(std::max<int64_t>(scratch_bytes, 1), workspace_budget(planner_.total_bytes()));
    return schedule;
  }

 private:
  Planner& planner_;
  const Operand& streams_;
  size_t batch_rank_;
};

inline void require_epsilon(const Planner& planner, std::string_view field, double value) {
  if (value >= 0 && value <= std::numeric_limits<float>::max()) return;
  planner.refuse("{} is {} but must be finite and not negative", planner.spell(field), value);
}

/// The backward pass keeps the sums of every iteration, so their number is bounded.
inline void require_iterations(const Planner& planner, int64_t iters, int64_t fewest) {
  constexpr int64_t kMaxIterations = 10000;
  if (iters >= fewest && iters <= kMaxIterations) return;
  planner.refuse("{} is {} but must be from {} to {}", planner.spell("iters"), iters, fewest, kMaxIterations);
}

}  // namespace pullback::mhc
