#include <array>

#include "tests/fixture.h"

namespace pullback::simulator {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

using Modules = Simulator;

TEST_F(Modules, RefuseWhatTheyDoNotKnow) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"frobnicate.u32 %r0;", "unknown instruction 'frobnicate.u32', at line 10: frobnicate.u32 %r0;"},
      {"add.gently.u32 %r0, %r0, 1;", "unknown modifier '.gently'"},
      {"add.ftz.f64 %d0, %d0, %d0;", "unknown modifier '.ftz'"},
      {"add.b32 %r0, %r0, 1;", "has no type that it is known for"},
      {"div.f32 %r0, %r0, %r0;", "needs a modifier such as '.rn'"},
      {"add.u32 %r0, %r8, 1;", "unknown register '%r8'"},
      {"add.u32 %r0, %d0, 1;", "register '%d0' has the wrong type"},
      {"add.u32 %r0, %r0, 1, 2;", "expected ';'"},
      {"{ .reg .b32 x; } mov.u32 x, 1;", "unknown register 'x'"},
      {"bra nowhere;", "unknown label 'nowhere'"},
      {".local .b32 pullback.admit;", "'pullback.admit' is not a valid name"},
      {".shared .b8 s[49153]; st.shared.u8 [s], 0;", "too much shared memory"},
      {"call missing;", "'missing' is called but never defined"},
  };
  for (const auto& [body, message] : cases) {
    EXPECT_EQ(try_load(kernel_text(body, ".extern .func missing();")), CUDA_ERROR_INVALID_PTX) << body;
    EXPECT_THAT(log, HasSubstr(message));
  }
  EXPECT_EQ(try_load(kernel_text("call f;", ".func f() { call f; ret; }")), CUDA_ERROR_INVALID_PTX);
  EXPECT_THAT(log, HasSubstr("recursive"));
}

TEST_F(Modules, RefuseEveryTruncatedKernel) {
  const std::string text = kernel_text("{ .reg .b32 x; mov.b64 {x, %r0}, %a; } /* c */ .pragma \"nounroll\";");
  for (size_t size = text.find(".entry"); size <= text.rfind('}'); ++size) {
    EXPECT_EQ(try_load(text.substr(0, size)), CUDA_ERROR_INVALID_PTX) << text.substr(0, size);
  }
}

TEST_F(Modules, RefusePtxForANewerDriverOrDevice) {
  EXPECT_EQ(try_load(".version 8.1\n.target sm_75\n.address_size 64\n"), CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
  EXPECT_THAT(log, HasSubstr("8.1"));
  EXPECT_EQ(try_load(".version 8.0\n.target sm_80\n.address_size 64\n"), CUDA_ERROR_INVALID_PTX);
}

TEST_F(Modules, VariablesStartWithTheirValues) {
  const std::string variables =
      R"(.global .align 4 .b8 bytes[8] = {1, 2}; .const .f32 floats[] = {0f00000005, 0f00000006};
      .global .u64 pointer = generic(floats)+4; .global .u32 zero;)";
  EXPECT_THAT(run(R"(ld.global.v2.u16 {%r0, %r1}, [bytes]; ld.const.u32 %r2, [floats]; ld.global.u64 %d0, [pointer];
                     ld.u32 %r3, [%d0]; ld.global.u32 %r4, [zero]; add.u32 %r1, %r1, %r4;
                     st.v4.u32 [%a], {%r0, %r1, %r2, %r3};)",
                  1, 4, variables),
              ElementsAre(0x201, 0, 5, 6));
}

