#include "pullback/plan.h"

#include <cstdint>
#include <new>
#include <utility>

#include "core/complex.h"
#include "core/fail.h"
#include "core/machine.h"
#include "core/overlap.h"
#include "core/planner.h"

namespace pullback {
namespace {

constexpr size_t kWorkspaceAlignment = kCacheLine;

const Operand* first_without_data(const std::deque<Operand>& operands, Addresses addresses) {
  for (const Operand& operand : operands) {
    if (operand.elements > 0 && addresses[operand.slot] == nullptr) return &operand;
  }
  return nullptr;
}

}  // namespace

void Plan::State::check(Addresses addresses) const {
  const auto has_data = [&](const Operand& it) { return it.elements > 0 && addresses[it.slot] != nullptr; };
  for (const Operand& operand : operands) {
    if (!has_data(operand)) continue;
    const void* address = addresses[operand.slot];
    const size_t alignment = size_of(real_dtype(operand.dtype));
    if ((reinterpret_cast<uintptr_t>(address) & (alignment - 1)) != 0) {
      fail("{}: {} is at address {} but {} needs a multiple of {}", operator_name, operand.name, address,
           name_of(operand.dtype), alignment);
    }
    if (!operand.is_output) continue;
    for (const Operand& other : operands) {
      if (other.slot == operand.slot) break;  // Inputs are declared first, so this visits each pair once.
      if (!has_data(other)) continue;
      if (const Overlap found = overlap(operand, address, other, addresses[other.slot]); found != Overlap::No) {
        fail("{}: {} {} {} in memory but an output must share none with another tensor", operator_name, operand.name,
             found == Overlap::Yes ? "overlaps" : "may overlap", other.name);
      }
    }
  }
}

Plan::Plan(std::shared_ptr<const State> state, std::vector<void*> addresses)
    : state_(std::move(state)), addresses_(std::move(addresses)) {}

size_t Plan::workspace_size() const {
  return state_->workspace_bytes == 0 ? 0 : state_->workspace_bytes + kWorkspaceAlignment;
}

Plan Plan::bind(Addresses given) const {
  std::vector<void*> addresses(given.begin(), given.end());
  // A program that was written before the last tensors were added to the struct gives no address for them.
  while (addresses.size() < addresses_.size() && !state_->operands[addresses.size()]) addresses.push_back(nullptr);
  if (addresses.size() != addresses_.size()) {
    std::vector<std::string_view> names;
    for (const Operand& operand : state_->operands) names.push_back(operand.name);
    fail("{}: bind was given {} addresses but needs {}, for {}", state_->operator_name, given.size(), names.size(),
         fmt::join(names, ", "));
  }
  if (const Operand* missing = first_without_data(state_->operands, addresses)) {
    fail("{}: {} has shape {} but its address is null", state_->operator_name, missing->name, missing->shape);
  }
  state_->check(addresses);
  return {state_, std::move(addresses)};
}

void Plan::run(void* workspace) const {
  if (const Operand* missing = first_without_data(state_->operands, addresses_)) {
    fail("{}: {} has shape {} but no data; give it an address, or bind the plan before running it",
         state_->operator_name, missing->name, missing->shape);
  }
  size_t space = workspace_size();
  if (space > 0) {
    if (workspace == nullptr) fail("{}: workspace is null but must have {} bytes", state_->operator_name, space);
    std::align(kWorkspaceAlignment, state_->workspace_bytes, workspace, space);
  }
  if (state_->work) state_->work(addresses_, static_cast<std::byte*>(workspace));
}

// Not `Memory`: a workspace need not be zeroed, and the allocator hands back pages that are already mapped.
void Plan::run() const {
  const size_t bytes = workspace_size();
  const std::unique_ptr<std::byte[]> workspace(bytes == 0 ? nullptr : new (std::nothrow) std::byte[bytes]);
  if (bytes > 0 && !workspace) {
    fail<OutOfMemory>("{}: cannot allocate a workspace of {} bytes", state_->operator_name, bytes);
  }
  run(workspace.get());
}

}  // namespace pullback
