// The second phase: gives the plan the addresses that its tensors have now, and queues it.
#include <fmt/ranges.h>

#include "acl/check/non_finite.h"
#include "acl/operators/request.h"
#include "acl/operators/trace.h"
#include "acl/operators/view.h"
#include "acl/runtime/context.h"
#include "acl/runtime/data_types.h"
#include "acl/runtime/heap.h"
#include "pullback/threads.h"

namespace pullback::acl {
namespace {

constexpr int kInvalid = ACLNN_ERR_PARAM_INVALID;

AllocationPointer device_block(const void* address, std::string_view name) {
  AllocationPointer block = live_allocation(address, name, kInvalid);
  if (!block)
    misuse(kInvalid, {}, "{} is at {}, which is host memory and did not come from aclrtMalloc", name, address);
  if (block->place != Place::Device) {
    misuse(kInvalid, {mention_of(*block)}, "{} is in memory from aclrtMallocHost but must be from aclrtMalloc", name);
  }
  return block;
}

std::string layout_of(const TensorObject& tensor) {
  return fmt::format("shape {}, {}", tensor.layout.shape, data_type_name(tensor.layout.data_type));
}

// Formats the layout only on failure, since every launch comes here.
AllocationPointer device_block(const TensorObject& tensor, std::string_view name) {
  AllocationPointer block = find_allocation(tensor.storage);
  if (block && block->place == Place::Device) return block;
  return device_block(tensor.storage, fmt::format("{} ({})", name, layout_of(tensor)));
}

// Gathers the memory of one launch into its task.
class Launch {
 public:
  explicit Launch(const char* call) : task{.call = call, .effects = {.site = call_site()}} {}

  // Each of these returns the address for the plan. The workspace comes first.
  void* hold_workspace(const void* workspace, uint64_t size, size_t needed);
  void* hold_tensor(Slot& slot);

  Task task;
  std::vector<Watched> watched;

 private:
  void describe(const Slot& slot, const TensorObject& tensor, const AllocationPointer& block);

  const Allocation* workspace_block_ = nullptr;
  std::optional<Footprint> workspace_;
};

void* Launch::hold_workspace(const void* workspace, uint64_t size, size_t needed) {
  if (size > 0) require_pointer(Api::Aclnn, workspace, "workspace");
  if (size < needed) misuse(kInvalid, {}, "workspaceSize is {} but the first phase asked for {}", size, needed);
  if (needed == 0) return nullptr;
  const AllocationPointer& block = task.memory.emplace_back(device_block(workspace, "workspace"));
  if (block->bytes_from(workspace) < needed) {
    misuse(kInvalid, {mention_of(*block)},
           "workspace is at byte {} of a block of {} bytes, but the first phase asked for {}",
           block->offset_of(workspace), block->requested, needed);
  }
  workspace_block_ = block.get();
  workspace_.emplace(block->offset_of(workspace), needed);
  if (is_checking()) {
    task.effects.accesses.push_back(
        {block, Access::Mode::Scratch, *workspace_, fmt::format("workspace ({} bytes)", needed)});
  }
  return block->translate(workspace);
}

void* Launch::hold_tensor(Slot& slot) {
  if (slot.handle == nullptr) return slot.constant.data();
  const auto tensor = find<TensorObject>(slot.handle, slot.name);
  if (tensor->layout != slot.tensor.layout) {
    misuse(kInvalid, {}, "{} was given another layout after the first phase; only its address and offset may change",
           slot.name);
  }
  if (is_empty(*tensor)) return nullptr;
  if (tensor->storage == nullptr) refuse(ACLNN_ERR_PARAM_NULLPTR, "{} has elements but its data is null", slot.name);
  const AllocationPointer& block = task.memory.emplace_back(device_block(*tensor, slot.name));
  require_within_block(*tensor, *block, slot.name);
  if (block.get() == workspace_block_) {
    const auto used = footprint_of(*tensor, slot.part, *block);
    if (used && used->overlaps(*workspace_)) {
      misuse(kInvalid, {mention_of(*block)}, "workspace overlaps {}, which it would overwrite", slot.name);
    }
  }
  if (is_checking()) describe(slot, *tensor, block);
  return block->translate(first_element(*tensor));
}

void Launch::describe(const Slot& slot, const TensorObject& tensor, const AllocationPointer& block) {
  auto footprint = footprint_of(tensor, slot.part, *block);
  if (!footprint) return;
  const TensorObject::Layout& layout = tensor.layout;
  task.effects.accesses.push_back({block, slot.role == Role::Output ? Access::Mode::Write : Access::Mode::Read,
                                   std::move(*footprint), fmt::format("{} ({})", slot.name, layout_of(tensor))});
  if (const std::optional<DType> dtype = facts_of(layout.data_type).dtype) {
    watched.push_back({task.effects.accesses.back(),
                       {block->translate(first_element(tensor)), *dtype, layout.shape, layout.strides}});
  }
}

}  // namespace

aclnnStatus second_phase(const char* name, void* workspace, uint64_t workspace_size, aclOpExecutor* executor,
                         aclrtStream stream) noexcept {
  return aclnn_call(name, [&] {
    const auto planned = find<Executor>(executor, "executor");
    if (!planned->repeatable) take<Executor>(executor, "executor");
    if (planned->operator_name != name) misuse(kInvalid, {}, "executor was made for {}", planned->operator_name);
    const auto queue = find_stream(stream);

    Launch launch(name);
    void* scratch = launch.hold_workspace(workspace, workspace_size, planned->plan.workspace_size());
    std::vector<void*> addresses;
    for (Slot& slot : planned->slots) {
      if (slot.role != Role::LayoutOnly) addresses.push_back(launch.hold_tensor(slot));
    }
    Task& task = launch.task;
    // The executor owns the constants.
    task.run = [planned, plan = planned->plan.bind(addresses), scratch] { plan.run(scratch); };
    task.run = traced(*planned, std::move(task.run));
    if (is_checking() && !planned->only_copies) {
      task.run = watch_values(name, task.effects.site, std::move(launch.watched), thread_count(), std::move(task.run));
    }
    queue->submit(std::move(task));
  });
}

}  // namespace pullback::acl
