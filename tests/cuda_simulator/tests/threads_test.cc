#include <algorithm>
#include <array>

#include "tests/fixture.h"

namespace pullback::simulator {
namespace {

using testing::Each;
using testing::ElementsAre;

using Threads = Simulator;

constexpr const char* kTakeTicket = "atom.global.add.u32 %r0, [%b], 1; st.global.u32 [%own], %r0;";

std::vector<uint32_t> tabulate(uint32_t count, uint32_t (*function)(uint32_t)) {
  std::vector<uint32_t> values(count);
  for (uint32_t index = 0; index < count; ++index) values[index] = function(index);
  return values;
}

TEST_F(Threads, TheSeedDecidesTheOrder) {
  const auto tickets = [&](int seed) {
    pullbackSimulatorSet("seed", seed);
    return run(kTakeTicket, 50, 40);
  };
  std::vector<uint32_t> first = tickets(1);
  EXPECT_EQ(tickets(1), first);
  EXPECT_NE(tickets(2), first);
  EXPECT_FALSE(std::ranges::is_sorted(first));
  std::ranges::sort(first);
  EXPECT_EQ(first, tabulate(2000, [](uint32_t index) { return index; }));
}

TEST_F(Threads, APlainIncrementLosesUpdates) {
  const std::string increment = "ld.global.u32 %r0, [%a]; add.u32 %r0, %r0, 1; st.global.u32 [%a], %r0;";
  EXPECT_LT(run(increment, 1, 32)[0], 32);
  EXPECT_LT(run(increment, 32, 1)[0], 32);
  EXPECT_LT(run("and.b32 %r0, %t, 31; setp.ne.u32 %p0, %r0, 0; @%p0 exit;" + increment, 1, 1024)[0], 32);
}

TEST_F(Threads, AWarpIsNotInLockstep) {
  const auto exchange = [&](const std::string& between) {
    return run(R"(.shared .b32 s[32]; mov.u32 %r0, s; mad.lo.u32 %r1, %t, 4, %r0; st.volatile.shared.u32 [%r1], 1;)" +
                   between + R"(xor.b32 %r2, %t, 1; mad.lo.u32 %r1, %r2, 4, %r0; ld.volatile.shared.u32 %r3, [%r1];
                   st.global.u32 [%own], %r3;)",
               50, 32);
  };
  EXPECT_THAT(exchange(""), testing::Contains(kPoisoned));
  EXPECT_THAT(exchange("bar.warp.sync -1;"), Each(1));
}

TEST_F(Threads, ALockWorksWithinAndBetweenWarps) {
  EXPECT_EQ(run(R"(spin: atom.global.cas.b32 %r0, [%b], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra spin;
                   ld.volatile.global.u32 %r1, [%a]; add.u32 %r1, %r1, 1; st.volatile.global.u32 [%a], %r1;
                   membar.gl; atom.global.exch.b32 %r0, [%b], 0;)",
                3, 40)[0],
            120);
}

TEST_F(Threads, ABarrierDoesNotWaitForThreadsThatHaveExited) {
  const std::vector<uint32_t> seen = run(R"(.shared .b32 s[70]; setp.ge.u32 %p0, %t, 70; @%p0 ret;
      mov.u64 %d0, s; mad.wide.u32 %d1, %t, 4, %d0; st.shared.u32 [%d1], %i; bar.sync 0;
      sub.u32 %r0, 69, %t; mad.wide.u32 %d1, %r0, 4, %d0; cvta.shared.u64 %d1, %d1; ld.u32 %r1, [%d1];
      st.global.u32 [%own], %r1;)",
                                         40, 128);
  EXPECT_EQ(seen, tabulate(40 * 128, [](uint32_t i) { return i % 128 < 70 ? i / 128 * 128 + 69 - i % 128 : 0; }));
}

