// Block-level code: the iterations of a parallel loop are *threads*, which form *blocks*, and within those *warps*.
// The threads of a block share arrays and wait for each other, with CUDA's meaning.
#pragma once

#include <span>
#include <vector>

#include "compiler/ir/builder.h"

namespace pullback::compiler {

constexpr int kWarpSize = 32;
constexpr int kMaxBlockSize = 1024;
constexpr int64_t kMaxSharedBytes = int64_t{256} << 10;

/// The `immediate` of a `Meet`. A *mask* is a `U32` with a bit for each lane of the warp that the thread waits for.
enum class Meeting : uint8_t {
  Barrier,  ///< Of the block.
  Count,    ///< A barrier. Operand: a vote. Gives how many threads voted for.
  Ballot,   ///< Operands: mask, vote. Gives a bit for each lane that came and voted for.
  Shuffle,  ///< Operands: mask, value, lane. Gives the value of that lane modulo 32, or zero if it did not come.
};

inline Meeting meeting_of(const Instruction& meet) { return static_cast<Meeting>(meet.immediate); }
Instruction make_meeting(Meeting kind, std::vector<Value> operands);

/// How many iterations come before this one in its parallel loop, and in its block. Serial code is thread 0.
Value global_thread_index(Builder& builder);
Value thread_index(Builder& builder);

void sync_block(Builder& builder);
Value count_in_block(Builder& builder, Value vote);
Value ballot(Builder& builder, Value mask, Value vote);
Value shuffle(Builder& builder, Value mask, Value value, Value lane);

/// An array of which each block of the open parallel loop has its own. It starts as zeros.
class SharedArray {
 public:
  SharedArray(Builder& builder, Type type, std::span<const int64_t> shape, int components);

  /// As `Builder::entry_position`, with each index held to its own axis.
  Value locate(std::span<const Value> indices) const;
  /// These are as those of `Builder`, at what `locate` gave.
  Value load(Value position, int component) const;
  void store(Value position, int component, Value value) const;
  Value atomic(Op combine, Value position, int component, Value value) const;

 private:
  Value is_inside(Value position) const;
  std::vector<Value> nearest(Value position) const;

  Builder* builder_;
  Type type_;
  std::vector<int64_t> shape_;
  int length_ = 1;
  int buffer_ = -1;
};

}  // namespace pullback::compiler
