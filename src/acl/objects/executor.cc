// The calls that keep an executor for several launches and move its tensors between them.
#include "acl/objects/objects.h"

using namespace pullback;
using namespace pullback::acl;

namespace {

// Which of an operator's tensors an index counts.
enum class Among { Tensors, Inputs, Outputs };

// Unlike the operators, these calls answer a null argument with the inner code.
void require_argument(const void* pointer, std::string_view name) {
  if (pointer == nullptr) refuse(ACLNN_ERR_INNER_NULLPTR, "{} must not be null", name);
}

void check_index(const Executor& executor, Among among, size_t index, std::string_view name) {
  if (!executor.checks_indices) return;
  size_t count = 0;
  for (const Slot& slot : executor.slots) {
    if (among != Among::Tensors && (slot.role == Role::Output) != (among == Among::Outputs)) continue;
    if (count++ != index) continue;
    if (slot.handle == nullptr) fail("{} is {}, but {} was null in the first phase", name, index, slot.name);
    return;
  }
  fail("{} is {} but must be below {} for {}", name, index, count, executor.operator_name);
}

aclnnStatus set_address(const char* call, Among among, aclOpExecutor* executor, size_t index, aclTensor* tensor,
                        void* address) {
  return aclnn_call(call, [&] {
    require_argument(executor, "executor");
    require_argument(tensor, "tensor");
    check_index(*find<Executor>(executor, "executor"), among, index, "index");
    find<TensorObject>(tensor, "tensor")->storage = address;
  });
}

aclnnStatus set_member_address(const char* call, Among among, aclOpExecutor* executor, size_t index, size_t member,
                               aclTensorList* tensors, void* address) {
  return aclnn_call(call, [&] {
    require_argument(executor, "executor");
    require_argument(tensors, "tensors");
    check_index(*find<Executor>(executor, "executor"), among, index, "irIndex");
    const auto list = find<TensorList>(tensors, "tensors");
    if (member >= list->values.size()) {
      fail("relativeIndex is {} but tensors has {} members", member, list->values.size());
    }
    find<TensorObject>(list->values[member], "tensors[relativeIndex]")->storage = address;
  });
}

}  // namespace

aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor) {
  return aclnn_call(__func__, [&] {
    require_argument(executor, "executor");
    find<Executor>(executor, "executor")->repeatable = true;
  });
}

aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  return aclnn_call(__func__, [&] {
    require_argument(executor, "executor");
    take<Executor>(executor, "executor");
  });
}

aclnnStatus aclSetTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor, void* addr) {
  return set_address(__func__, Among::Tensors, executor, index, tensor, addr);
}

aclnnStatus aclSetInputTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor, void* addr) {
  return set_address(__func__, Among::Inputs, executor, index, tensor, addr);
}

aclnnStatus aclSetOutputTensorAddr(aclOpExecutor* executor, size_t index, aclTensor* tensor, void* addr) {
  return set_address(__func__, Among::Outputs, executor, index, tensor, addr);
}

aclnnStatus aclSetDynamicTensorAddr(aclOpExecutor* executor, size_t irIndex, size_t relativeIndex,
                                    aclTensorList* tensors, void* addr) {
  return set_member_address(__func__, Among::Tensors, executor, irIndex, relativeIndex, tensors, addr);
}

aclnnStatus aclSetDynamicInputTensorAddr(aclOpExecutor* executor, size_t irIndex, size_t relativeIndex,
                                         aclTensorList* tensors, void* addr) {
  return set_member_address(__func__, Among::Inputs, executor, irIndex, relativeIndex, tensors, addr);
}

aclnnStatus aclSetDynamicOutputTensorAddr(aclOpExecutor* executor, size_t irIndex, size_t relativeIndex,
                                          aclTensorList* tensors, void* addr) {
  return set_member_address(__func__, Among::Outputs, executor, irIndex, relativeIndex, tensors, addr);
}

extern "C" {
[[gnu::alias("aclSetTensorAddr")]] decltype(aclSetTensorAddr) AclSetTensorAddr;
[[gnu::alias("aclSetInputTensorAddr")]] decltype(aclSetTensorAddr) AclSetInputTensorAddr;
[[gnu::alias("aclSetOutputTensorAddr")]] decltype(aclSetTensorAddr) AclSetOutputTensorAddr;
[[gnu::alias("aclSetDynamicTensorAddr")]] decltype(aclSetDynamicTensorAddr) AclSetDynamicTensorAddr;
[[gnu::alias("aclSetDynamicInputTensorAddr")]] decltype(aclSetDynamicTensorAddr) AclSetDynamicInputTensorAddr;
[[gnu::alias("aclSetDynamicOutputTensorAddr")]] decltype(aclSetDynamicTensorAddr) AclSetDynamicOutputTensorAddr;
}
