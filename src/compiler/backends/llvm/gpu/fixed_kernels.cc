#include "compiler/backends/llvm/gpu/fixed_kernels.h"

#include "compiler/backends/llvm/gpu/sums.h"

namespace pullback::compiler::llvm_backend {
namespace {

using gpu::FixedKernel;
using gpu::Store;

Word parameter(ThreadBuilder& builder, int number) { return builder.argument(ThreadBuilder::Kind::Parameter, number); }

// In elements from the start of the region.
Word offset_of(ThreadBuilder& builder, Word position) {
  const ThreadBuilder::Variable offset = builder.variable(position);
  const Word rank = parameter(builder, gpu::kRank);
  const auto add_axis = [&](const auto& self, int axis, Word rest) -> void {
    const Word count = parameter(builder, gpu::kAxes + 2 * axis);
    const Word stride = parameter(builder, gpu::kAxes + 2 * axis + 1);
    const auto last = [&] { offset.set(offset.get() + rest * stride); };
    if (axis + 1 == gpu::kMaxBulkRank) return last();
    builder.branch(rank.is(axis + 1), last, [&] {
      const Word outer = rest / count;
      offset.set(offset.get() + (rest - outer * count) * stride);
      self(self, axis + 1, outer);
    });
  };
  builder.when(rank.is_not(0), [&] {
    const Word run = parameter(builder, gpu::kRun);
    const Word runs = position / run;
    offset.set(position - runs * run);
    add_axis(add_axis, 0, runs);
  });
  return offset.get();
}

void apply(ThreadBuilder& builder, FixedKernel kernel, Word position) {
  llvm::Type* type = builder.memory_type(kernel.type);
  const Word offset = offset_of(builder, position);
  const Word at_a = parameter(builder, gpu::kStart) + offset * size_of(kernel.type);
  const Word other = parameter(builder, gpu::kOther);
  const Word at_b =
      other + builder.choose(parameter(builder, gpu::kIsPacked).is(0), offset, position) * size_of(kernel.type);
  llvm::Value* value = builder.from_word(parameter(builder, gpu::kValue), type);
  llvm::Value* zero = LaneBuilder::zero(type);
  const auto load_a = [&] { return builder.load(type, at_a); };
  const auto load_b = [&] { return builder.load(type, at_b); };

  if (kernel.kind == FixedKernel::Kind::Differs) {
    llvm::AllocaInst* b = builder.slot_holding(zero);
    builder.when(other.is_not(0), [&] { builder.CreateStore(load_b(), b); });
    llvm::Value* a = load_a();
    return builder.when(builder.CreateICmpNE(a, builder.read(b)), [&] {
      builder.store(PULLBACK_STATUS(builder.address_of(Store::Status), differs), builder.word(1));
    });
  }
  if (kernel.op == BulkOp::Fill) return builder.store(at_a, value);
  if (kernel.op == BulkOp::Save) return builder.store(at_b, load_a());
  if (kernel.op == BulkOp::Restore) return builder.store(at_a, load_b());
  llvm::Value* a = load_a();
  llvm::Value* b = load_b();
  if (kernel.op == BulkOp::Swap) {
    builder.store(at_a, b);
    builder.store(at_b, a);
  } else if (kernel.op == BulkOp::Drain) {
    builder.store(at_a, builder.add(a, b));
    builder.store(at_b, zero);
  } else if (kernel.op == BulkOp::Retire) {
    llvm::Value* is_marked = builder.CreateFCmpOEQ(b, value);
    builder.when(builder.CreateOr(is_marked, builder.CreateFCmpUNE(a, zero)), [&] { builder.store(at_b, a); });
    builder.store(at_a, zero);
  } else {
    builder.when(builder.CreateFCmpUNE(b, value), [&] {
      builder.store(at_a, builder.CreateFAdd(a, b));
      builder.store(at_b, value);
    });
  }
}

void swap_logged(ThreadBuilder& builder, Word entry) {
  const Word logged = builder.load(entry);
  builder.when(logged.is_not(0), [&] {
    const Word key = logged + parameter(builder, gpu::kValue);
    const Word present = load_by_key(key);
    store_by_key(key, builder.load(entry + offsetof(gpu::LoggedCell, old)));
    builder.store(entry + offsetof(gpu::LoggedCell, old), present);
  });
}

}  // namespace

void emit_fixed_kernel(ThreadBuilder& builder, FixedKernel kernel) {
  using Kind = FixedKernel::Kind;
  builder.return_unless(builder.CreateNot(is_held_up(builder)));
  const Word terms = PULLBACK_STATUS(builder.address_of(Store::Status), terms);
  const bool adds_sums = kernel.kind == Kind::AddExact || kernel.kind == Kind::AddWidened;
  const Word count = kernel.kind == Kind::RoundTerms   ? builder.load(terms)
                     : adds_sums                       ? builder.room_in(Store::Sums) / sizeof(gpu::PendingSum)
                     : kernel.kind == Kind::SwapLogged ? builder.room_in(Store::WatchLog) / sizeof(gpu::LoggedCell)
                                                       : parameter(builder, gpu::kCount);
  builder.for_range(builder.thread_in_grid(), count, builder.blocks() * gpu::kBlockThreads, [&](Word i) {
    if (kernel.kind == Kind::RoundTerms) {
      round_term(builder, i, count);
    } else if (adds_sums) {
      add_pending_sum(builder, builder.address_of(Store::Sums) + i * sizeof(gpu::PendingSum),
                      kernel.kind == Kind::AddExact);
    } else if (kernel.kind == Kind::SwapLogged) {
      swap_logged(builder, builder.address_of(Store::WatchLog) + i * sizeof(gpu::LoggedCell));
    } else {
      apply(builder, kernel, i);
    }
  });
  if (kernel.kind == Kind::AddExact)
    builder.when(builder.thread_in_grid().is(0), [&] { builder.store(terms, builder.word(0)); });
  builder.CreateRet(builder.getInt32(1));
}

}  // namespace pullback::compiler::llvm_backend
