#include "machine/access.h"

#include <fmt/core.h>

#include <cstring>

#include "machine/error.h"

namespace pullback::simulator {
namespace {

Window shared_window(const Warp& warp, uint64_t address) {
  const Kernel& kernel = *warp.launch->kernel;
  const uint64_t number = (address >> kSharedShift) - 1;
  if (number >= kernel.shared_variables.size()) return {};
  const Extent extent =
      number == 0 ? Extent{kernel.shared_bytes, warp.launch->dynamic_shared_bytes} : kernel.shared_variables[number];
  return {(number + 1) << kSharedShift, extent.size, warp.block->shared.data() + extent.offset};
}

}  // namespace

std::byte* local_memory(Warp& warp, int lane) {
  const size_t size = warp.launch->kernel->local_bytes;
  std::byte* const memory = warp.local + size * lane;
  if ((warp.used_local & lane_bit(lane)) == 0) std::memset(memory, kPoison, size);
  warp.used_local |= lane_bit(lane);
  return memory;
}

void Access::find_window(int lane, uint64_t address) {
  const auto fault = [&](CUresult code, std::string_view problem) {
    constexpr std::array kKinds = {"load", "store", "atomic"};
    const Dimensions& block = warp_.block->index;
    return Error(code,
                 fmt::format("a {}-byte {} at {:#x} {}, in thread {} of block ({}, {}, {})", bytes_, kKinds[kind_],
                             address, problem, warp_.first_thread + lane, block[0], block[1], block[2]));
  };
  found_ = space_ == Space::Generic ? space_of_generic(address) : space_;
  const uint64_t base = space_ == Space::Generic ? generic_base(found_) : 0;
  if (found_ == Space::Shared) {
    window_ = shared_window(warp_, address - base);
  } else if (found_ == Space::Local) {
    window_ = {0, warp_.launch->kernel->local_bytes, nullptr};
  } else if (found_ == Space::Parameter) {
    window_ = {0, warp_.launch->parameters.size(), warp_.launch->parameters.data()};
  } else if (Allocation* const allocation = warp_.memory->find(address)) {
    window_ = allocation->window(address);
    found_ = allocation->kind() == Allocation::Kind::Constant ? Space::Constant : Space::Global;
  } else {
    window_ = {};
  }
  window_.start += base;

  if (address % bytes_ != 0) throw fault(CUDA_ERROR_MISALIGNED_ADDRESS, "is misaligned");
  if (!window_.holds(address, bytes_)) throw fault(CUDA_ERROR_ILLEGAL_ADDRESS, "is out of bounds");
  const bool read_only = found_ == Space::Constant || found_ == Space::Parameter;
  if ((space_ != Space::Generic && space_ != found_) || (kind_ != Read && read_only) ||
      (kind_ == Atomic && found_ == Space::Local)) {
    throw fault(CUDA_ERROR_INVALID_ADDRESS_SPACE, "is in the wrong address space");
  }
}

}  // namespace pullback::simulator
