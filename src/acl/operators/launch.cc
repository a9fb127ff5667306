// The second phase: gives the plan the addresses that its tensors have now, and queues it.
#include "acl/operators/request.h"
#include "acl/operators/trace.h"
#include "acl/operators/view.h"
#include "acl/runtime/context.h"

namespace pullback::acl {
namespace {

AllocationPointer device_block(const void* address, std::string_view name) {
  AllocationPointer block = find_allocation(address);
  if (!block) fail("{} is at {}, which was freed or did not come from aclrtMalloc", name, address);
  if (block->place != Place::Device) fail("{} is in memory from aclrtMallocHost but must be from aclrtMalloc", name);
  return block;
}

void hold_workspace(Task& task, const void* workspace, uint64_t size, size_t needed) {
  if (size > 0) require_pointer(Api::Aclnn, workspace, "workspace");
  if (size < needed) fail("workspaceSize is {} but the first phase asked for {}", size, needed);
  if (needed == 0) return;
  const Allocation& block = *task.memory.emplace_back(device_block(workspace, "workspace"));
  if (block.bytes_from(workspace) < needed) {
    fail("workspace is at byte {} of a block of {} bytes, but the first phase asked for {}", block.offset_of(workspace),
         block.requested, needed);
  }
}

// Returns the address for the plan.
void* hold_tensor(Task& task, Slot& slot) {
  if (slot.handle == nullptr) return slot.constant.data();
  const auto tensor = find<TensorObject>(slot.handle, slot.name);
  if (tensor->layout != slot.tensor.layout) {
    fail("{} was given another layout after the first phase; only its address and offset may change", slot.name);
  }
  if (is_empty(*tensor)) return nullptr;
  if (tensor->storage == nullptr) refuse(ACLNN_ERR_PARAM_NULLPTR, "{} has elements but its data is null", slot.name);
  require_within_block(*tensor, *task.memory.emplace_back(device_block(tensor->storage, slot.name)), slot.name);
  return first_element(*tensor);
}

}  // namespace

aclnnStatus second_phase(const char* name, void* workspace, uint64_t workspace_size, aclOpExecutor* executor,
                         aclrtStream stream) noexcept {
  return aclnn_call(name, [&] {
    const auto planned = find<Executor>(executor, "executor");
    if (!planned->repeatable) take<Executor>(executor, "executor");
    if (planned->operator_name != name) fail("executor was made for {}", planned->operator_name);
    const auto queue = find_stream(stream);

    Task task = {.call = name};
    hold_workspace(task, workspace, workspace_size, planned->plan.workspace_size());
    std::vector<void*> addresses;
    for (Slot& slot : planned->slots) {
      if (slot.role != Role::LayoutOnly) addresses.push_back(hold_tensor(task, slot));
    }
    // The executor owns the constants.
    task.run = [planned, plan = planned->plan.bind(addresses), workspace] { plan.run(workspace); };
    task.run = traced(*planned, std::move(task.run));
    queue->submit(std::move(task));
  });
}

}  // namespace pullback::acl
