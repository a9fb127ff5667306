// The aclnn entry points. A signature has the parameters of the first phase, in their order and under their names.
#include "aclnn_headers.h"
#include "cli/aclnn.h"
#include "cli/shapes.h"

// The name and the two phases of an operator.
#define PULLBACK_PHASES(name) #name, phases_of(name##GetWorkspaceSize, name)

namespace pullback::cli {
namespace {

struct Table {
  void add(const char* name, Phases phases, Description description) {
    operators.push_back(entry_point(name, std::move(phases), std::move(description)));
  }

  std::vector<Operator> operators;
};

Derive derive_padding_in(PadMode mode, const std::string& pads) {
  return derive_padding(pads, [=](const Problem&) { return mode; });
}

Description padding(PadMode mode, std::string_view verb, int axes) {
  return {fmt::format("pads {} by {}", axes == 1 ? "the last axis" : fmt::format("the last {} axes", axes), verb),
          "self T[X...]; padding ints; out out T[Y...]", "", derive_padding_in(mode, "padding")};
}

Description padding_backward(PadMode mode, std::string_view forward) {
  return {fmt::format("the gradient of {}", forward),
          "gradOutput T[Y...]; self T[X...] unread; padding ints; out gradInput like self", "0",
          derive_padding_in(mode, "padding")};
}

#define PULLBACK_ADD_PADDING(name, mode, verb, axes)           \
  table.add(PULLBACK_PHASES(name), padding(mode, verb, axes)); \
  table.add(PULLBACK_PHASES(name##Backward), padding_backward(mode, #name))

void add_padding(Table& table) {
  table.add(PULLBACK_PHASES(aclnnConstantPadNd),
            {"pads the last axes with a value", "self T[X...]; pad ints; value scalar = 0; out out T[Y...]", "",
             derive_padding_in(PadMode::Constant, "pad")});
  PULLBACK_ADD_PADDING(aclnnReplicationPad1d, PadMode::Replicate, "repeating the edge", 1);
  PULLBACK_ADD_PADDING(aclnnReplicationPad2d, PadMode::Replicate, "repeating the edge", 2);
  PULLBACK_ADD_PADDING(aclnnReplicationPad3d, PadMode::Replicate, "repeating the edge", 3);
  PULLBACK_ADD_PADDING(aclnnReflectionPad1d, PadMode::Reflect, "reflection", 1);
  PULLBACK_ADD_PADDING(aclnnReflectionPad2d, PadMode::Reflect, "reflection", 2);
  PULLBACK_ADD_PADDING(aclnnReflectionPad3d, PadMode::Reflect, "reflection", 3);
  PULLBACK_ADD_PADDING(aclnnCircularPad2d, PadMode::Circular, "wrapping around", 2);
  PULLBACK_ADD_PADDING(aclnnCircularPad3d, PadMode::Circular, "wrapping around", 3);
}

void add_slicing(Table& table) {
  table.add(PULLBACK_PHASES(aclnnSlice),
            {"takes a range of one axis", "self T[X...]; dim int; start int; end int; step int = 1; out out T[Y...]",
             "", derive_slicing([](const Problem& p) {
               return Ranges{{p.integer("start")}, {p.integer("end")}, {p.integer("dim")}, {p.integer("step")}};
             })});
  table.add(PULLBACK_PHASES(aclnnSliceV2),
            {"takes a range of each of some axes",
             "self T[X...]; starts ints; ends ints; axes ints; steps ints; out out T[Y...]", "",
             derive_slicing([](const Problem& p) {
               return Ranges{p.integers("starts"), p.integers("ends"), p.integers("axes"), p.integers("steps")};
             })});

  const std::string lists = "begin ints; end ints; strides ints; ";
  const std::string masks =
      "beginMask int = 0; endMask int = 0; ellipsisMask int = 0; newAxisMask int = 0; shrinkAxisMask int = 0; ";
  const Derive derive = derive_slicing([](const Problem& p) {
    return Slice{p.integers("begin"),      p.integers("end"),          p.integers("strides"),
                 p.integer("beginMask"),   p.integer("endMask"),       p.integer("ellipsisMask"),
                 p.integer("newAxisMask"), p.integer("shrinkAxisMask")};
  });
  table.add(PULLBACK_PHASES(aclnnStridedSlice), {"applies a subscript in TensorFlow's encoding",
                                                 "self T[X...]; " + lists + masks + "out out T[Y...]", "", derive});
  table.add(PULLBACK_PHASES(aclnnStridedSliceGrad),
            {"the gradient of aclnnStridedSlice, for a self of that shape",
             "shape ints[X...]; " + lists + "dy T[Y...]; " + masks + "out out T[X...]", "", derive});
}

void add_modulation(Table& table) {
  table.add(PULLBACK_PHASES(aclnnModulate),
            {"out = self * (1 + scale) + shift",
             "self T[B,L,D]; scaleOptional? T[B,D]; shiftOptional? T[B,D]; out out like self", "B*L*D"});
  table.add(PULLBACK_PHASES(aclnnModulateBackward),
            {"grad_input = grad_output * scale, NOT * (1 + scale), and the gradients of scale and shift",
             "grad_output T[B,L,D]; input T[B,L,D]; scale? T[B,D]; shift? T[B,D] unread; out grad_input like input;"
             "out grad_scale? like scale if scale; out grad_shift? like shift",
             "3*B*L*D"});

  const std::string affine = "weightOptional? P[H] rare; biasOptional? P[H] rare; ";
  const std::string forward =
      "x T[B...,S,H]; scale T[B...,H]; shift T[B...,H]; " + affine + "epsilon float; out out like x";
  table.add(PULLBACK_PHASES(aclnnAdaLayerNorm),
            {"out = (layer norm of x * weight + bias) * (1 + scale) + shift", forward, "4*B*S*H"});
  table.add(PULLBACK_PHASES(aclnnAdaLayerNormV2),
            {"aclnnAdaLayerNorm, with the statistics for the backward pass",
             forward + "; out meanOutOptional? T[B...,S,1]; out rstdOutOptional? T[B...,S,1]", "4*B*S*H"});
  table.add(PULLBACK_PHASES(aclnnAdaLayerNormBackward),
            {"the gradients of aclnnAdaLayerNorm, from the statistics that it is given",
             "gradOut T[B...,S,H]; input T[B...,S,H]; normalizedShape ints[H]; rstd T[B...,S,1] positive;"
             "mean T[B...,S,1]; scale T[B...,H]; shift T[B...,H] unread; " +
                 affine +
                 "out gradInputOut? like input; out gradScaleOut? like scale; out gradShiftOut? like shift;"
                 "out gradWeightOut? like weightOptional if weightOptional;"
                 "out gradBiasOut? like biasOptional if biasOptional",
             "7*B*S*H"});
}

void add_mhc(Table& table) {
  const std::string post = "x T[B...,N,D]; hRes float32[B...,N,N]; hOut T[B...,D]; hPost float32[B...,N]; ";
  table.add(PULLBACK_PHASES(aclnnMhcPost), {"out[j] = sum over i of hRes[i, j] * x[i], plus hPost[j] * hOut",
                                            post + "out out like x", kPostMultiplyAdds});
  table.add(PULLBACK_PHASES(aclnnMhcPostBackward),
            {"the gradients of aclnnMhcPost",
             "gradOutput T[B...,N,D]; " + post +
                 "out gradX like x; out gradHres like hRes; out gradHout like hOut; out gradHpost like hPost",
             kPostBackwardMultiplyAdds});

  const std::string pre = "x T[B...,N,D]; phi float32[N*N+2*N,N*D] small; alpha float32[3]; ";
  const std::string bias = "bias float32[N*N+2*N]; ";
  const std::string gradients =
      "out gradX like x; out gradPhi like phi; out gradAlpha like alpha;"
      "out gradBias float32[N*N+2*N]";
  table.add(PULLBACK_PHASES(aclnnMhcPre),
            {"the step of mHC before a block, without Sinkhorn",
             pre + "bias float32[Q]; gammaOptional? float32[N,D] rare; normEps float = 1e-6; hcEps float = 1e-6;"
                   "out hIn T[B...,D]; out hPost float32[B...,N]; out hRes? float32[B...,R...];"
                   "out invRmsOptional? float32[B...] if hMixOptional hPreOptional;"
                   "out hMixOptional? float32[B...,Q] if invRmsOptional hPreOptional;"
                   "out hPreOptional? float32[B...,N] if invRmsOptional hMixOptional",
             kPreMultiplyAdds, [](const Problem& p, Bindings& bindings) {
               if (p.has("phi") && !p.tensor("phi").shape.empty()) bindings.bind("Q", {p.tensor("phi").shape[0]});
               if (const auto usual = bindings.evaluate("N*N+2*N")) bindings.bind("Q", {*usual});
               // Some chips take one weight for each permutation of four streams in place of the matrix.
               const bool permutes = bindings.evaluate("N") == 4 && bindings.evaluate("Q") == 32;
               if (const auto res = permutes ? Shape{24} : bindings.shape({"N", "N"})) bindings.bind("R", *res);
             }});
  table.add(PULLBACK_PHASES(aclnnMhcPreBackward),
            {"the gradients of aclnnMhcPre",
             pre +
                 "gradHIn T[B...,D]; gradHPost float32[B...,N]; gradHRes float32[B...,N,N];"
                 "invRms float32[B...] positive; hMix float32[B...,N*N+2*N]; hPre float32[B...,N];"
                 "hPost float32[B...,N] positive; gammaOptional? float32[N,D] rare; gradXPostOptional? like x rare;"
                 "hcEps float = 1e-6; " +
                 gradients + "; out gradGamma? like gammaOptional if gammaOptional",
             kPreBackwardMultiplyAdds});

  table.add(PULLBACK_PHASES(aclnnMhcSinkhorn),
            {"makes square matrices nearly doubly stochastic",
             "x float32[B...,N,N]; eps float = 1e-6; numIters int = 20; out output like x;"
             "out normOut? float32[16*numIters*B*N]; out sumOut? float32[16*numIters*B]",
             "4*numIters*B*N*N"});
  table.add(PULLBACK_PHASES(aclnnMhcSinkhornBackward),
            {"the gradient of aclnnMhcSinkhorn, from the steps that it saved",
             "gradOutput float32[B...,N,N]; normOut float32[S*N] small; sumOut float32[S] positive;"
             "out out like gradOutput",
             "S*N*N", [](const Problem&, Bindings& bindings) {
               // A random problem has the usual 20 iterations.
               if (const auto usual = bindings.evaluate("16*20*B")) bindings.bind("S", {*usual});
             }});

  table.add(
      PULLBACK_PHASES(aclnnMhcPreSinkhorn),
      {"aclnnMhcPre without gamma, and then Sinkhorn",
       pre + bias +
           "hcMult int = 4; numIters int = 20; hcEps float = 1e-6; normEps float = 1e-6; needBackward bool = true;"
           "out hin T[B...,D]; out hPost float32[B...,N]; out hRes float32[B...,N*N];"
           "out hPre? float32[B...,N] if needBackward; out hcBeforeNorm? float32[B...,N*N+2*N] if needBackward;"
           "out invRms? float32[B...,1] if needBackward; out sumOut? float32[2*numIters,B...,N] if needBackward;"
           "out normOut? float32[2*numIters,B...,N,N] if needBackward",
       kPreMultiplyAdds});
  table.add(PULLBACK_PHASES(aclnnMhcPreSinkhornBackward),
            {"the gradients of aclnnMhcPreSinkhorn",
             "gradHin T[B...,D]; gradHPost float32[B...,N]; gradHRes float32[B...,N*N]; " + pre + bias +
                 "hPre float32[B...,N]; hcBeforeNorm float32[B...,N*N+2*N]; invRms float32[B...,1] positive;"
                 "sumOut float32[40,B...,N] positive; normOut float32[40,B...,N,N] small; hcEps float = 1e-6; " +
                 gradients,
             kPreBackwardMultiplyAdds});
}

}  // namespace

std::vector<Operator> entry_points() {
  Table table;
  add_padding(table);
  add_slicing(table);
  add_modulation(table);
  add_mhc(table);
  return std::move(table.operators);
}

}  // namespace pullback::cli
