// Loads the machine code of tasks into this process.
#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/Support/TargetSelect.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "compiler/backends/llvm/check.h"
#include "compiler/backends/llvm/frame.h"
#include "compiler/backends/llvm/object_cache.h"
#include "compiler/backends/llvm/symbols.h"
#include "compiler/backends/llvm/target.h"
#include "core/fail.h"

namespace pullback::compiler {
namespace {

namespace orc = llvm::orc;
using llvm_backend::check;
using llvm_backend::kMaxLanes;
using llvm_backend::Target;

// In groups. The idle lanes of a longer row no longer matter.
constexpr int64_t kLongRow = 16;

orc::JITTargetMachineBuilder this_cpu() {
  static std::once_flag initialised;
  std::call_once(initialised, [] {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
  });
  return check(orc::JITTargetMachineBuilder::detectHost());
}

// Machine code in memory, which all tasks with the same LLVM IR share.
struct Code {
  explicit Code(orc::ResourceTrackerSP owned) : resources(std::move(owned)) {}
  Code(const Code&) = delete;
  Code& operator=(const Code&) = delete;
  ~Code() { llvm::consumeError(resources->remove()); }

  orc::ResourceTrackerSP resources;
  Target::Entry entry = nullptr;
  size_t frame_bytes = 0;
};

class CompiledTask final : public HostExecutable {
 public:
  explicit CompiledTask(std::shared_ptr<const Code> code) : code_(std::move(code)) {}

#ifdef __clang__
  // That check reads a tag from before the function, which machine code of ours does not have.
  [[clang::no_sanitize("function")]]
#endif
  void run(Context& context, int64_t first_group, int64_t end_group) const override {
    // The frame of a huge task would not fit on a thread's stack.
    struct alignas(llvm_backend::kFrameAlignment) Line {
      std::byte bytes[llvm_backend::kFrameAlignment];
    };
    const size_t lines = llvm::divideCeil(code_->frame_bytes, sizeof(Line));
    const std::unique_ptr<Line[]> frame = lines == 0 ? nullptr : std::make_unique_for_overwrite<Line[]>(lines);
    code_->entry(&context, reinterpret_cast<std::byte*>(frame.get()), first_group, end_group);
  }

 private:
  std::shared_ptr<const Code> code_;
};

class LlvmBackend final : public Backend {
 public:
  LlvmBackend(int lanes, size_t piece_size, const std::optional<CacheOptions>& cache)
      : target_(this_cpu(), piece_size),
        jit_(check(orc::LLJITBuilder().setJITTargetMachineBuilder(this_cpu()).create())),
        lanes_(lanes != 0 ? lanes : target_.native_lanes()) {
    if (cache) cache_.emplace(*cache);
    orc::SymbolMap symbols;
    for (const auto& [name, address] : llvm_backend::runtime_symbols()) {
      symbols[jit_->mangleAndIntern(name)] = {orc::ExecutorAddr(address), llvm::JITSymbolFlags::Callable};
    }
    check(jit_->getMainJITDylib().define(orc::absoluteSymbols(std::move(symbols))));
  }

  // Rows give regular addresses, which is worth some idle lanes at the end of each.
  Tiling tiling(const Task& task) const override {
    if (task.axes.empty() || task.ordered || lanes_ == 1) return {};
    const auto is_fixed = [](const Task::Axis& axis) {
      return axis.begin.kind == Bound::Kind::Constant && axis.end.kind == Bound::Kind::Constant;
    };
    const Task::Axis& last = task.axes.back();
    if (task.axes.size() == 1 || !std::all_of(task.axes.begin() + 1, task.axes.end(), is_fixed)) return {lanes_, false};
    const int64_t row = int64_t{last.end.value} - last.begin.value;
    return {.lanes = lanes_,
            .flat = 2 * row <= lanes_ || (task.joins_rows && row % lanes_ != 0 && row < kLongRow * lanes_)};
  }

  std::unique_ptr<Executable> compile(const AnalysedTask& task, const Promises& promises) override {
    const std::unique_ptr<llvm_backend::TaskModule> emitted = target_.emit(task, tiling(task.task), promises);
    const std::string key = target_.key_of(emitted->module);
    if (const auto found = loaded_.find(key); found != loaded_.end()) {
      if (std::shared_ptr<const Code> code = found->second.lock()) return std::make_unique<CompiledTask>(code);
    }
    emitted->entry->setName("task_" + key);
    std::unique_ptr<llvm::MemoryBuffer> object = cache_ ? cache_->find(key) : nullptr;
    if (!object) {
      object = target_.compile(emitted->module, task.signature.name);
      if (cache_) cache_->add(key, object->getBuffer());
    }
    const auto code = std::make_shared<Code>(jit_->getMainJITDylib().createResourceTracker());
    check(jit_->addObjectFile(code->resources, std::move(object)));
    code->entry = check(jit_->lookup(emitted->entry->getName())).toPtr<Target::Entry>();
    code->frame_bytes = emitted->frame_bytes;
    loaded_[key] = code;
    return std::make_unique<CompiledTask>(code);
  }

 private:
  Target target_;
  std::unique_ptr<orc::LLJIT> jit_;
  int lanes_;
  std::optional<llvm_backend::ObjectCache> cache_;
  std::map<std::string, std::weak_ptr<const Code>> loaded_;
};

}  // namespace

std::unique_ptr<Backend> make_llvm_backend(int lanes, size_t piece_size, const std::optional<CacheOptions>& cache) {
  if (lanes != 0 && (lanes < 0 || lanes > kMaxLanes || !std::has_single_bit(static_cast<unsigned>(lanes)))) {
    fail("lanes is {} but must be a power of two up to {}, or 0 for this CPU's width", lanes, kMaxLanes);
  }
  return std::make_unique<LlvmBackend>(lanes, piece_size != 0 ? piece_size : llvm_backend::kPieceSize, cache);
}

}  // namespace pullback::compiler