TEST_F(Modules, AStructIsCopiedAtTheLaunchAndHasAnAddress) {
  const CUfunction kernel = load(std::string(kHeader) + R"(
      .visible .entry k(.param .u8 shift, .param .align 8 .b8 context[4088]) {
        .reg .b32 %r<3>; .reg .b64 %d<4>;
        mov.u32 %r0, %tid.x; mov.b64 %d0, context; mad.wide.u32 %d1, %r0, 4, %d0; ld.param.u32 %r1, [%d1+8];
        cvta.param.u64 %d2, %d0; ld.u32 %r2, [%d2+4084]; add.u32 %r1, %r1, %r2;
        ld.param.u8 %r2, [shift]; shl.b32 %r1, %r1, %r2;
        ld.param.u64 %d3, [context]; mad.wide.u32 %d3, %r0, 4, %d3; st.global.u32 [%d3], %r1; ret;
      })");
  struct {
    CUdeviceptr output = zeros(2);
    std::array<uint32_t, 1020> table = {1, 2};
  } argument;
  argument.table.back() = 10;
  uint8_t shift = 1;
  std::vector<void*> parameters = {&shift, &argument};
  EXPECT_CUDA(cuLaunchKernel(kernel, 1, 1, 1, 2, 1, 1, 0, {}, parameters.data(), nullptr));
  argument.table = {};
  EXPECT_THAT(download(argument.output, 2), ElementsAre(22, 24));
  EXPECT_EQ(try_load(std::string(kHeader) + ".entry k(.param .b8 large[4097]) { ret; }"), CUDA_ERROR_INVALID_PTX);
}

TEST_F(Modules, LaunchesKeepToTheLimits) {
  const CUfunction bounded = load(kernel_text("", "", ".maxntid 128, 1, 1 .minnctapersm 2"));
  EXPECT_CUDA(launch(bounded, 1, 128, 0));
  EXPECT_EQ(launch(bounded, 1, 129, 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(launch(bounded, 0, 1, 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(launch(compile(""), 1, 1025, 0), CUDA_ERROR_INVALID_VALUE);
  CUfunction missing{};
  EXPECT_EQ(cuModuleGetFunction(&missing, module, "other"), CUDA_ERROR_NOT_FOUND);
}

TEST_F(Modules, TheLaunchSizesDynamicSharedMemory) {
  const CUfunction kernel = compile("st.shared.u32 [s+60], 1;", ".extern .shared .align 4 .b8 s[];");
  CUdeviceptr unused = 0;
  std::vector<void*> parameters = {&unused, &unused};
  const auto with = [&](unsigned bytes) {
    const CUresult result = cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, bytes, {}, parameters.data(), nullptr);
    return result == CUDA_SUCCESS ? cuCtxSynchronize() : result;
  };
  EXPECT_CUDA(with(64));
  EXPECT_EQ(with(50000), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(with(60), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Modules, LinkingJoinsVisibleNamesOnly) {
  std::string caller = kernel_text(
      "{ .param .b32 r; call (r), f; ld.param.b32 %r0, [r]; } ld.global.u32 %r1, [x];"
      "add.u32 %r0, %r0, %r1; st.u32 [%a], %r0;",
      ".extern .func (.param .b32 r) f(); .global .u32 x = 1;");
  std::string callee = std::string(kHeader) + R"(.global .u32 x = 20;
      .visible .func (.param .b32 r) f() { .reg .b32 v; ld.global.u32 v, [x]; st.param.b32 [r], v; ret; })";
  CUlinkState link{};
  const auto add = [&](std::string& text) {
    return cuLinkAddData_v2(link, CU_JIT_INPUT_PTX, text.data(), text.size() + 1, "part", 0, nullptr, nullptr);
  };
  void* image = nullptr;
  EXPECT_CUDA(cuLinkCreate_v2(0, nullptr, nullptr, &link));
  EXPECT_CUDA(add(caller));
  EXPECT_EQ(cuLinkComplete(link, &image, nullptr), CUDA_ERROR_INVALID_PTX);
  EXPECT_CUDA(add(callee));
  ASSERT_EQ(cuLinkComplete(link, &image, nullptr), CUDA_SUCCESS);
  const CUfunction kernel = load(static_cast<const char*>(image));
  EXPECT_CUDA(add(callee));
  EXPECT_EQ(cuLinkComplete(link, &image, nullptr), CUDA_ERROR_INVALID_PTX);
  EXPECT_CUDA(cuLinkDestroy(link));
  const CUdeviceptr a = zeros(1);
  EXPECT_CUDA(launch(kernel, 1, 1, a));
  EXPECT_EQ(word_at(a), 21);
}

}  // namespace
}  // namespace pullback::simulator
