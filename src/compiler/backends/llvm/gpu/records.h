// What a thread leaves for the host. `compiler/backends/gpu.h` has the formats.
#pragma once

#include "compiler/backends/llvm/gpu/thread_builder.h"

namespace pullback::compiler::llvm_backend {

/// How tables know the element of that type at `address`.
Word key_of_element(Word address, Type type);
/// Reads or writes an element, as bits, whatever its size.
Word load_by_key(Word key);
void store_by_key(Word key, Word bits);

/// The address of the entry for `key` in a table of `bytes`, plus one if this call made it. Zero if the table is full.
Word find_entry(Word table, Word bytes, size_t entry_size, Word key);

/// Whether an earlier launch has paused the queue, or this one has run out of room.
llvm::Value* is_held_up(ThreadBuilder& builder);

/// The records of one thread of a task.
class RecordEmitter {
 public:
  explicit RecordEmitter(ThreadBuilder& builder);

  void begin_iteration(Word iteration) { iteration_.set(iteration); }
  Word iteration() const { return iteration_.get(); }
  /// A thread that has raised an error takes no more iterations.
  llvm::Value* has_failed() const { return has_failed_.get().is_not(0); }

  /// Ends the thread, and has the host run the launch again with more room.
  void require_room(gpu::Store store, llvm::Value* has_room);
  /// Gives false, and stops later tasks, if the user has interrupted.
  llvm::Value* look_for_interrupt();

  /// Before a write. If there is no room for the record, the write must not happen, so this ends the thread.
  void log_cell(gpu::Store log, int index, Word address, Type type);
  void note_stray(const Access& access, Word cell, Word old);
  /// As in `WarningRecord`.
  void note_warning(Word access, llvm::ArrayRef<Word> indices);
  /// `code` and the 32-bit `words` are as in `Status::fault`.
  void fail(uint32_t code, llvm::ArrayRef<Word> words);
  void print(int message, llvm::ArrayRef<Word> values);

 private:
  Word status() const { return builder_.address_of(gpu::Store::Status); }
  Word launch() const { return builder_.argument(ThreadBuilder::Kind::Launch); }

  ThreadBuilder& builder_;
  ThreadBuilder::Variable iteration_;
  ThreadBuilder::Variable has_failed_;
};

}  // namespace pullback::compiler::llvm_backend
