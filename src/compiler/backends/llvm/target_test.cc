#include "compiler/backends/llvm/target.h"

#include <gmock/gmock.h>
#include <llvm/Object/ObjectFile.h>
#include <llvm/Support/TargetSelect.h>

#include <algorithm>
#include <string>
#include <tuple>

#include "compiler/autodiff/prepare.h"
#include "compiler/backends/llvm/check.h"
#include "compiler/backends/llvm/symbols.h"
#include "compiler/passes/pipeline.h"
#include "compiler/testing.h"

namespace pullback::compiler::llvm_backend {
namespace {

Target target_for(const std::string& architecture, const std::string& cpu) {
  llvm::InitializeAllTargetInfos();
  llvm::InitializeAllTargets();
  llvm::InitializeAllTargetMCs();
  llvm::InitializeAllAsmPrinters();
  return Target(llvm::orc::JITTargetMachineBuilder(llvm::Triple(architecture + "-unknown-linux-gnu")).setCPU(cpu));
}

class Targets : public KernelTest {
 protected:
  // With every check and with real atomics.
  std::unique_ptr<TaskModule> emit(const Target& target, Task task, int lanes) {
    optimise(kernel.signature, task);
    const AnalysedTask analysed(kernel.signature, std::move(task));
    return target.emit(analysed, {.lanes = lanes, .flat = false},
                       {.variant = {.concurrency = Concurrency::Shared},
                        .axes_in_range = std::vector<uint8_t>(analysed.accesses.all().size())});
  }
};

TEST_F(Targets, HaveAsManyLanesAsTheirVectors) {
  EXPECT_EQ(target_for("aarch64", "generic").native_lanes(), 4);
  EXPECT_EQ(target_for("x86_64", "x86-64").native_lanes(), 4);
  EXPECT_EQ(target_for("x86_64", "haswell").native_lanes(), 8);
}

TEST_F(Targets, GetAHugeTaskInPiecesOfBoundedSize) {
  const Variable product = b.declare(real(1));
  for (int step = 0; step < 1000; ++step) {
    const Value factor = load(path, {t, plus(i, step)});
    b.begin_if(b.binary(Op::Lt, factor, b.get(product)));
    b.set(product, b.binary(Op::Mul, b.get(product), load(x, {b.cast(factor, Type::I32)})));
    b.end_if();
  }
  store(y, {i}, b.get(product));
  const Task& task = lowered();
  const auto emitted =
      emit(target_for("x86_64", "haswell"), prepare_for_tape(kernel.signature, task).widest_reverse, 8);
  EXPECT_GT(emitted->module.getInstructionCount(), 100'000);
  for (const llvm::Function& piece : emitted->module) EXPECT_LT(piece.getInstructionCount(), 20'000);
}

using Cpu = std::pair<std::string, std::string>;

class OtherCpus : public Targets, public testing::WithParamInterface<std::tuple<Cpu, int>> {};

TEST_P(OtherCpus, GetCodeThatCallsOnlyWhatWeProvide) {
  const auto& [cpu, lanes] = GetParam();
  const Variable sum = b.declare(load(y, {i}));
  const Value cell = b.cast(load(path, {t, b.binary(Op::Mul, i, whole(2))}), Type::I32);
  b.begin_for(std::array{Builder::Range(whole(0), b.binary(Op::FloorDiv, cell, i))});
  b.set(sum, b.binary(Op::Mul, b.get(sum), b.binary(Op::Sub, load(x, {cell}), load(x, {plus(cell, 1)}))));
  b.end_loop();
  for (const Type type : {Type::F32, Type::F64}) {
    for (const Op op : {Op::Floor, Op::Ceil, Op::Round, Op::Sqrt, Op::Exp, Op::Sin}) {
      b.atomic(Op::Add, sum, b.unary(op, b.cast(b.get(sum), type)));
    }
  }
  b.atomic(Op::Add, sum, b.cast(b.get(sum), Type::U64));
  for (const Type type : {Type::F32, Type::F64}) b.atomic(Op::Add, sum, b.cast(b.cast(b.get(sum), type), Type::F16));
  store(y, {i}, b.get(sum));
  add(path, {plus(t, 1), cell}, b.get(sum));
  add(loss, {}, b.get(sum));
  const Task& task = lowered();
  const TapedTask taped = prepare_for_tape(kernel.signature, task);

  const Target target = target_for(cpu.first, cpu.second);
  for (const Task& form : {taped.task, taped.widest_reverse}) {
    const auto code = target.compile(emit(target, form, lanes)->module, "test");
    const auto object = check(llvm::object::ObjectFile::createObjectFile(*code));
    EXPECT_EQ(object->makeTriple().getArchName(), cpu.first);
    std::vector<std::string> called;
    for (const llvm::object::SymbolRef symbol : object->symbols()) {
      const bool undefined = (check(symbol.getFlags()) & llvm::object::SymbolRef::SF_Undefined) != 0;
      if (undefined) called.push_back(check(symbol.getName()).str());
    }
    EXPECT_THAT(called, testing::Contains(kAdmitSymbol));
    for (const std::string& name : called) EXPECT_TRUE(runtime_symbols().contains(name)) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(Baselines, OtherCpus,
                         testing::Combine(testing::Values(Cpu("aarch64", "generic"), Cpu("x86_64", "x86-64")),
                                          testing::Values(4, 8, 16)));

}  // namespace
}  // namespace pullback::compiler::llvm_backend
