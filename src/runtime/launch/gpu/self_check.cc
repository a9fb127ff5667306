#include "runtime/launch/gpu/self_check.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "compiler/ir/builder.h"
#include "compiler/lower.h"
#include "core/fail.h"
#include "runtime/launch/cpu/cpu_device.h"

namespace pullback::runtime::gpu {
namespace {

using compiler::Op;
using compiler::Value;

// Change it with the kernel.
constexpr const char* kVersion = "1";
constexpr int64_t kIterations = 1000;
constexpr int64_t kBins = 7;

struct Part {
  const char* name;
  Type type;
  int64_t length;
};
// Every result is exact, so the bits must agree.
constexpr std::array<Part, 5> kParts = {{{"arithmetic in f32", Type::F32, kIterations},
                                         {"arithmetic in f64", Type::F64, kIterations},
                                         {"a reduction", Type::F32, 1},
                                         {"a scatter", Type::F32, kBins},
                                         {"an integer atomic", Type::I32, kBins}}};

compiler::Layout layout_of(const Part& part) {
  return {std::array{part.length}, std::array<int64_t, 1>{}, std::array{0}, 1};
}

compiler::Kernel make_kernel() {
  compiler::Builder builder("self_test");
  for (const Part& part : kParts) builder.add_buffer({.name = part.name, .type = part.type, .layout = layout_of(part)});
  const auto whole = [&](int64_t number) { return builder.constant(Type::I32, Scalar::of_int(Type::I32, number)); };
  const std::vector<Value> index =
      builder.begin_for(std::array{compiler::Builder::Range(whole(0), whole(kIterations))});
  for (const int buffer : {0, 1}) {
    // A product that is fused into the subtraction would leave its rounding error.
    const Value x =
        builder.unary(Op::Sqrt, builder.cast(builder.binary(Op::Add, index[0], whole(2)), kParts[buffer].type));
    const Value error = builder.binary(Op::Sub, builder.binary(Op::Mul, x, x), index[0]);
    builder.store({buffer}, index, builder.binary(Op::Div, error, x));
  }
  const std::array bin = {builder.binary(Op::Mod, builder.binary(Op::Mul, index[0], index[0]), whole(kBins))};
  builder.atomic(Op::Add, {2}, std::array{whole(0)}, index[0]);
  builder.atomic(Op::Add, {3}, bin, index[0]);
  builder.atomic(Op::Add, {4}, bin, whole(1));
  builder.end_loop();
  compiler::Kernel kernel = builder.finish();
  lower(kernel, compiler::kMaxBranchDepth);
  return kernel;
}

std::vector<std::vector<double>> run_on(Device& device, const compiler::Kernel& kernel) {
  std::vector<std::unique_ptr<Field>> owned;
  std::vector<Field*> fields;
  fields.reserve(kParts.size());
  for (const Part& part : kParts)
    fields.push_back(
        owned.emplace_back(std::make_unique<Field>(part.name, part.type, layout_of(part), device.space())).get());
  Runnable runnable(*device.backend(), kernel.signature, kernel.tasks.at(0));
  device.run(runnable, {.fields = fields, .range = {{{{0, kIterations}}}, 1}});
  std::vector<std::vector<double>> results;
  results.reserve(fields.size());
  for (const Field* field : fields) results.push_back(field->numbers());
  return results;
}

void test(Device& device) {
  const compiler::Kernel kernel = make_kernel();
  const Options options{.interpret = true};
  Warnings warnings;
  const std::vector<std::vector<double>> expected = run_on(*make_cpu_device(options, warnings), kernel);
  std::vector<std::vector<double>> found;
  try {
    found = run_on(device, kernel);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail<Unsupported>("{} failed Pullback's self-test: {}", device.name(), error.what());
  }
  for (size_t part = 0; part < kParts.size(); ++part) {
    const auto [right, wrong] = std::ranges::mismatch(expected[part], found[part]);
    if (right == expected[part].end()) continue;
    fail<Unsupported>("{} failed Pullback's self-test: {} gave {} where the CPU gives {}", device.name(),
                      kParts[part].name, *wrong, *right);
  }
}

}  // namespace

void require_self_test(Device& device, const std::string& identity, compiler::gpu::Compiler& compiler) {
  static std::mutex mutex;
  // Empty for a pass. A failure is kept too, so that its cause is given once, whatever a second try would show.
  static auto* const kFailures = new std::map<std::string, std::string>();
  const std::string fact = fmt::format("self-test {} passed on {}", kVersion, identity);
  const std::scoped_lock lock(mutex);
  if (!kFailures->contains(fact) && !compiler.remembers(fact)) {
    try {
      test(device);
      compiler.remember(fact);
    } catch (const Unsupported& error) {
      kFailures->emplace(fact, error.what());
    }
  }
  if (const std::string& failure = (*kFailures)[fact]; !failure.empty()) fail<Unsupported>("{}", failure);
}

}  // namespace pullback::runtime::gpu