TEST_F(Threads, ABarrierCountsTheVotesOfEachRound) {
  const std::vector<uint32_t> counts = run(R"(setp.lt.u32 %p0, %t, 70; bar.red.popc.u32 %r0, 0, %p0;
      bar.red.popc.u32 %r1, 0, !%p0; mad.lo.u32 %r0, %r0, 1000, %r1; st.global.u32 [%own], %r0;)",
                                           5, 128);
  EXPECT_EQ(counts, tabulate(5 * 128, [](uint32_t) { return 70'058U; }));
}

TEST_F(Threads, ADeadlockIsAFault) {
  EXPECT_CUDA(launch(compile("setp.eq.u32 %p0, %t, 0; @%p0 bar.sync 0; bar.warp.sync -1;"), 1, 32, 0));
  EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_LAUNCH_FAILED);
}

TEST_F(Threads, ShufflesAndVotes) {
  const auto check = [&](const std::string& instruction, uint32_t (*expected)(uint32_t)) {
    const std::string body = "setp.lt.u32 %p1, %t, 5;" + instruction + "st.global.u32 [%own], %r0;";
    EXPECT_EQ(run(body, 1, 64), tabulate(64, expected)) << instruction;
  };
  check("shfl.sync.down.b32 %r0, %t, 3, 31, -1;", [](uint32_t t) { return t % 32 < 29 ? t + 3 : t; });
  check("shfl.sync.up.b32 %r0, %t, 3, 0x1800, -1;", [](uint32_t t) { return t % 8 >= 3 ? t - 3 : t; });
  check("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", [](uint32_t t) { return t ^ 5; });
  check("shfl.sync.idx.b32 %r0, %t, 2, 0x101f, -1;", [](uint32_t t) { return t / 16 * 16 + 2; });
  check("shfl.sync.down.b32 %r0|%p0, %t, 1, 31, -1; selp.u32 %r0, 1, 0, %p0;",
        [](uint32_t t) { return t % 32 < 31 ? 1U : 0; });
  check("setp.ge.u32 %p0, %t, 48; @%p0 exit; shfl.sync.idx.b32 %r0, %t, 20, 31, -1;",
        [](uint32_t t) { return std::array{20U, 20U, kPoisoned, 0U}[t / 16]; });
  check("vote.sync.ballot.b32 %r0, %p1, -1;", [](uint32_t t) { return t < 32 ? 31U : 0; });
  check("vote.sync.any.pred %p0, %p1, -1; selp.u32 %r0, 1, 0, %p0;", [](uint32_t t) { return t < 32 ? 1U : 0; });
  check("vote.sync.all.pred %p0, !%p1, -1; selp.u32 %r0, 1, 0, %p0;", [](uint32_t t) { return t < 32 ? 0 : 1U; });
}

TEST_F(Threads, EachKnowsItsPlaceInThreeDimensions) {
  std::string body = "mov.u32 %r0, 0;";
  for (const std::string name : {"ctaid.z", "ctaid.y", "ctaid.x", "tid.z", "tid.y", "tid.x"}) {
    body += "mov.u32 %r1, %n" + name;
    body += "; mov.u32 %r2, %" + name + "; mad.lo.u32 %r0, %r0, %r1, %r2;";
  }
  body += "mad.wide.u32 %d0, %r0, 4, %a; mov.u32 %r1, %laneid; add.u32 %r1, %r1, 1; red.global.add.u32 [%d0], %r1;";
  constexpr uint32_t kCount = 2 * 3 * 4 * 60;
  CUdeviceptr a = zeros(kCount);
  std::vector<void*> parameters = {&a, &a};
  EXPECT_CUDA(cuLaunchKernel(compile(body), 2, 3, 4, 5, 4, 3, 0, {}, parameters.data(), nullptr));
  EXPECT_EQ(download(a, kCount), tabulate(kCount, [](uint32_t i) { return i % 60 % 32 + 1; }));
}

TEST_F(Threads, LoopsAndTablesOfBranchesDiverge) {
  const std::vector<uint32_t> seen = run(R"(mov.u32 %r0, 0; mov.u32 %r1, 0;
      targets: .branchtargets one, ten, next;
      top: setp.ge.u32 %p0, %r1, %t; @%p0 bra done; rem.u32 %r2, %r1, 3; brx.idx %r2, targets;
      ten: add.u32 %r0, %r0, 9;
      one: add.u32 %r0, %r0, 1;
      next: add.u32 %r1, %r1, 1; bra.uni top;
      done: st.global.u32 [%own], %r0;)",
                                         1, 50);
  EXPECT_EQ(seen, tabulate(50, [](uint32_t t) { return (t + 2) / 3 + (t + 1) / 3 * 10; }));
}

