#include <algorithm>
#include <utility>

#include "core/planner.h"
#include "ops/modulate/kernel.h"
#include "pullback/modulate.h"

namespace pullback {
namespace {

// Narrow rows get longer segments, which keeps the second step and the workspace small.
constexpr int64_t kSegmentElements = 1 << 16;

/// Returns the number of batch axes.
size_t check_rows(const Planner& planner, const Operand& x) {
  require_float(planner, x);
  if (x.rank() < 2) planner.refuse("{} has shape {} but must be [..., L, D]", x.name, x.shape);
  return x.rank() - 2;
}

void check_per_column(const Planner& planner, const Operand& operand, const Operand& x) {
  if (!operand) return;
  planner.require_same_dtype(operand, x);
  const size_t batch_rank = x.rank() - 2;
  const int64_t columns = x.shape.back();
  planner.require_shape(
      operand,
      operand.rank() == x.rank() ? batch_shape(x, batch_rank, {1, columns}) : batch_shape(x, batch_rank, {columns}), x);
}

Plan finish(Planner& planner, const Operand& source, ModulateJob job) {
  if (!planner.has_work()) return planner.finish();
  const size_t batch_rank = source.rank() - 2;
  job.source = {source, batch_rank};
  job.dtype = source.dtype;
  job.rows = source.shape[batch_rank];
  job.columns = source.shape.back();
  job.tiles = divide_up(job.columns, ModulateJob::kTileColumns);
  const int64_t tile_columns = std::min(job.columns, ModulateJob::kTileColumns);
  job.scratch_columns = round_up(tile_columns, kWidestPack);
  job.segment_rows = round_up(divide_up(kSegmentElements, tile_columns), ModulateJob::kBlockRows);
  job.segments = std::max<int64_t>(job.rows / job.segment_rows, 1);
  job.streams = planner.total_bytes() > tuning.streaming_bytes;

  const int64_t tiles = batch_size(source, batch_rank) * job.tiles;
  const int64_t tasks = tiles * job.segments;
  const Schedule segments(tasks, planner.total_bytes() / tasks);
  const Schedule totals = job.partial_bytes() > 0 ? Schedule(tiles, job.segments * job.partial_bytes()) : Schedule();
  const int64_t scratch_bytes = std::max(segments.workers(), totals.workers()) * job.scratch_bytes();
  const int64_t workspace_bytes = scratch_bytes + tasks * job.partial_bytes();

  auto work = [=, job = std::move(job)](Addresses addresses, std::byte* workspace) {
    const auto memory = [&](int worker) {
      return ModulateMemory{addresses, workspace + worker * job.scratch_bytes(), workspace + scratch_bytes};
    };
    segments.run([&](int64_t first, int64_t last, int worker) { modulate_segments(job, memory(worker), first, last); });
    totals.run([&](int64_t first, int64_t last, int worker) { modulate_totals(job, memory(worker), first, last); });
  };
  return planner.finish(std::move(work), workspace_bytes);
}

}  // namespace

Plan plan_modulate(const ModulateArguments& arguments, const Spelling& spelling) {
  Planner planner("modulate", spelling);
  const Operand& x = planner.input("x", arguments.x);
  const Operand& scale = planner.input("scale", arguments.scale);
  const Operand& shift = planner.input("shift", arguments.shift);
  const Operand& y = planner.output("y", arguments.y);

  const size_t batch_rank = check_rows(planner, x);
  check_per_column(planner, scale, x);
  check_per_column(planner, shift, x);
  planner.require_like(y, x);

  return finish(planner, x, {.scale = {scale, batch_rank}, .shift = {shift, batch_rank}, .result = {y, batch_rank}});
}

Plan plan_modulate_backward(const ModulateBackwardArguments& arguments, const Spelling& spelling) {
  Planner planner("modulate_backward", spelling);
  const Operand& grad_y = planner.input("grad_y", arguments.grad_y);
  const Operand& x = planner.input("x", arguments.x);
  const Operand& scale = planner.input("scale", arguments.scale);
  const Operand& shift = planner.input("shift", arguments.shift);
  const Operand& grad_x = planner.output("grad_x", arguments.grad_x);
  const Operand& grad_scale = planner.output("grad_scale", arguments.grad_scale);
  const Operand& grad_shift = planner.output("grad_shift", arguments.grad_shift);

  const size_t batch_rank = check_rows(planner, grad_y);
  planner.require_like(x, grad_y);
  planner.require_like(grad_x, grad_y);
  for (const Operand* operand : {&scale, &shift, &grad_scale, &grad_shift}) check_per_column(planner, *operand, grad_y);
  planner.require_like(grad_scale, scale);
  planner.require_like(grad_shift, shift);
  planner.require_with(grad_scale, x);
  if (arguments.factor != ModulateFactor::OnePlusScale && arguments.factor != ModulateFactor::Scale) {
    planner.refuse("{} is {} but must be OnePlusScale or Scale", planner.spell("factor"),
                   static_cast<int>(arguments.factor));
  }

  return finish(planner, grad_y,
                {.partner = grad_scale ? Matrices(x, batch_rank) : Matrices(),
                 .scale = {scale, batch_rank},
                 .result = {grad_x, batch_rank},
                 .sums = {{grad_scale, batch_rank}, {grad_shift, batch_rank}},
                 .scale_offset = arguments.factor == ModulateFactor::OnePlusScale ? 1.0F : 0.0F});
}

}  // namespace pullback
