// Allocation, copies and fills. Each is as late as the real driver's documentation allows.
#include <algorithm>
#include <cstring>

#include "driver/driver.h"

using namespace pullback::simulator;

namespace {

// Copying this much takes about as long as one instruction of a warp.
constexpr size_t kBytesPerInstruction = 256;

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

Allocation& find(const Memory& memory, CUdeviceptr address, size_t bytes) {
  Allocation* const allocation = memory.find(address, bytes);
  require(allocation != nullptr);
  return *allocation;
}

// Another thread may have freed the memory since the call checked it.
Allocation& find_later(const Memory& memory, CUdeviceptr address, size_t bytes) {
  Allocation* const allocation = memory.find(address, bytes);
  if (allocation == nullptr) throw Error(CUDA_ERROR_ILLEGAL_ADDRESS, "a copy or a fill uses memory that was freed");
  return *allocation;
}

bool allocation_is_to_fail() {
  Settings& settings = driver().settings;
  if (settings.allocations_to_failure <= 0) return false;
  if (settings.allocations_to_failure == 1 && settings.keep_failing) return true;
  return --settings.allocations_to_failure == 0;
}

size_t available_bytes(const Context& context) {
  return std::max<int64_t>(0, driver().settings.memory - context.memory.bytes_in_use());
}

void release(Context& context, Call& call, CUdeviceptr address, Allocation::Kind kind) {
  const auto checked = [&]() -> const Allocation& {
    const Allocation& allocation = find(context.memory, address, 1);
    require(allocation.kind() == kind && allocation.whole().start == address);
    return allocation;
  };
  checked();
  call.wait(context.queue.all_ends());
  context.memory.release(checked());
}

template <class Body>
Mark defer(Context& context, CUstream stream, size_t bytes, Body body) {
  return context.queue.add(context.stream(stream), [bytes, body = std::move(body)](int64_t& budget) {
    body();
    budget -= static_cast<int64_t>(1 + bytes / kBytesPerInstruction);
    return true;
  });
}

// Pinned memory is read when the copy runs. Any other is read at once, as the real driver stages it.
Mark copy_to_device(Context& context, CUdeviceptr to, const void* from, size_t bytes, CUstream stream, bool may_stage) {
  Memory& memory = context.memory;
  require(from != nullptr);
  find(memory, to, bytes);
  ++driver().counters.copies_to_device;
  std::string staged;
  if (may_stage && memory.find(address_of(from)) == nullptr) staged.assign(static_cast<const char*>(from), bytes);
  return defer(context, stream, bytes, [=, &memory, staged = std::move(staged)] {
    find_later(memory, to, bytes).write(to, staged.empty() ? from : staged.data(), bytes);
  });
}

Mark copy_to_host(Context& context, void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  Memory& memory = context.memory;
  require(to != nullptr);
  find(memory, from, bytes);
  ++driver().counters.copies_to_host;
  return defer(context, stream, bytes, [=, &memory] { find_later(memory, from, bytes).read(from, to, bytes); });
}

constexpr size_t kPiece = 16384;

// Calls `visit` with the start and the length of each piece.
template <class Visit>
void for_each_piece(size_t bytes, const Visit& visit) {
  for (size_t done = 0; done < bytes; done += kPiece) visit(done, std::min(kPiece, bytes - done));
}

CUresult fill(CUdeviceptr to, uint32_t pattern, size_t count, size_t width, CUstream stream) {
  return in_context([&](Context& context, Call&) {
    if (count == 0) return;
    require(to % width == 0 && count <= SIZE_MAX / width);
    const size_t bytes = count * width;
    Memory& memory = context.memory;
    find(memory, to, bytes);
    defer(context, stream, bytes, [=, &memory] {
      Allocation& allocation = find_later(memory, to, bytes);
      if (pattern == std::rotl(pattern, 8)) {
        allocation.fill(to, static_cast<uint8_t>(pattern), bytes);
        return;
      }
      const std::vector<uint32_t> words(std::min(kPiece, bytes) / width, pattern);
      for_each_piece(bytes, [&](size_t start, size_t size) { allocation.write(to + start, words.data(), size); });
    });
  });
}

}  // namespace

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
  return in_context([&](Context& context, Call&) {
    require(address != nullptr && bytes > 0);
    require(!allocation_is_to_fail() && bytes <= available_bytes(context), CUDA_ERROR_OUT_OF_MEMORY);
    *address = context.memory.allocate(Allocation::Kind::Device, bytes).whole().start;
  });
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  return in_context([&](Context& context, Call& call) {
    if (address != 0) release(context, call, address, Allocation::Kind::Device);
  });
}