TEST_F(Threads, CallsKeepTheirOwnRegistersAndLocals) {
  const std::string functions = R"(
      .func (.param .b32 out) twice(.param .b64 pointer) {
        .reg .b32 %r<2>; .reg .b64 %d; .local .b32 own;
        st.local.u32 [own], 0; ld.param.u64 %d, [pointer]; ld.u32 %r0, [%d]; add.u32 %r1, %r0, %r0;
        st.param.b32 [out], %r1; ret;
      }
      .func (.param .b32 out) thrice(.param .b32 x) {
        .reg .b32 %r<2>; .reg .b64 %d; .local .b32 own;
        ld.param.u32 %r0, [x]; st.local.u32 [own], %r0; cvta.local.u64 %d, own;
        { .param .b64 p; .param .b32 r; st.param.b64 [p], %d; call.uni (r), twice, (p); ld.param.b32 %r1, [r]; }
        add.u32 %r0, %r0, %r1; st.param.b32 [out], %r0; ret;
      })";
  const std::string call =
      "{ .reg .b32 %r1; .param .b32 p; .param .b32 r; mov.u32 %r1, %r0; st.param.b32 [p], %r1; call (r), thrice, (p);"
      "ld.param.b32 %r0, [r]; }";
  const std::vector<uint32_t> seen =
      run("mov.u32 %r0, %t; mov.u32 %r1, 1000; setp.lt.u32 %p0, %t, 10; @%p0 bra skip;" + call + "skip:" + call +
              "add.u32 %r0, %r0, %r1; st.global.u32 [%own], %r0;",
          1, 40, functions);
  EXPECT_EQ(seen, tabulate(40, [](uint32_t t) { return 1000 + t * (t < 10 ? 3 : 9); }));
}

TEST_F(Threads, AtomicsFollowTheirDefinitions) {
  const auto after = [&](const std::string& instruction, uint64_t start) {
    const CUdeviceptr a = upload(std::vector{start});
    EXPECT_CUDA(launch(compile("sub.u32 %r1, %i, 50; cvt.s64.s32 %d1, %r1;" + instruction), 2, 50, a));
    return download<uint64_t>(a, 1)[0];
  };
  EXPECT_EQ(after("red.global.add.u64 [%a], 0x100000000;", 1), (uint64_t{100} << 32) + 1);
  EXPECT_EQ(after("atom.min.s32 %r0, [%a], %r1;", 0), static_cast<uint32_t>(-50));
  EXPECT_EQ(after("atom.max.u32 %r0, [%a], %r1;", 0), UINT32_MAX);
  EXPECT_EQ(after("atom.max.s64 %d0, [%a], %d1;", 0), 49);
  EXPECT_EQ(after("atom.or.b32 %r0, [%a], %t;", 64), 127);
  EXPECT_EQ(after("atom.and.b64 %d0, [%a], 6;", 12), 4);
  EXPECT_EQ(after("atom.xor.b32 %r0, [%a], %t;", 5), 5);
  EXPECT_EQ(after("atom.inc.u32 %r0, [%a], 6;", 0), 100 % 7);
  EXPECT_EQ(after("atom.dec.u32 %r0, [%a], 6;", 0), 7 - 100 % 7);
  EXPECT_EQ(after("atom.cas.b64 %d0, [%a], 3, 4;", 3), 4);
  EXPECT_EQ(after("atom.cas.b64 %d0, [%a], 3, 4;", 2), 2);
  EXPECT_EQ(after("red.add.f32 [%a], 0.5;", 0), std::bit_cast<uint32_t>(50.0F));
  EXPECT_EQ(after("red.add.f64 [%a], 0d0000000000000001;", 0), 100);
  EXPECT_EQ(after("red.add.f32 [%a], 0f00000001;", 0), 0);
  EXPECT_THAT(run(".shared .b32 s; st.shared.u32 [s], 0; red.shared.add.f32 [s], 0f00000001; ld.shared.u32 %r0, [s];"
                  "st.u32 [%a], %r0;"),
              ElementsAre(1));
}

TEST_F(Threads, OnlyThoseThatWriteAreCounted) {
  pullbackSimulatorSet("most_threads", 0);
  run("setp.lt.u32 %p0, %t, 7; @%p0 st.u32 [%own], 1; .local .b32 l; st.local.u32 [l], 1;", 100, 64);
  run(kTakeTicket, 1, 5);
  EXPECT_EQ(pullbackSimulatorGet("most_threads"), 700);
}

}  // namespace
}  // namespace pullback::simulator
