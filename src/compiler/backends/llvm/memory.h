#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "compiler/backends/backend.h"
#include "compiler/backends/llvm/lane_builder.h"

namespace pullback::compiler::llvm_backend {

/// Emits loads, stores and atomics.
///
/// An access first checks its indices against their axes, unless they are known to fit, and asks the monitor which
/// lanes may go on if any does not. Then it takes the cheapest form that the spread of its address allows. An address
/// that comes from data is tested at run time for being consecutive after all, as mesh and grid neighbours often are.
class MemoryEmitter {
 public:
  struct Address {
    llvm::Value* mask;  ///< The lanes that may touch memory.
    bool checked;       ///< Whether that can be fewer than are active.
    Lanes cell;
    /// For a varying cell: whether the lanes of `mask` are consecutive, and the cell that lane 0 would then have.
    llvm::Value* consecutive = nullptr;
    llvm::Value* first_cell = nullptr;
  };
  /// The addresses worked out so far in one block, by array, direction and indices.
  using Addresses = std::map<std::vector<int32_t>, Address>;

  MemoryEmitter(LaneBuilder& builder, const AnalysedTask& task, const Spreads& spreads, const Promises& promises,
                ValueMap<Lanes>& values);

  /// For groups that follow rows: how many lanes the last of each row has, if that is known.
  void set_tail_lanes(int count) { tail_lanes_ = count; }
  /// For groups that span rows: the position of lane 0 in the whole loop.
  void set_position(llvm::Value* position) { position_ = position; }

  /// Emits the access that starts `code`, together with those right after it that differ only in their component.
  /// Gives how many that was.
  size_t emit(std::span<const Instruction> code, llvm::Value* active, Addresses& known);
  /// Hands the sums of the reductions to the launch.
  void finish();

 private:
  using Group = std::span<const Instruction>;
  struct Reduction {
    llvm::AllocaInst* sum;
    llvm::AllocaInst* cell;
  };

  const Buffer& buffer_of(const Instruction& access) const;
  Sharing sharing_of(const Instruction& access) const;
  llvm::Value* pointer(const Instruction& access, llvm::Value* cell);

  Address resolve(const Instruction& access, llvm::Value* active);
  llvm::Value* needs_monitor(const Instruction& access, llvm::Value* active);
  llvm::Value* ask_monitor(const Instruction& access, llvm::Value* active);
  std::optional<Lanes> flat_cell_of(const Instruction& access);
  Lanes cell_of(const Instruction& access);
  void test_consecutive(Address& address);
  void prefetch(const Instruction& access, const Address& address);

  llvm::Value* load_uniform(const Instruction& load, const Address& address);
  llvm::Value* load_consecutive(const Instruction& access, llvm::Value* first_cell, llvm::Value* mask);
  llvm::Value* gather(const Instruction& load, const Address& address);
  void load(Group group, const Address& address);

  void write(Group group, const Address& address);
  void write_uniform(Group group, const Address& address);
  void write_consecutive(Group group, llvm::Value* first_cell, llvm::Value* mask);
  void write_each_lane(Group group, const Address& address);
  llvm::Value* write_element(const Instruction& access, llvm::Value* pointer, llvm::Value* value);
  llvm::Value* combine(const Instruction& atomic, llvm::Value* value, llvm::Value* old);
  llvm::Value* written_vector(const Instruction& access);
  bool needs_atomics(const Instruction& access) const;

  LaneBuilder& builder_;
  const AnalysedTask& task_;
  const Spreads& spreads_;
  const Promises& promises_;
  ValueMap<Lanes>& values_;
  int tail_lanes_ = 0;
  llvm::Value* position_ = nullptr;
  std::map<std::pair<int, bool>, llvm::Value*> bases_;
  std::map<int, Reduction> sums_;
  std::set<std::pair<Place, int32_t>> prefetched_;
  std::map<const Instruction*, llvm::AllocaInst*> outcomes_;  ///< Where each path leaves an access's result.
  llvm::AllocaInst* index_table_;
};

}  // namespace pullback::compiler::llvm_backend