CUresult cuMemGetInfo_v2(size_t* available, size_t* total) {
  return in_context([&](Context& context, Call&) {
    out(available) = available_bytes(context);
    out(total) = driver().settings.memory;
  });
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  return in_context([&](Context& context, Call&) {
    require(pointer != nullptr && bytes > 0 && flags < 8);
    *pointer = context.memory.allocate(Allocation::Kind::Pinned, bytes).whole().data;
  });
}

CUresult cuMemFreeHost(void* pointer) {
  return in_context([&](Context& context, Call& call) {
    if (pointer != nullptr) release(context, call, address_of(pointer), Allocation::Kind::Pinned);
  });
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr* address, void* pointer, unsigned flags) {
  return in_context([&](Context& context, Call&) {
    require(flags == 0 && find(context.memory, address_of(pointer), 1).kind() == Allocation::Kind::Pinned);
    out(address) = address_of(pointer);
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return when_initialised([&](Call&) {
    require(value != nullptr);
    const auto& contexts = driver().contexts;
    const auto owner =
        std::ranges::find_if(contexts, [&](const auto& one) { return one && one->memory.find(address); });
    require(owner != contexts.end());
    const auto device = static_cast<CUdevice>(owner - contexts.begin());
    const Allocation& allocation = find((*owner)->memory, address, 1);
    const bool pinned = allocation.kind() == Allocation::Kind::Pinned;
    const auto give = [&](auto result) { std::memcpy(value, &result, sizeof(result)); };
    switch (attribute) {
      case CU_POINTER_ATTRIBUTE_CONTEXT: return give(context_handle(device));
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return give(pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
      case CU_POINTER_ATTRIBUTE_IS_MANAGED: return give(0U);
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return give(device);
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return give(allocation.whole().start);
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return give(allocation.whole().size);
    }
    throw Error(CUDA_ERROR_NOT_SUPPORTED);
  });
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void* from, size_t bytes) {
  return in_context([&](Context& context, Call& call) {
    if (bytes == 0) return;
    // From memory that is not pinned, this returns once the bytes are staged. Only a non-blocking stream can tell.
    if (context.non_blocking_streams > 0 && context.memory.find(address_of(from)) == nullptr) {
      call.wait(context.queue.ends_of(context.queue.legacy()));
      copy_to_device(context, to, from, bytes, CU_STREAM_LEGACY, true);
    } else {
      call.finish(copy_to_device(context, to, from, bytes, CU_STREAM_LEGACY, false));
    }
  });
}

CUresult cuMemcpyDtoH_v2(void* to, CUdeviceptr from, size_t bytes) {
  return in_context([&](Context& context, Call& call) {
    if (bytes > 0) call.finish(copy_to_host(context, to, from, bytes, CU_STREAM_LEGACY));
  });
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return in_context([&](Context& context, Call&) {
    if (bytes > 0) copy_to_device(context, to, from, bytes, stream, true);
  });
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return in_context([&](Context& context, Call&) {
    if (bytes > 0) copy_to_host(context, to, from, bytes, stream);
  });
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return in_context([&](Context& context, Call&) {
    if (bytes == 0) return;
    Memory& memory = context.memory;
    find(memory, to, bytes);
    find(memory, from, bytes);
    defer(context, stream, bytes, [=, &memory] {
      Allocation& target = find_later(memory, to, bytes);
      Allocation& source = find_later(memory, from, bytes);
      // A copy onto part of itself has no defined result.
      if (to != from && to < from + bytes && from < to + bytes) {
        target.fill(to, kPoison, bytes);
        return;
      }
      std::array<std::byte, kPiece> buffer;
      for_each_piece(bytes, [&](size_t start, size_t size) {
        source.read(from + start, buffer.data(), size);
        target.write(to + start, buffer.data(), size);
      });
    });
  });
}

// Despite their names, the real calls do not wait either.
CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return cuMemcpyDtoDAsync_v2(to, from, bytes, CU_STREAM_LEGACY);
}

CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t count) {
  return fill(to, value * 0x01010101U, count, 1, CU_STREAM_LEGACY);
}

CUresult cuMemsetD32_v2(CUdeviceptr to, unsigned value, size_t count) {
  return fill(to, value, count, 4, CU_STREAM_LEGACY);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return fill(to, value * 0x01010101U, count, 1, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return fill(to, value, count, 4, stream);
}
