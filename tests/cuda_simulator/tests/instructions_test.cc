#include <fmt/core.h>

#include <array>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "tests/fixture.h"

namespace pullback::simulator {
namespace {

template <class T>
std::vector<T> awkward_values() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> values = {0, 1, 2, 7, 31, 64, static_cast<T>(-1), static_cast<T>(-9), Limits::max(), Limits::lowest()};
  if constexpr (std::is_floating_point_v<T>) {
    values.insert(values.end(), {-0.0, 0.5, 2.5, -1.5, Limits::min(), Limits::denorm_min(), Limits::infinity(),
                                 -Limits::infinity(), Limits::quiet_NaN()});
  }
  std::mt19937_64 random(1);
  for (int count = 0; count < 6; ++count) {
    const auto bits = static_cast<int64_t>(random());
    values.push_back(std::is_integral_v<T> ? static_cast<T>(bits) : static_cast<T>(bits) / static_cast<T>(1e17));
  }
  return values;
}

template <class T>
uint64_t bits_of(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(value)) value = std::numeric_limits<T>::quiet_NaN();
  }
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  return bits;
}

class Instructions : public Simulator {
 protected:
  // `code` computes r from x, y and z. It runs on all triples of awkward values.
  template <class T, class Result>
  void check(const std::string& code, Result (*expected)(T, T, T)) {
    const std::vector<T> values = awkward_values<T>();
    std::vector<T> inputs;
    for (const T x : values) {
      for (const T y : values) {
        for (const T z : values) inputs.insert(inputs.end(), {x, y, z});
      }
    }
    const size_t count = inputs.size() / 3;
    const CUfunction kernel = compile(fmt::format(
        R"(.reg .b{0} x, y, z; .reg .b{1} r; mad.wide.u32 %d0, %i, {6}, %a;
           ld.b{0} x, [%d0]; ld.b{0} y, [%d0+{2}]; ld.b{0} z, [%d0+{3}];
           {5}
           mad.wide.u32 %d0, %i, {4}, %b; st.b{1} [%d0], r;)",
        sizeof(T) * 8, sizeof(Result) * 8, sizeof(T), sizeof(T) * 2, sizeof(Result), code, sizeof(T) * 3));
    const CUdeviceptr output = allocate(count * sizeof(Result));
    EXPECT_CUDA(launch(kernel, values.size(), count / values.size(), upload(inputs), output));
    const std::vector<Result> results = download<Result>(output, count);
    for (size_t index = 0; index < count; ++index) {
      const T* const in = &inputs[index * 3];
      ASSERT_EQ(bits_of(results[index]), bits_of(expected(in[0], in[1], in[2])))
          << code << " on " << in[0] << ", " << in[1] << ", " << in[2];
    }
  }

  // `code` leaves its result in %r0.
  void check_constants(const std::vector<std::pair<std::string, uint32_t>>& cases) {
    for (const auto& [code, expected] : cases) EXPECT_EQ(run(code + "st.u32 [%a], %r0;")[0], expected) << code;
  }

  template <class T>
  void check_integers(const std::string& type) {
    using Wide = std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>;
    const auto test = [&](const char* code, T (*expected)(T, T, T)) {
      check(fmt::format(fmt::runtime(code), type), expected);
    };
    test("add.{} r, x, y;", [](T x, T y, T) { return static_cast<T>(Wide{x} + y); });
    test("sub.{} r, x, y;", [](T x, T y, T) { return static_cast<T>(Wide{x} - y); });
    test("mad.lo.{} r, x, y, z;", [](T x, T y, T z) { return static_cast<T>(Wide{x} * y + z); });
    test("mul.hi.{} r, x, y;", [](T x, T y, T) { return static_cast<T>(Wide{x} * y >> sizeof(T) * 8); });
    test("div.{} r, x, y;", [](T x, T y, T) { return static_cast<T>(y == 0 ? -1 : Wide{x} / y); });
    test("rem.{} r, x, y;", [](T x, T y, T) { return static_cast<T>(y == 0 ? -1 : Wide{x} % y); });
    test("min.{0} r, x, y; max.{0} r, r, z;", [](T x, T y, T z) { return std::max(std::min(x, y), z); });
    test("cvt.u32.{0} %r0, y; shr.{0} r, x, %r0;",
         [](T x, T y, T) { return static_cast<T>(Wide{x} >> std::min<uint32_t>(y, 100)); });
    // The sum overflows, which must not show in the comparison.
    test("add.{0} r, x, y; setp.le.{0} %p0, r, z; selp.{0} r, x, y, %p0;",
         [](T x, T y, T z) { return static_cast<T>(Wide{x} + y) <= z ? x : y; });
    check("cvt.rn.f32." + type + " r, x;", +[](T x, T, T) { return static_cast<float>(x); });
    check("cvt.s64." + type + " r, x;", +[](T x, T, T) { return static_cast<int64_t>(x); });
  }

  template <class T>
  void check_floats(const std::string& type) {
    const auto test = [&](const char* code, T (*expected)(T, T, T)) {
      check(fmt::format(fmt::runtime(code), type), expected);
    };
    test("mul.rn.{0} r, x, y; sub.rn.{0} r, r, z;", [](T x, T y, T z) { return x * y - z; });
    test("add.{} r, x, y;", [](T x, T y, T) { return x + y; });
    test("fma.rn.{} r, x, y, z;", [](T x, T y, T z) { return std::fma(x, y, z); });
    test("div.rn.{} r, x, y;", [](T x, T y, T) { return x / y; });
    test("sqrt.rn.{0} r, x; rcp.rn.{0} r, r;", [](T x, T, T) { return 1 / std::sqrt(x); });
    test("abs.{0} r, x; neg.{0} r, r;", [](T x, T, T) { return -std::abs(x); });
    test("copysign.{} r, x, y;", [](T x, T y, T) { return std::copysign(y, x); });
    test("min.{0} r, x, y; max.{0} r, r, z; abs.{0} r, r;",
         [](T x, T y, T z) { return std::abs(std::fmax(std::fmin(x, y), z)); });
    test("cvt.rni.{0}.{0} r, x;", [](T x, T, T) { return std::nearbyint(x); });
    test("cvt.rmi.{0}.{0} r, x;", [](T x, T, T) { return std::floor(x); });
    test("cvt.rpi.{0}.{0} r, x;", [](T x, T, T) { return std::ceil(x); });
    test("cvt.rzi.{0}.{0} r, x;", [](T x, T, T) { return std::trunc(x); });

    std::string all = "mov.u32 r, 0;";
    for (const char* name :
         {"eq", "ne", "lt", "le", "gt", "ge", "num", "neu", "equ", "geu", "gtu", "leu", "ltu", "nan"}) {
      all += fmt::format("shl.b32 r, r, 1; setp.{}.{} %p0, x, y; @%p0 or.b32 r, r, 1;", name, type);
    }
    // The second seven are the opposites of the first.
    check(
        all, +[](T x, T y, T) {
          uint32_t bits = 0;
          for (const bool holds :
               {x == y, std::islessgreater(x, y), (x < y), x <= y, (x > y), x >= y, !std::isunordered(x, y)}) {
            bits = bits * 2 + (holds ? 1 : 0);
          }
          return bits << 7 | (bits ^ 127);
        });
  }
};

