// A task is a block of tokens, small enough that its streams are still in a cache when their weights are known.

#include <utility>

#include "ops/mhc/pre.h"

namespace pullback::mhc {
namespace {

struct Job : Pre {
  Projection projection;
  Fold fold;
  Matrices scale, base;
  int64_t block = 0;

  // The scratch memory starts with that of the projection, which Sinkhorn takes over.
  int64_t totals_offset() const {
    const int64_t logit_bytes = parts.res_rows * parts.res_columns * kGroup * wide_size(sinkhorn.dtype);
    return std::max({projection.scratch_bytes(block), logit_bytes, sinkhorn.forward_bytes()});
  }
  int64_t weights_offset() const { return totals_offset() + block * (projection.outputs + 1) * 8; }
  int64_t scratch_bytes() const { return round_up(weights_offset() + block * parts.pre * 8, kCacheLine); }
};

template <class W>
void write_res(const Job& job, Addresses addresses, int64_t first, int64_t count, const W* plane) {
  const int64_t rows = job.clears_res ? job.parts.pre : job.parts.res_rows;
  const int64_t columns = job.clears_res ? job.parts.pre : job.parts.res_columns;
  for (int64_t token = 0; job.h_res && token < count; ++token) {
    const Matrix to = job.h_res.at(addresses, first + token);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j)
        to.row(i).at<W>(j) = job.clears_res ? 0 : plane[(i * columns + j) * kGroup + token];
    }
  }
}

template <class W>
void run_block(const Job& job, Addresses addresses, int64_t first, int64_t count, std::byte* scratch) {
  const Parts& parts = job.parts;
  const int64_t outputs = parts.outputs();
  auto* totals = reinterpret_cast<double*>(scratch + job.totals_offset());
  auto* weights = reinterpret_cast<W*>(scratch + job.weights_offset());
  job.projection.run(addresses, first, count, scratch, totals);

  const Row scale = job.scale.at(addresses, 0).first;
  const Row base = job.base.at(addresses, 0).first;
  const auto length = static_cast<double>(std::max<int64_t>(job.fold.count * job.fold.columns, 1));
  W* const plane = job.sinkhorn.values<W>(scratch);
  for (int64_t token = 0; token < count; ++token, totals += outputs + 1) {
    const auto row_of = [&](const Matrices& matrices) { return matrices.at(addresses, first + token).first; };
    const Row h_mix = row_of(job.h_mix), h_pre = row_of(job.h_pre), h_post = row_of(job.h_post);
    const auto inv_rms = static_cast<W>(1 / std::sqrt(totals[0] / length + job.norm_eps));
    if (job.inv_rms) row_of(job.inv_rms).template at<W>(0) = inv_rms;
    for (int64_t output = 0; output < outputs; ++output) {
      const auto mix = static_cast<W>(totals[1 + output]);
      if (h_mix) h_mix.at<W>(output) = mix;
      const int64_t part = parts.part_of(output);
      const W z = logit(scale.at<W>(part), mix, inv_rms, base.at<W>(output));
      if (part == 0) {
        const W weight = weights[token * parts.pre + output] = sigmoid(z) + static_cast<W>(job.sinkhorn.eps);
        if (h_pre) h_pre.at<W>(output) = weight;
      } else if (part == 1) {
        h_post.at<W>(output - parts.pre) = 2 * sigmoid(z) + static_cast<W>(job.post_eps);
      } else {
        plane[(output - parts.pre - parts.post) * kGroup + token] = z;
      }
    }
  }
  if (job.sinkhorn.iters > 0 && job.h_res) job.sinkhorn.forward(addresses, first, count, scratch);
  write_res(job, addresses, first, count, plane);
  job.fold.sum(addresses, first, first + count, weights, job.block, 1);
}

}  // namespace

Plan finish_pre(const Layout& layout, const Parameters& parameters, const Operand& h_in, Pre pre) {
  Planner& planner = layout.planner();
  require_iterations(planner, pre.sinkhorn.iters, 0);
  require_epsilon(planner, "eps", pre.sinkhorn.eps);
  require_epsilon(planner, "norm_eps", pre.norm_eps);
  if (!planner.has_work()) return planner.finish();

  const Projection projection = parameters.projection(layout, pre.parts);
  Job job{std::move(pre), projection, layout.fold(h_in), {parameters.scale, 0}, {parameters.base, 0}};
  job.sinkhorn.dtype = wide_dtype(projection.dtype);
  job.sinkhorn.size = job.parts.res_rows;
  const int64_t tokens = layout.tokens();
  // More tokens share each read of `fn`, which matters only if it has many rows. Fewer stay in a nearer cache.
  constexpr int64_t kFewOutputs = 8;
  job.block = std::min<int64_t>(projection.outputs <= kFewOutputs ? 8 : kGroup, tokens);

  const int64_t blocks = divide_up(tokens, job.block);
  const int64_t scratch_bytes = job.scratch_bytes();
  const Schedule schedule = layout.schedule(blocks, kCostOfAByte * planner.total_bytes() / blocks, scratch_bytes);
  auto work = [=, job = std::move(job)](Addresses addresses, std::byte* workspace) {
    const auto run = job.sinkhorn.dtype == DType::Float64 ? run_block<double> : run_block<float>;
    schedule.run([&](int64_t first, int64_t last, int worker) {
      for (int64_t token = first * job.block; token < last * job.block; token += job.block)
        run(job, addresses, token, std::min(job.block, tokens - token), workspace + worker * scratch_bytes);
    });
  };
  return planner.finish(std::move(work), schedule.workers() * scratch_bytes);
}

}  // namespace pullback::mhc
