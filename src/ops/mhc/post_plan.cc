#include <algorithm>
#include <utility>

#include "ops/mhc/layout.h"
#include "ops/mhc/post_kernel.h"
#include "pullback/mhc.h"

namespace pullback {
namespace {

// Of each row. Shorter tiles cost more bookkeeping, and longer ones crowd the first-level cache.
constexpr int64_t kTileBytes = 2048;

// With more, `h_res` would be too large to be a tensor, and the size of the scratch memory could overflow.
constexpr int64_t kMaxPostStreams = 1 << 23;

void check_operands(const mhc::Layout& layout, const Operand& x, const Operand& h_res, const Operand& h_out,
                    const Operand& h_post) {
  layout.check_streams(x);
  layout.check_row(h_out);
  layout.check_coefficients(h_res, {layout.count(), layout.count()});
  layout.check_coefficients(h_post, {layout.count()});
}

Plan finish(const mhc::Layout& layout, MhcPostJob job, bool has_block) {
  Planner& planner = layout.planner();
  if (!planner.has_work()) return planner.finish();
  layout.require_at_most(kMaxPostStreams);
  job.dtype = layout.streams().dtype;
  job.streams = job.source_rows = job.result_rows = layout.count();
  if (has_block) ++(job.is_forward ? job.source_rows : job.result_rows);
  job.columns = layout.columns();
  job.element_size = layout.streams().element_size;
  job.tile_columns = std::clamp(round_up(job.columns, kWidestPack), kWidestPack, kTileBytes / job.element_size);
  job.streams_results = layout.streams_results();

  const int64_t tokens = job.tokens = layout.tokens();
  const int64_t scratch_bytes = job.scratch_bytes();
  // A chunk that streams ends by waiting for its stores, so it should be longer.
  const int64_t token_bytes = planner.total_bytes() / tokens / (job.streams_results ? 4 : 1);
  const Schedule schedule = layout.schedule(tokens, token_bytes, scratch_bytes);
  auto work = [=, job = std::move(job)](Addresses addresses, std::byte* workspace) {
    schedule.run([&](int64_t first, int64_t last, int worker) {
      mhc_post_tokens(job, addresses, workspace + worker * scratch_bytes, first, last);
    });
  };
  return planner.finish(std::move(work), schedule.workers() * scratch_bytes);
}

}  // namespace

Plan plan_mhc_post(const MhcPostArguments& arguments, const Spelling& spelling) {
  Planner planner("mhc_post", spelling);
  const Operand& x = planner.input("x", arguments.x);
  const Operand& h_res = planner.input("h_res", arguments.h_res);
  const Operand& h_out = planner.input("h_out", arguments.h_out);
  const Operand& h_post = planner.input("h_post", arguments.h_post);
  const Operand& y = planner.output("y", arguments.y);

  const mhc::Layout layout(planner, x);
  check_operands(layout, y, h_res, h_out, h_post);
  planner.require_with(h_out, h_post);
  planner.require_with(h_post, h_out);

  return finish(layout,
                {.sources = {layout.view(x), layout.view(h_out)},
                 .weights = {layout.view(h_res), layout.view(h_post)},
                 .results = {layout.view(y), {}},
                 .is_forward = true},
                h_out.is_given);
}

Plan plan_mhc_post_backward(const MhcPostBackwardArguments& arguments, const Spelling& spelling) {
  Planner planner("mhc_post_backward", spelling);
  const Operand& grad_y = planner.input("grad_y", arguments.grad_y);
  const Operand& x = planner.input("x", arguments.x);
  const Operand& h_res = planner.input("h_res", arguments.h_res);
  const Operand& h_out = planner.input("h_out", arguments.h_out);
  const Operand& h_post = planner.input("h_post", arguments.h_post);
  const Operand& grad_x = planner.output("grad_x", arguments.grad_x);
  const Operand& grad_h_res = planner.output("grad_h_res", arguments.grad_h_res);
  const Operand& grad_h_out = planner.output("grad_h_out", arguments.grad_h_out);
  const Operand& grad_h_post = planner.output("grad_h_post", arguments.grad_h_post);

  const mhc::Layout layout(planner, grad_y);
  check_operands(layout, x, h_res, h_out, h_post);
  check_operands(layout, grad_x, grad_h_res, grad_h_out, grad_h_post);

  return finish(layout,
                {.sources = {layout.view(grad_y), {}},
                 .weights = {layout.view_for(grad_x, h_res), layout.view_for(grad_h_out, h_post)},
                 .partners = {layout.view_for(grad_h_res, x), layout.view_for(grad_h_post, h_out)},
                 .results = {layout.view(grad_x), layout.view(grad_h_out)},
                 .dots = {layout.view(grad_h_res), layout.view(grad_h_post)}},
                grad_h_out || grad_h_post);
}

}  // namespace pullback
