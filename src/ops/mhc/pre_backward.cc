// `grad_x` needs a dot over all of a token's columns, and `grad_fn` a sum over all tokens. Partial sums of `grad_fn`
// for each chunk of tokens would be larger than a workspace may be. So the tokens go by in waves, each in two phases:
// one that is parallel over tokens and leaves a small record for each, and one that is parallel over columns.
//
// The sizes of waves and groups fix the order of the sums, so they depend on the shape and the dtype alone.

#include <utility>
#include <vector>

#include "ops/mhc/pre.h"

namespace pullback::mhc {
namespace {

// Waves are added up in the gradients themselves, so their number bounds the error.
constexpr int64_t kMaxWaves = 64;

struct Job : PreBackward {
  ProjectionBackward products;
  Fold fold;
  Matrices scale, base, grad_scale, grad_base;
  int64_t scales = 0;
  int64_t tokens = 0;
  int64_t wave = 0;
  int64_t group = 0;
  int64_t tasks = 0;
  int group_workers = 0;
  int task_workers = 0;

  // The sums over tokens: for each logit, the gradient of its base and its share of that of its scale.
  int64_t sum_count() const { return 2 * parts.outputs(); }
  int64_t groups() const { return divide_up(wave, group); }

  // The workspace holds the records, the sums of each group, their totals, and the workers' scratch memory.
  int64_t sums_offset() const {
    return round_up(wave * products.record_size() * wide_size(sinkhorn.dtype), kCacheLine);
  }
  int64_t scratch_offset() const { return round_up(sums_offset() + (groups() + 1) * sum_count() * 8, kCacheLine); }
  int64_t group_scratch_bytes() const {
    return round_up(sinkhorn.backward_bytes() + group * parts.pre * 8, kCacheLine);
  }
};

// The derivative of the sigmoid, in a form that does not cancel where it saturates.
template <class W>
double slope(W z) {
  const double small = std::exp(-std::abs(z));
  return small / ((1 + small) * (1 + small));
}

// Turns the gradients of a group's coefficients into its records and its sums.
template <class W>
class Group {
 public:
  Group(const Job& job, Addresses addresses, int64_t first, int64_t count, std::byte* scratch)
      : job_(job),
        parts_(job.parts),
        addresses_(addresses),
        first_(first),
        count_(count),
        scratch_(scratch),
        scale_(job.scale.at(addresses, 0).first),
        base_(job.base.at(addresses, 0).first) {}

  void run(W* records, double* sums) const {
    auto* dots = reinterpret_cast<double*>(scratch_ + job_.sinkhorn.backward_bytes());
    job_.fold.dots(addresses_, first_, first_ + count_, dots);
    if (job_.grad_h_res) undo_sinkhorn();
    std::fill_n(sums, job_.sum_count(), 0.0);
    for (int64_t token = 0; token < count_; ++token)
      write_record(token, dots + token * parts_.pre, records + token * job_.products.record_size(), sums);
  }

 private:
  Matrix of(const Matrices& matrices, int64_t token) const { return matrices.at(addresses_, first_ + token); }

  void undo_sinkhorn() const {
    const Sinkhorn& sinkhorn = job_.sinkhorn;
    const bool needs_logits = sinkhorn.iters > 0 && !sinkhorn.trace;
    W* const logits = sinkhorn.values<W>(scratch_);
    W* const gradients = sinkhorn.gradients<W>(scratch_);
    for (int64_t token = 0; token < count_; ++token) {
      const Matrix from = of(job_.grad_h_res, token);
      const Row mix = of(job_.h_mix, token).first;
      const W inv_rms = of(job_.inv_rms, token).first.template at<W>(0);
      int64_t output = parts_.pre + parts_.post;
      for (int64_t i = 0, at = token; i < sinkhorn.size; ++i) {
        for (int64_t j = 0; j < sinkhorn.size; ++j, ++output, at += kGroup) {
          gradients[at] = from.row(i).at<W>(j);
          if (needs_logits) logits[at] = logit(scale_.at<W>(2), mix.at<W>(output), inv_rms, base_.at<W>(output));
        }
      }
    }
    if (sinkhorn.iters > 0) sinkhorn.backward(addresses_, first_, count_, scratch_);
  }

