#include <algorithm>
#include <utility>

#include "core/planner.h"
#include "ops/mhc/post_kernel.h"
#include "pullback/mhc.h"

namespace pullback {
namespace {

// Half of a first-level cache.
constexpr int64_t kTileBytes = 16 << 10;

/// The rules that tie each operand to the streams [..., N, D], and the views that follow from them.
class Layout {
 public:
  Layout(Planner& planner, const Operand& streams)
      : planner_(planner), streams_(streams), batch_rank_(streams.rank() - 2) {
    require_float(planner, streams);
    if (streams.rank() < 2) planner.refuse("{} has shape {} but must be [..., N, D]", streams.name, streams.shape);
  }

  void check_rows(const Operand& x, const Operand& h_out) const {
    planner_.require_like(x, streams_);
    planner_.require_same_dtype(h_out, streams_);
    planner_.require_shape(h_out, batch_shape(streams_, batch_rank_, {streams_.shape.back()}), streams_);
  }

  void check_weights(const Operand& h_res, const Operand& h_post) const {
    planner_.require_dtype(h_res, {wide_dtype(streams_.dtype)});
    planner_.require_dtype(h_post, {wide_dtype(streams_.dtype)});
    planner_.require_shape(h_res, batch_shape(streams_, batch_rank_, {count(), count()}), streams_);
    planner_.require_shape(h_post, batch_shape(streams_, batch_rank_, {count()}), streams_);
  }

  Matrices view(const Operand& operand) const { return {operand, batch_rank_}; }

  /// An input that no requested gradient needs is not read.
  Matrices view_for(const Operand& gradient, const Operand& needed) const {
    planner_.require_with(gradient, needed);
    return gradient ? view(needed) : Matrices();
  }

  Plan finish(MhcPostJob job, bool has_block) const {
    if (!planner_.has_work()) return planner_.finish();
    job.dtype = streams_.dtype;
    job.streams = job.source_rows = job.result_rows = count();
    if (has_block) ++(job.is_forward ? job.source_rows : job.result_rows);
    job.columns = streams_.shape.back();
    const int64_t fitting =
        kTileBytes / wide_size(job.dtype) / std::max<int64_t>(count(), 1) / kWidestPack * kWidestPack;
    job.tile_columns = std::max(
        std::min({fitting, kBurstBytes / streams_.element_size, round_up(job.columns, kWidestPack)}), kWidestPack);
    job.streams_results = planner_.total_bytes() > tuning.streaming_bytes;
    if (count() > kMostStreams) {
      planner_.refuse("{} has shape {} but may have {} streams at most", streams_.name, streams_.shape, kMostStreams);
    }

    const int64_t tokens = batch_size(streams_, batch_rank_);
    const Schedule schedule(tokens, planner_.total_bytes() / tokens);
    const int64_t scratch_bytes = job.scratch_bytes();
    auto work = [=, job = std::move(job)](Addresses addresses, std::byte* workspace) {
      schedule.run([&](int64_t first, int64_t last, int worker) {
        mhc_post_tokens(job, addresses, workspace + worker * scratch_bytes, first, last);
      });
    };
    return planner_.finish(std::move(work), schedule.workers() * scratch_bytes);
  }

 private:
  // With more, `h_res` would be too large to be a tensor, and the size of the scratch memory could overflow.
  static constexpr int64_t kMostStreams = 1 << 23;

  int64_t count() const { return streams_.shape[batch_rank_]; }

  Planner& planner_;
  const Operand& streams_;
  size_t batch_rank_;
};

}  // namespace

Plan plan_mhc_post(const MhcPostArguments& arguments, const Spelling& spelling) {
  Planner planner("mhc_post", spelling);
  const Operand& x = planner.input("x", arguments.x);
  const Operand& h_res = planner.input("h_res", arguments.h_res);
  const Operand& h_out = planner.input("h_out", arguments.h_out);
  const Operand& h_post = planner.input("h_post", arguments.h_post);
  const Operand& y = planner.output("y", arguments.y);

  const Layout layout(planner, x);
  layout.check_rows(y, h_out);
  layout.check_weights(h_res, h_post);
  planner.require_with(h_out, h_post);
  planner.require_with(h_post, h_out);

  return layout.finish({.sources = {layout.view(x), layout.view(h_out)},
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

  const Layout layout(planner, grad_y);
  layout.check_rows(x, h_out);
  layout.check_weights(h_res, h_post);
  layout.check_rows(grad_x, grad_h_out);
  layout.check_weights(grad_h_res, grad_h_post);

  return layout.finish({.sources = {layout.view(grad_y), {}},
                        .weights = {layout.view_for(grad_x, h_res), layout.view_for(grad_h_out, h_post)},
                        .partners = {layout.view_for(grad_h_res, x), layout.view_for(grad_h_post, h_out)},
                        .results = {layout.view(grad_x), layout.view(grad_h_out)},
                        .dots = {layout.view(grad_h_res), layout.view(grad_h_post)}},
                       grad_h_out || grad_h_post);
}

}  // namespace pullback
