#include "ops/modulate/job.h"

#include <algorithm>
#include <array>
#include <utility>

namespace pullback {
namespace {

// Wide enough to keep most rows whole, which prefetches best.
constexpr int64_t kTileColumns = 4096;
// A norm reads a row of several tiles twice, so its tiles are as wide as a megabyte of scratch memory allows.
constexpr int64_t kNormTileColumns = 12288;
// Narrow rows get more rows in a task, which keeps the later steps and the workspace small.
constexpr int64_t kTaskElements = 1 << 16;

struct Step {
  void (*run)(const ModulateJob&, const ModulateMemory&, int64_t first, int64_t last);
  Schedule schedule;
};

Schedule share_out(int64_t items, int64_t bytes) { return items == 0 ? Schedule() : Schedule(items, bytes / items); }

void split(ModulateJob& job) {
  const int64_t columns = std::max<int64_t>(job.columns, 1);
  const int64_t even_share = divide_up(columns, divide_up(columns, job.norm ? kNormTileColumns : kTileColumns));
  job.tile_columns = round_up(even_share, kWidestPack);
  job.tiles = divide_up(job.columns, job.tile_columns);
  job.segment_rows = round_up(divide_up(kTaskElements, even_share), ModulateJob::kBlockRows);
  job.segments = std::max<int64_t>(job.rows / job.segment_rows, 1);
  job.group_size = job.sums_over_batch() ? divide_up(job.segment_rows, std::max<int64_t>(job.rows, 1)) : 1;
  job.groups = std::max<int64_t>(job.batch / job.group_size, 1);
}

}  // namespace

Plan plan_job(Planner& planner, const Operand& activation, ModulateJob job) {
  if (!planner.has_work()) return planner.finish();
  const size_t batch_rank = activation.rank() - 2;
  // Only a tensor with elements bounds the size of the batch.
  const bool has_batch =
      activation.elements > 0 || job.grad_scale || job.grad_shift || (job.norm && (job.norm->mean || job.norm->rstd));
  job.dtype = activation.dtype;
  job.batch = has_batch ? batch_size(activation, batch_rank) : 0;
  job.rows = has_batch ? activation.shape[batch_rank] : 0;
  job.columns = activation.shape.back();
  const int64_t bytes = planner.total_bytes();
  job.streams = bytes > tuning.streaming_bytes;
  split(job);

  const int64_t tasks = job.groups * job.tiles * job.segments;
  const int64_t partial_bytes = tasks * job.partial_bytes();
  const int64_t measured_rows = job.norm && job.tiles != 1 ? job.batch * job.rows : 0;
  const int64_t term_bytes =
      measured_rows * int64_t(job.dtype == DType::Float64 ? sizeof(RowTerms<double>) : sizeof(RowTerms<float>));
  const bool has_segment_sums = job.segments > 1 && job.sum_count() > 0;
  const bool has_group_sums = job.groups > 1 && job.sums_over_batch();
  std::array steps = {Step{measure_rows, share_out(measured_rows, bytes)},
                      Step{job.norm ? normalize_tasks : modulate_tasks, share_out(tasks, bytes)},
                      Step{add_segments, share_out(has_segment_sums ? job.batch * job.tiles : 0, partial_bytes)},
                      Step{add_groups, share_out(has_group_sums ? job.tiles : 0, partial_bytes / job.segments)}};
  int64_t scratch_bytes = 0;
  for (Step& step : steps) {
    step.schedule.fit_scratch(job.scratch_bytes(), workspace_budget(bytes) - partial_bytes - term_bytes);
    scratch_bytes = std::max(scratch_bytes, step.schedule.workers() * job.scratch_bytes());
  }

  auto work = [=, job = std::move(job)](Addresses addresses, std::byte* workspace) {
    std::byte* const partials = workspace + scratch_bytes;
    for (const Step& step : steps) {
      if (step.schedule.workers() == 0) continue;
      step.schedule.run([&](int64_t first, int64_t last, int worker) {
        step.run(job, {addresses, workspace + worker * job.scratch_bytes(), partials, partials + partial_bytes}, first,
                 last);
      });
    }
  };
  return planner.finish(std::move(work), scratch_bytes + partial_bytes + term_bytes);
}

}  // namespace pullback