  void write_record(int64_t token, const double* dots, W* record, double* sums) const {
    const int64_t n = parts_.pre;
    const int64_t outputs = parts_.outputs();
    const Row mix = of(job_.h_mix, token).first;
    const W inv_rms = of(job_.inv_rms, token).first.template at<W>(0);
    const auto logit_of = [&](int64_t part, int64_t output) {
      return logit(scale_.at<W>(part), mix.at<W>(output), inv_rms, base_.at<W>(output));
    };
    double grad_inv_rms = 0;
    const auto note = [&](int64_t part, int64_t output, double grad_logit) {
      const double scaled = grad_logit * scale_.at<W>(part);
      record[output] = static_cast<W>(scaled * inv_rms);
      grad_inv_rms += scaled * mix.at<W>(output);
      sums[output] += grad_logit;
      sums[outputs + output] += grad_logit * mix.at<W>(output) * inv_rms;
    };

    const auto eps = static_cast<W>(job_.sinkhorn.eps);
    const Row h_pre = of(job_.h_pre, token).first;
    W* const weights = record + outputs + 1;
    for (int64_t i = 0; i < n; ++i) {
      if (h_pre) {
        weights[i] = h_pre.at<W>(i);
        const double share = double{weights[i]} - eps;
        note(0, i, dots[i] * share * (1 - share));
      } else {
        const W z = logit_of(0, i);
        weights[i] = sigmoid(z) + eps;
        note(0, i, dots[i] * slope(z));
      }
    }
    const Row grad_h_post = of(job_.grad_h_post, token).first;
    const Row h_post = of(job_.h_post, token).first;
    for (int64_t i = 0; i < parts_.post; ++i) {
      const double factor = h_post ? h_post.at<W>(i) * (1 - 0.5 * h_post.at<W>(i)) : 2 * slope(logit_of(1, n + i));
      note(1, n + i, grad_h_post ? grad_h_post.at<W>(i) * factor : 0);
    }
    const W* grad_res = job_.sinkhorn.template gradients<W>(scratch_) + token;
    for (int64_t output = n + parts_.post; output < outputs; ++output, grad_res += kGroup)
      note(2, output, job_.grad_h_res ? *grad_res : 0);

    const auto length = static_cast<double>(std::max<int64_t>(n * job_.fold.columns, 1));
    record[outputs] = static_cast<W>(-grad_inv_rms * inv_rms * inv_rms * inv_rms / length);
    const Matrix h_res = of(job_.h_res, token);
    for (int64_t i = 0; job_.products.mixes && i < n; ++i) {
      for (int64_t j = 0; j < n; ++j) weights[(i + 1) * n + j] = h_res.row(i).at<W>(j);
    }
  }

