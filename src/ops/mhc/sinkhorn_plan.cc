#include <utility>

#include "ops/mhc/sinkhorn.h"
#include "pullback/mhc.h"

namespace pullback {
namespace mhc {

Layout square_layout(Planner& planner, const Operand& matrices) {
  require_float(planner, matrices);
  if (matrices.rank() < 2 || matrices.shape.end()[-2] != matrices.shape.back()) {
    planner.refuse("{} has shape {} but must be [..., N, N]", matrices.name, matrices.shape);
  }
  return {planner, matrices};
}

Plan finish_sinkhorn(const Layout& layout, Sinkhorn sinkhorn, Matrices logits, Matrices grad_y, Matrices result) {
  Planner& planner = layout.planner();
  require_iterations(planner, sinkhorn.iters, 1);
  require_epsilon(planner, "eps", sinkhorn.eps);
  if (!planner.has_work()) return planner.finish();
  layout.require_at_most(kMaxStreams);
  const DType dtype = layout.streams().dtype;
  sinkhorn.dtype = wide_dtype(dtype);
  sinkhorn.size = layout.count();

  const int64_t tokens = layout.tokens();
  const int64_t scratch_bytes = grad_y ? sinkhorn.backward_bytes() : sinkhorn.forward_bytes();
  // A step takes about as long as moving its matrices through memory.
  const int64_t group_bytes = sinkhorn.plane_bytes() * (2 * sinkhorn.iters * (grad_y ? 2 : 1) + 16);
  const Schedule schedule = layout.schedule(divide_up(tokens, kGroup), group_bytes, scratch_bytes);
  auto work = [=, job = SinkhornTensors{std::move(sinkhorn), dtype, std::move(logits), std::move(grad_y),
                                        std::move(result)}](Addresses addresses, std::byte* workspace) {
    schedule.run([&](int64_t first, int64_t last, int worker) {
      for (int64_t token = first * kGroup; token < last * kGroup; token += kGroup)
        job.run(addresses, token, std::min(kGroup, tokens - token), workspace + worker * scratch_bytes);
    });
  };
  return planner.finish(std::move(work), schedule.workers() * scratch_bytes);
}

}  // namespace mhc

Plan plan_sinkhorn(const SinkhornArguments& arguments, const Spelling& spelling) {
  Planner planner("sinkhorn", spelling);
  const Operand& logits = planner.input("logits", arguments.logits);
  const Operand& y = planner.output("y", arguments.y);

  const mhc::Layout layout = mhc::square_layout(planner, logits);
  layout.check_streams(y);
  return finish_sinkhorn(layout, {.iters = arguments.iters, .eps = arguments.eps}, layout.view(logits), {},
                         layout.view(y));
}

Plan plan_sinkhorn_backward(const SinkhornBackwardArguments& arguments, const Spelling& spelling) {
  Planner planner("sinkhorn_backward", spelling);
  const Operand& grad_y = planner.input("grad_y", arguments.grad_y);
  const Operand& logits = planner.input("logits", arguments.logits);
  const Operand& grad_logits = planner.output("grad_logits", arguments.grad_logits);

  const mhc::Layout layout = mhc::square_layout(planner, logits);
  layout.check_streams(grad_y);
  layout.check_streams(grad_logits);
  return finish_sinkhorn(layout, {.iters = arguments.iters, .eps = arguments.eps}, layout.view(logits),
                         layout.view(grad_y), layout.view(grad_logits));
}

}  // namespace pullback
