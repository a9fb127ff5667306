#include "runtime/launch/gpu/gpu_space.h"

#include "core/memory.h"

namespace pullback::runtime::gpu {
namespace {

using namespace compiler::gpu;

// In bytes. Holding back anything larger would save little, and leave the GPU idle for longer.
constexpr size_t kLongCopy = size_t{32} << 20;

Type unsigned_like(Type type) {
  return size_of(type) == 1 ? Type::U8 : size_of(type) == 2 ? Type::U16 : size_of(type) == 4 ? Type::U32 : Type::U64;
}

// Bits move fastest in the widest elements that the addresses allow.
void widen(Region& region, const std::byte* other, Scalar value) {
  region.type = unsigned_like(region.type);
  const int64_t factor = static_cast<int64_t>(sizeof(uint64_t)) / size_of(region.type);
  uint64_t counts = region.run;
  for (int axis = 0; axis < region.rank; ++axis) counts |= region.axes[axis].stride;
  if (value.bits != 0 || counts % factor != 0 || (address_of(region.start) | address_of(other)) % sizeof(uint64_t) != 0)
    return;
  region.type = Type::U64;
  region.run /= factor;
  for (int axis = 0; axis < region.rank; ++axis) region.axes[axis].stride /= factor;
}

}  // namespace

Block GpuSpace::allocate(size_t bytes, Contents contents) {
  Block block = queue.allocate(bytes);
  // A block always ends on a whole word.
  if (contents == Contents::Zeros) clear(block.data(), align_up(bytes, sizeof(Scalar)));
  return block;
}

Room GpuSpace::make_room(Store store, size_t bytes) {
  const bool outlasts_launch =
      store == Store::Kept || store == Store::KeptPool || store == Store::KeptMoves || store == Store::WatchLog;
  Block block = outlasts_launch ? queue.allocate(bytes) : queue.scratch(store, bytes);
  if (store == Store::UndoLog || store == Store::WatchLog || store == Store::Cursors) clear(block.data(), bytes);
  return {std::move(block), bytes};
}

size_t GpuSpace::stack_room() const {
  return std::max(stack_account != nullptr ? stack_account->room() : SIZE_MAX, StackAccount::kFreeBytes);
}

void GpuSpace::charge_stacks(size_t bytes, const compiler::AnalysedTask& task) const {
  if (stack_account != nullptr) stack_account->charge(bytes, task);
}

Command GpuSpace::bulk(FixedKernel kernel, Region region, Counterpart other, Scalar value) {
  if (kernel.op < BulkOp::Drain) widen(region, other.start, value);
  kernel.type = region.type;
  const auto word = [&](const Argument& argument) -> uint64_t {
    switch (argument.index) {
      case kStart: return address_of(region.start);
      case kOther: return address_of(other.start);
      case kValue: return value.bits;
      case kCount: return region.elements();
      case kIsPacked: return other.is_packed ? 1 : 0;
      case kRun: return region.run;
      case kRank: return region.rank;
      default: {
        const Region::Axis axis = region.axes[(argument.index - kAxes) / 2];
        return (argument.index - kAxes) % 2 == 0 ? axis.count : axis.stride;
      }
    }
  };
  Command command{.is_long = region.bytes() > kLongCopy, .touches_borrowed = region.is_borrowed || other.is_borrowed};
  command.calls.push_back(
      queue.bind(kernels->fixed(kernel), count_blocks(static_cast<double>(region.elements())), {std::cref(word)}));
  return command;
}

void GpuSpace::apply(BulkOp op, const Region& region, Counterpart other, Scalar value) noexcept {
  if (region.run == 0) return;
  try {
    queue.push(bulk({FixedKernel::Kind::Bulk, op}, region, other, value));
  } catch (...) {
    queue.note_failure(std::current_exception());
  }
}

void GpuSpace::swap_logged(const std::shared_ptr<const Room>& log, int64_t shift, bool is_borrowed) noexcept {
  try {
    const Bindings bindings{[&](const Argument&) { return shift; }, [&](Store, int) { return log; }};
    Command command{.touches_borrowed = is_borrowed};
    const size_t entries = log->size / sizeof(LoggedCell);
    command.calls.push_back(queue.bind(kernels->fixed({FixedKernel::Kind::SwapLogged}),
                                       count_blocks(static_cast<double>(entries)), bindings));
    queue.push(std::move(command));
  } catch (...) {
    queue.note_failure(std::current_exception());
  }
}

bool GpuSpace::differs(const Region& region, Counterpart other) {
  return region.run != 0 && queue.find_difference(bulk({FixedKernel::Kind::Differs}, region, other, {}));
}

// A command without kernels only puts the two streams in order.
void GpuSpace::follow_owner(const Region& region) {
  if (region.is_borrowed) queue.push({.touches_borrowed = true});
}

void GpuSpace::download(const Region& source, std::byte* target) {
  follow_owner(source);
  queue.download(target, source.start, source.bytes());
}

void GpuSpace::upload(const Region& target, const std::byte* source) {
  follow_owner(target);
  queue.upload(target.start, source, target.bytes());
  follow_owner(target);
}

}  // namespace pullback::runtime::gpu
