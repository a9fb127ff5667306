#pragma once

#include "compiler/backends/llvm/gpu/records.h"

namespace pullback::compiler::llvm_backend {

/// A thread's stack, or an iteration's kept values: numbered slots that begin in an area, interleaved with those of
/// the other threads, and that move to a pool if they outgrow it.
class Slots {
 public:
  struct Stores {
    gpu::Store area;
    gpu::Store pool;
    int cursor;  ///< In `Store::Cursors`.
  };

  /// Unless it `may_grow`, the host has given the area as many slots as any thread can need.
  Slots(ThreadBuilder& builder, RecordEmitter& records, Stores stores, int slot_size, bool may_grow);

  /// For number `owner` of `owners`.
  void begin(Word owner, Word owners);
  /// Goes to where they moved, if `moved` is not zero.
  void follow(Word moved);
  /// One more than their offset in the pool, so that the host may move that, or zero if they are not in it.
  Word moved() const { return moved_.get(); }

  /// Gives the slot to use. That is another if the host has taken the pool away, since nobody will read the values.
  Word make_room(Word slot);
  void store(Word slot, llvm::Value* value);
  llvm::Value* load(Word slot, llvm::Type* type);

 private:
  ThreadBuilder& builder_;
  RecordEmitter& records_;
  Stores stores_;
  int slot_size_;
  bool may_grow_;
  ThreadBuilder::Variable start_;
  ThreadBuilder::Variable stride_;  ///< In bytes.
  ThreadBuilder::Variable count_;
  ThreadBuilder::Variable moved_;
};

}  // namespace pullback::compiler::llvm_backend
