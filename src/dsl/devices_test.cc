// Which device a runtime takes, and how what a GPU tells late reaches the user.
#include <cstdlib>
#include <optional>

#include "cuda_simulator/default_driver.h"
#include "dsl/testing.h"

namespace pullback::kernels {
namespace {

using testing::IsEmpty;

// Sets a variable of the environment while it lives. Null unsets it.
class Setting {
 public:
  Setting(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    set(value);
  }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() { set(old_ ? old_->c_str() : nullptr); }

  void set(const char* value) const { value != nullptr ? setenv(name_, value, 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

class WithEnvironment : public testing::Test {
 protected:
  Runtime open(std::optional<Device> device = {}, bool deterministic = false) {
    return Runtime({.deterministic = deterministic,
                    .on_warning = [this](const std::string& text) { warnings.push_back(text); },
                    .device = device});
  }

  Setting arch{"TI_ARCH", nullptr};
  Setting fallback{"TI_ENABLE_FALLBACK", nullptr};
  std::vector<std::string> warnings;
};

using GpuChoice = WithEnvironment;

TEST_F(GpuChoice, FollowsTheOptionAndThenTiArch) {
  const std::string gpu = open(Device::Cuda).device_name();
  EXPECT_NE(gpu, "CPU");
  EXPECT_EQ(open().device_name(), "CPU");
  arch.set(" cuda ");
  EXPECT_EQ(open().device_name(), gpu);
  EXPECT_EQ(open(Device::Cpu).device_name(), "CPU");
  arch.set("x64");
  EXPECT_EQ(open().device_name(), "CPU");
  EXPECT_EQ(open(Device::Cuda).device_name(), gpu);
  EXPECT_THAT(warnings, IsEmpty());
}

class WithoutADriver : public WithEnvironment {
 protected:
  WithoutADriver() { arch.set("cuda"); }

  std::string missing = testing::TempDir() + "no-such-driver.so";
  Setting driver{"PULLBACK_CUDA_DRIVER", missing.c_str()};
};

TEST_F(WithoutADriver, TheOptionIsRefusedWithTheCause) {
  EXPECT_THAT(message_of<Unsupported>([&] { open(Device::Cuda); }), HasSubstr(missing));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(WithoutADriver, TiArchFallsBackWithOneWarning) {
  {
    const Runtime runtime = open();
    EXPECT_EQ(runtime.device_name(), "CPU");
    EXPECT_EQ(runtime.kernel("double", [](Int a) { return 2 * a; })(21), 42);
    runtime.sync();
  }
  EXPECT_THAT(warnings, ElementsAre(AllOf(HasSubstr("kernels run on the CPU"), HasSubstr(missing))));
}

TEST_F(WithoutADriver, TheFallbackCanBeForbidden) {
  fallback.set("0");
  EXPECT_THAT(message_of<Unsupported>([&] { open(); }), AllOf(HasSubstr("TI_ENABLE_FALLBACK"), HasSubstr(missing)));
  fallback.set("no");
  EXPECT_EQ(message_of([&] { open(); }), "TI_ENABLE_FALLBACK is 'no' but must be an integer");
  EXPECT_THAT(warnings, IsEmpty());
}

// What a call that waits needs.
struct Scene {
  explicit Scene(const Runtime& given) : runtime(given) {}

  Runtime runtime;
  Field<double> x = runtime.field<double>("x", {4}, {.needs_grad = true});
  Field<double> loss = runtime.field<double>("loss", {}, {.needs_grad = true});
  Field<int> rounds = runtime.field<int>("rounds", {});
  Field<int> grid = runtime.field<int>("grid", {3, 4});
  Kernel<void(int)> add = runtime.kernel("add", [this](Int i) { loss() += x(0) + grid(0, i); });
  Kernel<int()> answer = runtime.kernel("answer", [] { return Int(42); });
  // How many terms it adds is not known in advance, so a deterministic sum needs more room part of the way through.
  Kernel<void()> scatter = runtime.kernel("scatter", [this] {
    parallel_for(x, [&](Int i) {
      Int round = 0;
      while_([&] { return round < rounds(); },
             [&] {
               x((i + round) % 4) += 0.5;
               round += 1;
             });
    });
  });
};

struct Wait {
  const char* name;
  /// Calls `launch`, and then waits in its own way.
  void (*around)(const Scene& scene, const std::function<void()>& launch);
};

void PrintTo(const Wait& wait, std::ostream* out) { *out << wait.name; }

constexpr Wait kWaits[] = {
    {"Get", [](const Scene& scene, const auto& launch) { launch(), void(scene.loss.get()); }},
    {"ToVector", [](const Scene& scene, const auto& launch) { launch(), void(scene.x.to_vector()); }},
    {"Result", [](const Scene& scene, const auto& launch) { launch(), void(scene.answer()); }},
    {"Tape", [](const Scene& scene, const auto& launch) { scene.runtime.tape(scene.loss, launch); }},
    {"ForwardMode",
     [](const Scene& scene, const auto& launch) { scene.runtime.forward_mode(scene.x, Numbers(4), launch); }},
    {"Sync", [](const Scene& scene, const auto& launch) { launch(), scene.runtime.sync(); }},
};

class OnAGpu : public WithEnvironment {
 protected:
  OnAGpu() { scene = std::make_unique<Scene>(open(Device::Cuda, /*deterministic=*/true)); }
  ~OnAGpu() override { simulated_gpu::set("fail_allocations", 0); }

  // The launch goes ahead, and the wait that follows finds no memory to finish it with.
  void launch_without_room() {
    scene->rounds.fill(2000);
    scene->scatter();
    simulated_gpu::set("fail_allocation", 1);
    simulated_gpu::set("fail_allocations", 1);
  }

  Setting driver{"PULLBACK_CUDA_DRIVER", simulated_gpu::path()};
  std::unique_ptr<Scene> scene;
};

class GpuWaits : public OnAGpu, public testing::WithParamInterface<Wait> {};
INSTANTIATE_TEST_SUITE_P(Each, GpuWaits, testing::ValuesIn(kWaits), testing::PrintToStringParamName());

TEST_P(GpuWaits, GiveTheWarningsOfEarlierLaunches) {
  GetParam().around(*scene, [&] {
    scene->add(9);
    EXPECT_THAT(warnings, IsEmpty());
  });
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("grid[0, 9] is out of range")));
}

TEST_P(GpuWaits, GiveTheErrorsOfEarlierLaunchesOnceAndWithTheirWarnings) {
  // Its first launch allocates.
  scene->answer();
  bool launched = false;
  const auto launch = [&] {
    scene->add(9);
    launch_without_room();
    launched = true;
  };
  EXPECT_THAT(message_of<OutOfMemory>([&] { GetParam().around(*scene, launch); }), HasSubstr("cannot allocate"));
  EXPECT_TRUE(launched);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("grid[0, 9] is out of range")));
  simulated_gpu::set("fail_allocations", 0);
  EXPECT_EQ(scene->answer(), 42);
}

TEST_F(OnAGpu, WhatIsPendingAtTheEndIsWarnedOf) {
  scene->add(9);
  launch_without_room();
  EXPECT_THAT(warnings, IsEmpty());
  scene.reset();
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("grid[0, 9] is out of range"),
                                    AllOf(HasSubstr("nothing waited for it"), HasSubstr("kernel scatter"))));
}

TEST(GpuWarnings, GoToStderrIfTheirHandlerThrowsInTheDestructor) {
  testing::internal::CaptureStderr();
  const auto refuse = [](const std::string& text) { throw std::logic_error(text); };
  Scene{Runtime({.on_warning = refuse, .device = Device::Cuda})}.add(9);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("grid[0, 9] is out of range"));
}

}  // namespace
}  // namespace pullback::kernels
