#pragma once

#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "compiler/analysis/stencils.h"
#include "compiler/backends/backend.h"
#include "compiler/backends/llvm/lane_builder.h"

namespace pullback::compiler::llvm_backend {

/// Up to this stride, going through every element in between and shuffling beats going lane by lane.
constexpr bool is_shuffled(Spread spread) { return spread.stride > 1 && spread.stride <= 4; }

/// Where the lanes of an access go.
struct Address {
  llvm::Value* mask;  ///< The lanes that may touch memory.
  /// Whether the monitor has yet to say which lanes those are. Null if it need not be asked, or has been.
  llvm::Value* unusual = nullptr;
  bool checked = false;  ///< Whether it has been, so that `mask` can have fewer lanes than are active.
  Lanes cell;
  /// For a varying cell: whether the active lanes are consecutive, and the cell that lane 0 would then have.
  llvm::Value* consecutive = nullptr;
  llvm::Value* first_cell = nullptr;
};

/// Works out addresses, and checks them.
///
/// A stencil's indices are tested against their axes, unless they are known to fit. If any does not, each access asks
/// the monitor which lanes may go on. An address that comes from data is also tested for being consecutive after all,
/// as mesh and grid neighbours often are.
class AddressEmitter {
 public:
  AddressEmitter(LaneBuilder& builder, const AnalysedTask& task, const Promises& promises,
                 const ValueMap<Lanes>& values);

  /// For groups that span rows: the position of lane 0 in the whole loop.
  void set_position(llvm::Value* position) { position_ = position; }
  const Stencils& stencils() const { return stencils_; }

  /// Before the task is emitted a second time.
  void forget();

  /// Before any check. The first access of the stencil must have been here already, or be this one.
  Address locate(const Access& access, llvm::Value* active);
  /// The same after the check, which accesses with the same indices share.
  const Address& resolve(const Access& access, llvm::Value* active);
  /// The same after asking the monitor whatever the indices.
  Address ask_monitor(const Access& access, Address located);

  /// After the last access of a `Pile`: has the monitor spill it when its time has come.
  void count_terms(const Access& last, llvm::Value* active);

  /// As `i32`, or as `i64` for a plane.
  llvm::Value* length(Length length, Type type = Type::I32);
  /// How many runs of `span` start and end within `length`. A first index fits if it is below that, without sign.
  llvm::Value* room(Length length, int64_t span);
  /// What the strides that are parameters put between two points of a stencil, as `i32`. Null if nothing.
  llvm::Value* rows_between(const Access& from, const Access& to);

  /// `cell` may be a vector, which gives a vector of pointers.
  llvm::Value* pointer(const Access& access, llvm::Value* cell, int64_t offset = 0);
  llvm::Align alignment(const Access& access) const { return llvm::Align(size_of(task_.type_of(access))); }
  void prefetch(const Access& access, const Address& address);

 private:
  llvm::Value* call_monitor(const char* symbol, llvm::Type* result, const Access& access, llvm::Value* mask);
  llvm::Value* needs_monitor(const Stencil& stencil, llvm::Value* active);
  std::optional<Lanes> flat_cell_of(const Access& access);
  void find_cell(const Access& access, Address& address);
  void test_consecutive(Address& address);

  LaneBuilder& builder_;
  const AnalysedTask& task_;
  const Promises& promises_;
  const ValueMap<Lanes>& values_;
  Stencils stencils_;
  llvm::Value* position_ = nullptr;
  std::map<const Stencil*, Address> located_;
  std::map<const Stencil::Point*, Address> resolved_;
  std::map<std::tuple<const llvm::Function*, Place, bool>, llvm::Value*> bases_;
  std::map<std::pair<const llvm::Function*, int>, llvm::Value*> lengths_;
  std::set<std::pair<Place, int32_t>> prefetched_;
  llvm::AllocaInst* index_table_;
};

}  // namespace pullback::compiler::llvm_backend