  const Job& job_;
  const Parts& parts_;
  const Addresses addresses_;
  const int64_t first_, count_;
  std::byte* const scratch_;
  const Row scale_, base_;
};

template <class W>
void write_totals(const Job& job, Addresses addresses, const double* totals) {
  const int64_t outputs = job.parts.outputs();
  double scales[3] = {};
  for (int64_t output = 0; output < outputs; ++output) {
    if (job.grad_base) job.grad_base.at(addresses, 0).first.at<W>(output) = static_cast<W>(totals[output]);
    scales[job.parts.part_of(output)] += totals[outputs + output];
  }
  for (int64_t part = 0; part < job.scales; ++part)
    job.grad_scale.at(addresses, 0).first.at<W>(part) = static_cast<W>(scales[part]);
}

template <class W>
void run_waves(const Job& job, Addresses addresses, std::byte* workspace) {
  auto* const records = reinterpret_cast<W*>(workspace);
  auto* const totals = reinterpret_cast<double*>(workspace + job.sums_offset());
  const int64_t sum_count = job.sum_count();
  double* const sums = totals + sum_count;
  std::byte* const scratch = workspace + job.scratch_offset();
  std::fill_n(totals, sum_count, 0.0);
  for (int64_t first = 0; first < job.tokens; first += job.wave) {
    const int64_t count = std::min(job.wave, job.tokens - first);
    const int64_t groups = divide_up(count, job.group);
    parallel_for(groups, job.group_workers, [&](int64_t group, int worker) {
      const int64_t start = group * job.group;
      Group<W>(job, addresses, first + start, std::min(job.group, count - start),
               scratch + worker * job.group_scratch_bytes())
          .run(records + start * job.products.record_size(), sums + group * sum_count);
    });
    for (int64_t group = 0; group < groups; ++group) {
      for (int64_t sum = 0; sum < sum_count; ++sum) totals[sum] += sums[group * sum_count + sum];
    }
    parallel_for(job.tasks, job.task_workers, [&](int64_t task, int worker) {
      job.products.run(addresses, task, first, count, records, scratch + worker * job.products.scratch_bytes());
    });
  }
  write_totals<W>(job, addresses, totals);
}

void split_tokens(Job& job, int64_t token_bytes) {
  constexpr int64_t kWaveBytes = 8 << 20;
  constexpr int64_t kGroupBytes = 512 << 10;
  constexpr int64_t kRecordBytes = 256 << 10;
  const int64_t outputs = job.parts.outputs();
  // The second phase should find a wave in the last-level cache. But each wave also reads and writes the parameters.
  const int64_t efficient = std::max(kWaveBytes / token_bytes, 10 * outputs);
  const int64_t fitting = kRecordBytes / ((2 * outputs + 1) * wide_size(job.sinkhorn.dtype));
  job.wave = round_up(std::max({std::min({efficient, fitting, ProjectionBackward::kLongestSum}),
                                divide_up(job.tokens, kMaxWaves), int64_t{1}}),
                      ProjectionBackward::kTallestTile);
  job.wave = std::min(job.tokens, job.wave);
  job.group = std::clamp<int64_t>(kGroupBytes / token_bytes, 4, kGroup);
  job.products.needs_totals = job.wave > ProjectionBackward::kLongestSum;
}

// Each column is summed on its own, so this split may follow the threads.
void split_columns(Job& job, int64_t budget, int64_t threads) {
  constexpr int64_t kScratchBytes = 640 << 10;
  ProjectionBackward& products = job.products;
  // A piece must fit the stage of a `Writer`, even with a remainder.
  const int64_t widest = kStageBytes / 2 / wide_size(products.forward.dtype);
  const int64_t columns = products.forward.columns;
  const auto fit = [&](int64_t streams, int64_t narrowest) {
    products.task_streams = streams;
    products.task_columns = std::min(widest, round_up(columns, kWidestPack));
    const auto is_good = [&] {
      return products.scratch_bytes() <= std::min(kScratchBytes, budget / threads) &&
             (threads == 1 || products.tasks() >= 2 * threads);
    };
    while (!is_good() && products.task_columns > narrowest)
      products.task_columns = round_up(products.task_columns / 2, narrowest);
    return is_good();
  };
  // A task that has all the streams reads the rows that they share only once, but short pieces of rows are slow.
  const int64_t streams = products.forward.streams;
  if (streams > 16 || !fit(streams, products.mixes ? 64 : 256)) fit(1, 64);
  job.tasks = products.tasks();
}

// Without tokens, every sum over them is zero.
Work clear(const Parameters& gradients) {
  struct Target {
    Matrices matrix;
    int64_t rows, columns, element_size;
  };
  std::vector<Target> targets;
  for (const Operand* it : {&gradients.fn, &gradients.scale, &gradients.base, &gradients.gamma}) {
    if (it->elements > 0)
      targets.push_back({{*it, 0}, it->elements / it->shape.back(), it->shape.back(), it->element_size});
  }
  return [targets = std::move(targets)](Addresses addresses, std::byte* /*workspace*/) {
    std::byte zero[sizeof(double)] = {};
    for (const Target& it : targets) {
      for (int64_t row = 0; row < it.rows; ++row)
        copy_elements(it.matrix.at(addresses, 0).row(row), {zero, 0}, it.columns, it.element_size);
    }
  };
}

}  // namespace

Plan finish_pre_backward(const Layout& layout, const Parameters& parameters, const Parameters& gradients,
                         const Operand& grad_h_in, PreBackward pre) {
  Planner& planner = layout.planner();
  require_iterations(planner, pre.sinkhorn.iters, 0);
  require_epsilon(planner, "eps", pre.sinkhorn.eps);
  planner.require_with(gradients.gamma, parameters.gamma);
  if (!planner.has_work()) return planner.finish();
  if (layout.tokens() == 0) return planner.finish(clear(gradients));

  Job job{std::move(pre)};
  job.fold = layout.fold(grad_h_in);
  job.products = {.forward = parameters.projection(layout, job.parts),
                  .grad_in = job.grad_x ? job.fold.row : Matrices(),
                  .residual = job.grad_x ? job.residual : Matrices(),
                  .grad_x = job.grad_x,
                  .grad_fn = {gradients.fn, 0},
                  .grad_gamma = {gradients.gamma, 0},
                  .mixes = job.grad_x && job.h_res,
                  .streams_results = layout.streams_results()};
  job.scale = {parameters.scale, 0};
  job.base = {parameters.base, 0};
  job.grad_scale = {gradients.scale, 0};
  job.grad_base = {gradients.base, 0};
  job.scales = gradients.scale.elements;
  job.sinkhorn.dtype = wide_dtype(job.fold.dtype);
  job.sinkhorn.size = job.parts.res_rows;
  job.tokens = layout.tokens();
  split_tokens(job, std::max<int64_t>(layout.count() * layout.columns() * layout.streams().element_size, 1));

  const int64_t budget = workspace_budget(planner.total_bytes()) - job.scratch_offset();
  const int64_t threads =
      std::clamp<int64_t>(kCostOfAByte * planner.total_bytes() / tuning.chunk_bytes, 1, threads_here());
  const auto workers_for = [&](int64_t tasks, int64_t each_bytes) {
    return static_cast<int>(
        std::clamp<int64_t>(std::min(tasks, budget / std::max<int64_t>(each_bytes, 1)), 1, threads));
  };
  job.group_workers = workers_for(job.groups(), job.group_scratch_bytes());
  int64_t scratch_bytes = job.group_workers * job.group_scratch_bytes();
  if (job.grad_x || job.products.grad_fn || job.products.grad_gamma) {
    split_columns(job, budget, threads);
    job.task_workers = workers_for(job.tasks, job.products.scratch_bytes());
    scratch_bytes = std::max(scratch_bytes, job.task_workers * job.products.scratch_bytes());
  }
  const int64_t workspace_bytes = job.scratch_offset() + scratch_bytes;
  auto work = [job = std::move(job)](Addresses addresses, std::byte* workspace) {
    (job.sinkhorn.dtype == DType::Float64 ? run_waves<double> : run_waves<float>)(job, addresses, workspace);
  };
  return planner.finish(std::move(work), workspace_bytes);
}

}  // namespace pullback::mhc
