// The operators of the C++ API, under the names of its functions and fields.
#include "cli/problem.h"
#include "cli/shapes.h"
#include "pullback/pullback.h"

namespace pullback::cli {
namespace {

using MakePlan = Plan (*)(const Problem&);

class PlanRunner : public Runner {
 public:
  explicit PlanRunner(Plan plan) : plan_(std::move(plan)), workspace_(plan_.workspace_size()) {}
  void run() override { plan_.run(workspace_.data()); }

 private:
  Plan plan_;
  Memory workspace_;
};

struct Table {
  void add(const char* name, Description description, MakePlan make_plan) {
    operators.emplace_back(name, std::move(description), [=](Problem& problem) {
      size_t workspace_bytes = 0;
      try {
        workspace_bytes = make_plan(problem).workspace_size();
      } catch (const InvalidArgument& error) {
        throw Refused(error.what());
      }
      problem.allocate(/*copies=*/1, workspace_bytes);
      return std::make_unique<PlanRunner>(make_plan(problem));
    });
  }

  std::vector<Operator> operators;
};

// The words of a choice are in the order of its enum.
PadMode mode_of(const Problem& p) { return static_cast<PadMode>(p.integer("mode")); }
Normalization normalization_of(const Problem& p) { return static_cast<Normalization>(p.integer("normalization")); }
Ranges ranges_of(const Problem& p) {
  return {.starts = p.integers("starts"),
          .ends = p.integers("ends"),
          .axes = p.integers("axes"),
          .steps = p.integers("steps")};
}

void add_padding(Table& table) {
  const std::string pads = "pads ints; mode constant|replicate|reflect|circular = constant; ";
  const Derive derive = derive_padding("pads", mode_of);
  table.add("pad",
            {"pads or crops the last axes, by (left, right) pairs with the last axis first",
             "x T[X...]; " + pads + "value? scalar(T); out y T[Y...]", "", derive},
            [](const Problem& p) {
              return plan_pad({.x = p.tensor("x"),
                               .pads = p.integers("pads"),
                               .mode = mode_of(p),
                               .value = p.optional("value"),
                               .y = p.tensor("y")});
            });
  table.add("pad_backward", {"the gradient of pad", "grad_y T[Y...]; " + pads + "out grad_x T[X...]", "0", derive},
            [](const Problem& p) {
              return plan_pad_backward({.grad_y = p.tensor("grad_y"),
                                        .pads = p.integers("pads"),
                                        .mode = mode_of(p),
                                        .grad_x = p.tensor("grad_x")});
            });
}

void add_slicing(Table& table) {
  const std::string ranges = "starts ints; ends ints; axes? ints; steps? ints; ";
  table.add(
      "slice",
      {"takes a range of each of some axes", "x T[X...]; " + ranges + "out y T[Y...]", "", derive_slicing(ranges_of)},
      [](const Problem& p) { return plan_slice({.x = p.tensor("x"), .ranges = ranges_of(p), .y = p.tensor("y")}); });
  table.add("slice_backward",
            {"the gradient of slice, for an x of that shape",
             "grad_y T[Y...]; shape ints[X...]; " + ranges + "out grad_x T[X...]", "", derive_slicing(ranges_of)},
            [](const Problem& p) {
              return plan_slice_backward(
                  {.grad_y = p.tensor("grad_y"), .ranges = ranges_of(p), .grad_x = p.tensor("grad_x")});
            });

  const Derive subscript = derive_slicing([](const Problem& p) { return p.get<Slice>("slice"); });
  table.add("strided_slice", {"applies a NumPy subscript", "x T[X...]; slice subscript; out y T[Y...]", "", subscript},
            [](const Problem& p) {
              return plan_strided_slice({.x = p.tensor("x"), .slice = p.get<Slice>("slice"), .y = p.tensor("y")});
            });
  table.add("strided_slice_backward",
            {"the gradient of strided_slice, for an x of that shape",
             "grad_y T[Y...]; shape ints[X...]; slice subscript; out grad_x T[X...]", "", subscript},
            [](const Problem& p) {
              return plan_strided_slice_backward(
                  {.grad_y = p.tensor("grad_y"), .slice = p.get<Slice>("slice"), .grad_x = p.tensor("grad_x")});
            });
}

void add_modulation(Table& table) {
  table.add("modulate",
            {"y = x * (1 + scale) + shift", "x T[B...,L,D]; scale? C[B...,D]; shift? C[B...,D]; out y like x", "B*L*D"},
            [](const Problem& p) {
              return plan_modulate(
                  {.x = p.tensor("x"), .scale = p.optional("scale"), .shift = p.optional("shift"), .y = p.tensor("y")});
            });
  table.add("modulate_backward",
            {"the true gradients of modulate",
             "grad_y T[B...,L,D]; x? T[B...,L,D]; scale? C[B...,D]; shift? C[B...,D] unread; out grad_x? like grad_y;"
             "out grad_scale? like scale if x; out grad_shift? like shift",
             "3*B*L*D"},
            [](const Problem& p) {
              return plan_modulate_backward({.grad_y = p.tensor("grad_y"),
                                             .x = p.optional("x"),
                                             .scale = p.optional("scale"),
                                             .shift = p.optional("shift"),
                                             .grad_x = p.optional("grad_x"),
                                             .grad_scale = p.optional("grad_scale"),
                                             .grad_shift = p.optional("grad_shift")});
            });

  const std::string norm = "eps float = 1e-6; normalization layer|rms = layer; ";
  table.add("ada_norm",
            {"y = (normalised x * weight + bias) * (1 + scale) + shift",
             "x T[B...,L,D]; scale? C[B...,D]; shift? C[B...,D]; weight? C[D] rare; bias? C[D] rare; " + norm +
                 "out y like x; out mean? W[B...,L] if normalization=layer; out rstd? W[B...,L]",
             "4*B*L*D"},
            [](const Problem& p) {
              return plan_ada_norm({.x = p.tensor("x"),
                                    .scale = p.optional("scale"),
                                    .shift = p.optional("shift"),
                                    .weight = p.optional("weight"),
                                    .bias = p.optional("bias"),
                                    .y = p.tensor("y"),
                                    .mean = p.optional("mean"),
                                    .rstd = p.optional("rstd"),
                                    .eps = p.real("eps"),
                                    .normalization = normalization_of(p)});
            });
  table.add("ada_norm_backward",
            {"the gradients of ada_norm",
             "grad_y T[B...,L,D]; x T[B...,L,D]; rstd? W[B...,L] rare positive; mean? W[B...,L] rare;"
             "scale? C[B...,D]; shift? C[B...,D] unread; weight? C[D] rare; bias? C[D] rare;"
             "grad_residual? like x rare; " +
                 norm +
                 "out grad_x? like x; out grad_scale? like scale; out grad_shift? like shift;"
                 "out grad_weight? like weight if weight; out grad_bias? like bias if bias",
             "9*B*L*D"},
            [](const Problem& p) {
              return plan_ada_norm_backward({.grad_y = p.tensor("grad_y"),
                                             .x = p.tensor("x"),
                                             .rstd = p.optional("rstd"),
                                             .mean = p.optional("mean"),
                                             .scale = p.optional("scale"),
                                             .shift = p.optional("shift"),
                                             .weight = p.optional("weight"),
                                             .bias = p.optional("bias"),
                                             .grad_residual = p.optional("grad_residual"),
                                             .grad_x = p.optional("grad_x"),
                                             .grad_scale = p.optional("grad_scale"),
                                             .grad_shift = p.optional("grad_shift"),
                                             .grad_weight = p.optional("grad_weight"),
                                             .grad_bias = p.optional("grad_bias"),
                                             .eps = p.real("eps"),
                                             .normalization = normalization_of(p)});
            });

  table.add("gated_residual",
            {"y = x + gate * branch", "x T[B...,L,D]; gate C[B...,D]; branch like x; out y like x", "B*L*D"},
            [](const Problem& p) {
              return plan_gated_residual(
                  {.x = p.tensor("x"), .gate = p.tensor("gate"), .branch = p.tensor("branch"), .y = p.tensor("y")});
            });
  table.add("gated_residual_backward",
            {"the gradients of gated_residual; that of x is grad_y itself",
             "grad_y T[B...,L,D]; gate? C[B...,D]; branch? like grad_y; out grad_gate? like gate if branch;"
             "out grad_branch? like grad_y if gate",
             "2*B*L*D"},
            [](const Problem& p) {
              return plan_gated_residual_backward({.grad_y = p.tensor("grad_y"),
                                                   .gate = p.optional("gate"),
                                                   .branch = p.optional("branch"),
                                                   .grad_gate = p.optional("grad_gate"),
                                                   .grad_branch = p.optional("grad_branch")});
            });
}

void add_mhc_projections(Table& table) {
  const std::string pre = "x T[B...,N,D]; fn W[N*N+2*N,N*D] small; scale W[3]; base W[N*N+2*N]; gamma? W[N,D] rare; ";
  table.add("mhc_pre",
            {"the step of mHC before a block, with Sinkhorn",
             pre + "iters int = 20; eps float = 1e-6; norm_eps float = 1e-6; out h_in T[B...,D]; out h_post W[B...,N];"
                   "out h_res W[B...,N,N]; out h_mix? W[B...,N*N+2*N]; out inv_rms? W[B...]",
             kPreMultiplyAdds},
            [](const Problem& p) {
              return plan_mhc_pre({.x = p.tensor("x"),
                                   .fn = p.tensor("fn"),
                                   .scale = p.tensor("scale"),
                                   .base = p.tensor("base"),
                                   .gamma = p.optional("gamma"),
                                   .h_in = p.tensor("h_in"),
                                   .h_post = p.tensor("h_post"),
                                   .h_res = p.tensor("h_res"),
                                   .h_mix = p.optional("h_mix"),
                                   .inv_rms = p.optional("inv_rms"),
                                   .iters = p.integer("iters"),
                                   .eps = p.real("eps"),
                                   .norm_eps = p.real("norm_eps")});
            });
  table.add("mhc_pre_backward",
            {"the gradients of mhc_pre",
             pre + "h_mix W[B...,N*N+2*N]; inv_rms W[B...] positive; grad_h_in? T[B...,D]; grad_h_post? W[B...,N];"
                   "grad_h_res? W[B...,N,N]; grad_residual? like x rare; h_res? W[B...,N,N] rare; iters int = 20;"
                   "eps float = 1e-6; out grad_x? like x; out grad_fn? like fn; out grad_scale? like scale;"
                   "out grad_base? like base; out grad_gamma? like gamma if gamma",
             kPreBackwardMultiplyAdds},
            [](const Problem& p) {
              return plan_mhc_pre_backward({.grad_h_in = p.optional("grad_h_in"),
                                            .grad_h_post = p.optional("grad_h_post"),
                                            .grad_h_res = p.optional("grad_h_res"),
                                            .x = p.tensor("x"),
                                            .fn = p.tensor("fn"),
                                            .scale = p.tensor("scale"),
                                            .base = p.tensor("base"),
                                            .gamma = p.optional("gamma"),
                                            .h_mix = p.tensor("h_mix"),
                                            .inv_rms = p.tensor("inv_rms"),
                                            .grad_residual = p.optional("grad_residual"),
                                            .h_res = p.optional("h_res"),
                                            .grad_x = p.optional("grad_x"),
                                            .grad_fn = p.optional("grad_fn"),
                                            .grad_scale = p.optional("grad_scale"),
                                            .grad_base = p.optional("grad_base"),
                                            .grad_gamma = p.optional("grad_gamma"),
                                            .iters = p.integer("iters"),
                                            .eps = p.real("eps")});
            });

  const std::string head = "x T[B...,N,D]; fn W[N,N*D] small; scale W[1]; base W[N]; ";
  table.add(
      "mhc_head",
      {"folds the streams of mHC into one",
       head + "eps float = 1e-6; norm_eps float = 1e-6; out y T[B...,D]; out h_mix? W[B...,N]; out inv_rms? W[B...]",
       "B*N*D*N+2*B*N*D"},
      [](const Problem& p) {
        return plan_mhc_head({.x = p.tensor("x"),
                              .fn = p.tensor("fn"),
                              .scale = p.tensor("scale"),
                              .base = p.tensor("base"),
                              .y = p.tensor("y"),
                              .h_mix = p.optional("h_mix"),
                              .inv_rms = p.optional("inv_rms"),
                              .eps = p.real("eps"),
                              .norm_eps = p.real("norm_eps")});
      });
  table.add("mhc_head_backward",
            {"the gradients of mhc_head",
             head + "h_mix W[B...,N]; inv_rms W[B...] positive; grad_y T[B...,D]; eps float = 1e-6; out grad_x? like x;"
                    "out grad_fn? like fn; out grad_scale? like scale; out grad_base? like base",
             "2*B*N*D*N+3*B*N*D"},
            [](const Problem& p) {
              return plan_mhc_head_backward({.grad_y = p.tensor("grad_y"),
                                             .x = p.tensor("x"),
                                             .fn = p.tensor("fn"),
                                             .scale = p.tensor("scale"),
                                             .base = p.tensor("base"),
                                             .h_mix = p.tensor("h_mix"),
                                             .inv_rms = p.tensor("inv_rms"),
                                             .grad_x = p.optional("grad_x"),
                                             .grad_fn = p.optional("grad_fn"),
                                             .grad_scale = p.optional("grad_scale"),
                                             .grad_base = p.optional("grad_base"),
                                             .eps = p.real("eps")});
            });
}

void add_mhc_mixing(Table& table) {
  table.add("mhc_post",
            {"the step of mHC after a block: y[j] = sum over i of h_res[i, j] * x[i], plus h_post[j] * h_out",
             "x T[B...,N,D]; h_res W[B...,N,N]; h_out? T[B...,D]; h_post? W[B...,N]; out y like x", kPostMultiplyAdds},
            [](const Problem& p) {
              return plan_mhc_post({.x = p.tensor("x"),
                                    .h_res = p.tensor("h_res"),
                                    .h_out = p.optional("h_out"),
                                    .h_post = p.optional("h_post"),
                                    .y = p.tensor("y")});
            });
  table.add("mhc_post_backward",
            {"the gradients of mhc_post",
             "grad_y T[B...,N,D]; x? like grad_y; h_res? W[B...,N,N]; h_out? T[B...,D]; h_post? W[B...,N];"
             "out grad_x? like grad_y if h_res; out grad_h_res? like h_res if x; out grad_h_out? like h_out if h_post;"
             "out grad_h_post? like h_post if h_out",
             kPostBackwardMultiplyAdds},
            [](const Problem& p) {
              return plan_mhc_post_backward({.grad_y = p.tensor("grad_y"),
                                             .x = p.optional("x"),
                                             .h_res = p.optional("h_res"),
                                             .h_out = p.optional("h_out"),
                                             .h_post = p.optional("h_post"),
                                             .grad_x = p.optional("grad_x"),
                                             .grad_h_res = p.optional("grad_h_res"),
                                             .grad_h_out = p.optional("grad_h_out"),
                                             .grad_h_post = p.optional("grad_h_post")});
            });

  table.add("mhc_expand", {"copies each token into streams", "x T[B...,D]; streams int = 4; out y T[B...,streams,D]"},
            [](const Problem& p) { return plan_mhc_expand({.x = p.tensor("x"), .y = p.tensor("y")}); });
  table.add("mhc_expand_backward", {"the gradient of mhc_expand", "grad_y T[B...,N,D]; out grad_x T[B...,D]", "B*N*D"},
            [](const Problem& p) {
              return plan_mhc_expand_backward({.grad_y = p.tensor("grad_y"), .grad_x = p.tensor("grad_x")});
            });

  const std::string logits = "logits T[B...,N,N]; iters int = 20; eps float = 1e-6; ";
  table.add(
      "sinkhorn", {"makes square matrices nearly doubly stochastic", logits + "out y like logits", "4*iters*B*N*N"},
      [](const Problem& p) {
        return plan_sinkhorn(
            {.logits = p.tensor("logits"), .y = p.tensor("y"), .iters = p.integer("iters"), .eps = p.real("eps")});
      });
  table.add("sinkhorn_backward",
            {"the gradient of the iterations that sinkhorn runs",
             "grad_y T[B...,N,N]; " + logits + "out grad_logits like logits", "10*iters*B*N*N"},
            [](const Problem& p) {
              return plan_sinkhorn_backward({.grad_y = p.tensor("grad_y"),
                                             .logits = p.tensor("logits"),
                                             .grad_logits = p.tensor("grad_logits"),
                                             .iters = p.integer("iters"),
                                             .eps = p.real("eps")});
            });
}

}  // namespace

std::vector<Operator> own_operators() {
  Table table;
  add_padding(table);
  add_slicing(table);
  add_modulation(table);
  add_mhc_projections(table);
  add_mhc_mixing(table);
  return std::move(table.operators);
}

}  // namespace pullback::cli
