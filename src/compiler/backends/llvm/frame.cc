#include "compiler/backends/llvm/frame.h"

#include <llvm/ADT/DenseMap.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/Module.h>

#include <algorithm>
#include <vector>

namespace pullback::compiler::llvm_backend {
namespace {

std::vector<llvm::Use*> find_foreign_uses(llvm::Module& module) {
  std::vector<llvm::Use*> uses;
  for (llvm::Function& function : module) {
    for (llvm::Instruction& user : llvm::instructions(function)) {
      for (llvm::Use& use : user.operands()) {
        const auto* definition = llvm::dyn_cast<llvm::Instruction>(use.get());
        if (definition != nullptr && definition->getFunction() != &function) uses.push_back(&use);
      }
    }
  }
  return uses;
}

// There are no phis yet, so code can go right before any use and right after any definition.
class Frame {
 public:
  explicit Frame(llvm::Module& module) : layout_(module.getDataLayout()), builder_(module.getContext()) {}

  size_t size() const { return size_; }

  void share(llvm::Use& use) {
    if (auto* slot = llvm::dyn_cast<llvm::AllocaInst>(use.get())) return move_slot(*slot);
    auto& value = *llvm::cast<llvm::Instruction>(use.get());
    auto* user = llvm::cast<llvm::Instruction>(use.getUser());
    if (value.getFunction() == user->getFunction()) return;
    const auto [entry, is_new] = offsets_.try_emplace(&value);
    if (is_new) {
      entry->second = reserve(value.getType());
      builder_.CreateAlignedStore(&value, address(entry->second, value.getNextNode()), alignment(value.getType()));
    }
    use.set(builder_.CreateAlignedLoad(value.getType(), address(entry->second, user), alignment(value.getType())));
  }

 private:
  llvm::Align alignment(llvm::Type* type) const {
    return std::min(layout_.getPrefTypeAlign(type), llvm::Align(kFrameAlignment));
  }

  size_t reserve(llvm::Type* type) {
    const size_t offset = llvm::alignTo(size_, alignment(type));
    size_ = offset + layout_.getTypeAllocSize(type);
    return offset;
  }

  // Leaves the builder just ahead of `before`.
  llvm::Value* address(size_t offset, llvm::Instruction* before) {
    builder_.SetInsertPoint(before);
    return builder_.CreateConstInBoundsGEP1_64(builder_.getInt8Ty(), before->getFunction()->getArg(kFrameArgument),
                                               offset);
  }

  // The empty slot stays for `mem2reg` to remove.
  void move_slot(llvm::AllocaInst& slot) {
    const size_t offset = reserve(slot.getAllocatedType());
    const llvm::Align most = alignment(slot.getAllocatedType());
    for (llvm::Use& use : llvm::make_early_inc_range(slot.uses())) {
      auto* user = llvm::cast<llvm::Instruction>(use.getUser());
      use.set(address(offset, user));
      if (auto* load = llvm::dyn_cast<llvm::LoadInst>(user)) load->setAlignment(std::min(load->getAlign(), most));
      if (auto* store = llvm::dyn_cast<llvm::StoreInst>(user)) store->setAlignment(std::min(store->getAlign(), most));
    }
  }

  const llvm::DataLayout& layout_;
  llvm::IRBuilder<> builder_;
  llvm::DenseMap<const llvm::Value*, size_t> offsets_;
  size_t size_ = 0;
};

}  // namespace

size_t share_through_frame(llvm::Module& module) {
  Frame frame(module);
  for (llvm::Use* use : find_foreign_uses(module)) frame.share(*use);
  return frame.size();
}

}  // namespace pullback::compiler::llvm_backend