TEST_F(Instructions, IntegersAgreeWithTheHost) {
  check_integers<int16_t>("s16");
  check_integers<uint16_t>("u16");
  check_integers<int32_t>("s32");
  check_integers<uint32_t>("u32");
  check_integers<int64_t>("s64");
  check_integers<uint64_t>("u64");
  check("mul.wide.s32 r, x, y;", +[](int32_t x, int32_t y, int32_t) { return int64_t{x} * y; });
  check("mul.wide.u16 r, x, y;", +[](uint16_t x, uint16_t y, uint16_t) { return uint32_t{x} * y; });
}

TEST_F(Instructions, FloatsAgreeWithTheHost) {
  check_floats<float>("f32");
  check_floats<double>("f64");
  check("cvt.rn.f32.f64 r, x;", +[](double x, double, double) { return static_cast<float>(x); });
  check("cvt.f64.f32 r, x;", +[](float x, float, float) { return double{x}; });
}

TEST_F(Instructions, BitOperations) {
  check_constants({{"shl.b32 %r0, 5, 32;", 0},
                   {"shr.u32 %r0, -77, 257;", 0},
                   {"shf.l.clamp.b32 %r0, 0x12345678, 0x9abcdef0, 40;", 0x12345678},
                   {"shf.r.wrap.b32 %r0, 0x12345678, 0x9abcdef0, 40;", 0xf0123456},
                   {"bfe.u32 %r0, 0xf0f0f0f0, 28, 8;", 0xf},
                   {"bfe.s32 %r0, 0xf0f0f0f0, 2, 4;", 0xfffffffc},
                   {"bfe.s32 %r0, 0xf0f0f0f0, 40, 8;", 0xffffffff},
                   {"bfe.s32 %r0, 0xf0f0f0f0, 4, 0;", 0},
                   {"bfi.b32 %r0, 0xabcd, 0x11111111, 24, 16;", 0xcd111111},
                   {"prmt.b32 %r0, 0x80112233, 0x44556677, 0xb740;", 0xff447733},
                   {"clz.b64 %r0, 0x100;", 55},
                   {"popc.b32 %r0, -2;", 31},
                   {"brev.b32 %r0, 6;", 0x60000000},
                   {"not.b32 %r0, 6; xor.b32 %r0, %r0, 3; and.b32 %r0, %r0, 0xff;", 0xfa},
                   {"mov.b64 {%h0, %h1, %h2, %h3}, 0x1111222233334444; mov.b32 %r0, {%h3, %h1};", 0x33331111},
                   {"mov.b64 %d0, {%t, 7}; mov.b64 {_, %r0}, %d0;", 7},
                   {"add.cc.u32 %r1, -1, 2; addc.u32 %r0, 10, 3;", 14},
                   {"sub.cc.u32 %r1, 1, 2; subc.u32 %r0, 10, 3;", 6},
                   {"add.sat.s32 %r0, 0x7fffffff, 5;", 0x7fffffff},
                   {"abs.s32 %r0, -5; neg.s32 %r0, %r0;", 0xfffffffb},
                   {"mov.pred %p0, 0; not.pred %p1, %p0; xor.pred %p2, %p0, %p1; selp.u32 %r0, 3, 4, %p2;", 3},
                   {"mov.pred %p0, 0; setp.lo.and.u32 %p1|%p2, 2, 1, !%p0; selp.u32 %r0, 3, 4, %p2;", 3}});
}

