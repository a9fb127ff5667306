#include "compiler/backends/llvm/gpu/slots.h"

namespace pullback::compiler::llvm_backend {

Slots::Slots(ThreadBuilder& builder, RecordEmitter& records, Stores stores, int slot_size, bool may_grow)
    : builder_(builder),
      records_(records),
      stores_(stores),
      slot_size_(slot_size),
      may_grow_(may_grow),
      start_(builder.variable(builder.word(0))),
      stride_(builder.variable(start_.get())),
      count_(builder.variable(start_.get())),
      moved_(builder.variable(start_.get())) {}

void Slots::begin(Word owner, Word owners) {
  start_.set(builder_.address_of(stores_.area) + owner * slot_size_);
  stride_.set(owners * slot_size_);
  count_.set(builder_.room_in(stores_.area));
  moved_.set(builder_.word(0));
}

void Slots::follow(Word moved) {
  start_.set(builder_.choose(moved.is(0), start_.get(), builder_.address_of(stores_.pool) + moved - 1));
  stride_.set(builder_.choose(moved.is(0), stride_.get(), builder_.word(slot_size_)));
  moved_.set(moved);
}

Word Slots::make_room(Word slot) {
  const auto move = [size = slot_size_](ThreadBuilder& builder, std::span<const Word> given) {
    const Word bytes = given[3] * size;
    const Word offset = builder.atomic(ThreadBuilder::Atomic::Add, given[2], bytes);
    const Word target = builder.choose((offset + bytes).above(given[1]), builder.word(0), given[0] + offset);
    builder.for_range(builder.word(0), builder.choose(target.is(0), target, given[6]), builder.word(1), [&](Word i) {
      builder.store(target + i * size, builder.load(builder.getIntNTy(8 * size), given[4] + i * given[5]));
    });
    return target;
  };
  const auto grow = [&] {
    if (!may_grow_) {
      records_.fail(gpu::Status::kMiscounted, {});
      return builder_.return_unless(builder_.getFalse());
    }
    const Word count = (slot + 8) * 2;
    const Word target =
        builder_.call_shared("move_slots_" + std::to_string(slot_size_),
                             {builder_.address_of(stores_.pool), builder_.room_in(stores_.pool),
                              builder_.address_of(gpu::Store::Cursors) + stores_.cursor * sizeof(uint64_t), count,
                              start_.get(), stride_.get(), count_.get()},
                             move);
    records_.require_room(stores_.pool, target.is_not(0));
    follow(target - builder_.address_of(stores_.pool) + 1);
    count_.set(count);
  };
  const auto look_closer = [&] { may_grow_ ? builder_.when(builder_.room_in(stores_.pool).is_not(0), grow) : grow(); };
  builder_.when(builder_.CreateNot(slot.below(count_.get())), look_closer, Odds::Rare);
  return builder_.choose(slot.below(count_.get()), slot, builder_.word(0));
}

void Slots::store(Word slot, llvm::Value* value) {
  builder_.store(start_.get() + slot * stride_.get(), builder_.word(value), slot_size_);
}

llvm::Value* Slots::load(Word slot, llvm::Type* type) {
  llvm::Value* bits = builder_.load(builder_.getIntNTy(8 * slot_size_), start_.get() + slot * stride_.get());
  return builder_.from_word(builder_.word(bits), type);
}

}  // namespace pullback::compiler::llvm_backend
