#pragma once

#include <functional>
#include <optional>
#include <set>

#include "compiler/passes/thread_code.h"

namespace pullback::compiler {

/// A parallel loop as blocks of threads: what both of its forms need to emit.
class BlockLoop {
 public:
  /// `constants` has those of the values before the loop that are known. This emits what counts its blocks.
  BlockLoop(Signature& signature, Emitter& emitter, Instruction loop,
            const ValueMap<std::optional<int64_t>>& constants);

  int block_size() const { return block_size_; }
  Value blocks() const { return blocks_; }
  /// No launch has more.
  int64_t most_blocks() const;
  const std::set<int>& shared_arrays() const { return shared_arrays_; }

  /// The code of the threads of block `number`, with values of its own, and with its shared arrays in `memory`.
  ThreadCode threads_of(Value number, Value thread, const WorkerMemory& memory) const;
  /// Zeroes each `step`th element of the shared arrays, from `first`. They must not be laid out yet.
  void clear_shared_arrays(const WorkerMemory& memory, Value first, int step) const;
  /// Emits `body`, unless the loop has too many iterations.
  void if_in_limits(const std::function<void()>& body) const;

 private:
  Value whole(int64_t number) const { return e_.number(Type::I32, static_cast<double>(number)); }
  size_t rank() const { return extents_.size(); }
  Value begin(size_t axis) const { return loop_.operands[2 * axis]; }
  Value end(size_t axis) const { return loop_.operands[2 * axis + 1]; }
  void count_threads();
  bool fills_rows() const;
  void define_indices(std::span<const Value> indices, Value number, Value thread) const;

  Signature& signature_;
  Emitter& e_;
  Instruction loop_;
  int block_size_;
  std::vector<std::optional<int64_t>> extents_;
  std::set<int> shared_arrays_;
  Value threads_;
  Value blocks_;
  Value is_too_long_;
};

bool is_shared_access(const Signature& signature, const Instruction& instruction);

/// `a / b`, rounded up, for an `a` that is not negative.
Value divide_up(Emitter& emitter, Value a, int64_t b);

}  // namespace pullback::compiler