TEST_F(Instructions, RoundingFlushingAndSaturation) {
  check_constants({{"add.rp.f32 %r0, 1.0, 0f00000001;", 0x3f800001},
                   {"sub.rz.f32 %r0, 1.0, 0f00000001;", 0x3f7fffff},
                   {"div.rm.f32 %r0, 1.0, 3.0;", 0x3eaaaaaa},
                   {"fma.rm.f32 %r0, -1.0, 1.0, 0f80000001;", 0xbf800001},
                   {"sqrt.rp.f32 %r0, 2.0;", 0x3fb504f4},
                   {"mul.f32 %r0, 0f80800000, 0.5;", 0x80400000},
                   {"mul.ftz.f32 %r0, 0f80800000, 0.5;", 0x80000000},
                   {"mul.ftz.f32 %r0, 0f00400000, 4.0;", 0},
                   {"add.sat.f32 %r0, 0.75, 0.5;", 0x3f800000},
                   {"add.sat.f32 %r0, 0f7fc00000, 0.5;", 0},
                   {"add.f32 %r0, 0fffc00123, 0.5;", 0x7fffffff},
                   {"min.f32 %r0, 0.0, -0.0;", 0x80000000},
                   {"max.f32 %r0, -0.0, 0.0;", 0}});
}

TEST_F(Instructions, Conversions) {
  check_constants({{"cvt.rni.s32.f32 %r0, 2.5;", 2},
                   {"cvt.rmi.s32.f64 %r0, -2.5;", 0xfffffffd},
                   {"cvt.rzi.s32.f32 %r0, 3000000000.0;", 0x7fffffff},
                   {"cvt.rzi.u32.f32 %r0, -1.5;", 0},
                   {"cvt.rzi.s32.f32 %r0, 0f7fc00000;", 0},
                   {"cvt.rzi.s32.f64 %r0, 0d7ff8000000000000;", 0x80000000},
                   {"cvt.rz.f32.s32 %r0, 0x7fffffff;", 0x4effffff},
                   {"cvt.rp.f32.u64 %r0, 0x8000000000000001;", 0x5f000001},
                   {"cvt.rz.f32.f64 %r0, 0d7fe0000000000000;", 0x7f7fffff},
                   {"cvt.s32.s8 %r0, 200;", 0xffffffc8},
                   {"cvt.u16.s8 %r0, 200;", 0xffc8},
                   {"cvt.sat.u8.s32 %r0, 300;", 255},
                   {"cvt.rn.f16.f32 %h0, 65519.0; cvt.u32.u16 %r0, %h0;", 0x7bff},
                   {"cvt.rn.f16.f32 %h0, 65520.0; cvt.u32.u16 %r0, %h0;", 0x7c00},
                   {"cvt.rz.f16.f32 %h0, -1000000.0; cvt.u32.u16 %r0, %h0;", 0xfbff},
                   {"mov.b16 %h0, 1; cvt.f32.f16 %r0, %h0;", 0x33800000},
                   {"mov.b16 %h0, 0x4200; fma.rn.f16 %h1, %h0, %h0, %h0; cvt.rzi.s32.f16 %r0, %h1;", 12}});
}

TEST_F(Instructions, LoadsExtendAndVectorsKeepTheirOrder) {
  const std::string fill = "st.global.v4.u32 [%b], {1, 0x80f0, 3, 4};";
  check_constants({{fill + "ld.global.s8 %r0, [%b+4];", 0xfffffff0},
                   {fill + "ld.volatile.u16 %r0, [%b+4];", 0x80f0},
                   {fill + "st.u8 [%b+5], %t; ld.u32 %r0, [%b+4];", 0xf0},
                   {fill + "ld.v2.u64 {%b, %d1}, [%b]; cvt.u32.u64 %r0, %d1;", 3},
                   {"ld.global.nc.v2.f32 {%r1, %r0}, [%b+8];", 0}});
}

TEST_F(Instructions, IgnoreTheRoundingModeOfTheHost) {
  std::fesetround(FE_UPWARD);
  check_constants({{"add.rn.f32 %r0, 0f3f800000, 0f00000001;", 0x3f800000}});
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
}

}  // namespace
}  // namespace pullback::simulator
