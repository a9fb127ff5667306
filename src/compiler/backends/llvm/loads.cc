#include "compiler/backends/llvm/loads.h"

#include <llvm/Analysis/VectorUtils.h>

#include <algorithm>
#include <bit>

#include "compiler/backends/llvm/halves.h"

namespace pullback::compiler::llvm_backend {
namespace {

// What each lane loads at once from a row of neighbouring cells.
constexpr int kRowBytes = 16;

bool is_gathered(Spread spread) { return !spread.is_uniform() && spread.stride != 1 && !is_shuffled(spread); }

}  // namespace

void LoadEmitter::emit(const Access& load, llvm::Value* active) {
  if (is_done(load)) return;
  const Stencils& stencils = addresses_.stencils();
  Loads loads = {&load};
  if (stencils.of(load).movable) {
    loads =
        is_gathered(addresses_.locate(load, active).cell.spread) ? row_around(load) : stencils.point_of(load).accesses;
  }
  // They have the same spread, but for those whose indices hide it, as `i + j - j` does.
  const Spread spread = spreads_.of(load.instruction->result());
  std::erase_if(loads, [&](const Access* other) { return spreads_.of(other->instruction->result()) != spread; });

  const Type type = task_.type_of(load);
  const bool is_row = &stencils.point_of(*loads.front()) != &stencils.point_of(*loads.back());
  const Address address = is_row ? addresses_.locate(load, active) : addresses_.resolve(load, active);
  llvm::Type* held = builder_.memory_type(type);
  if (!address.cell.spread.is_uniform()) held = builder_.vector_of(held);
  for (const Access* member : loads) outcomes_[member] = builder_.slot_holding(LaneBuilder::zero(held));
  if (is_row) {
    emit_row(loads, active);
  } else {
    emit_point(loads, address);
  }
  for (const Access* member : loads) {
    llvm::Value* value = builder_.read(outcomes_.at(member));
    if (spread.is_varying() && !held->isVectorTy()) value = builder_.splat(value);
    if (!spread.is_varying() && held->isVectorTy()) {
      value = builder_.CreateExtractElement(value, builder_.lowest_lane(builder_.to_bits(active)));
    }
    values_[member->instruction->result()] = {builder_.from_memory(widen(builder_, value, type), type), spread};
  }
}

// The loads still to be made from the few cells around that of `load`, in the order of their cells.
LoadEmitter::Loads LoadEmitter::row_around(const Access& load) const {
  const Stencils& stencils = addresses_.stencils();
  const Buffer& buffer = task_.buffer_of(load);
  const int64_t width = std::min(kRowBytes / size_of(task_.type_of(load)), 4);
  if (buffer.cells().is_constant() && buffer.cells().value < width) return stencils.point_of(load).accesses;
  const auto offset = [&](const Access* access) { return int64_t{stencils.point_of(*access).offset}; };
  Loads row;
  for (const Stencil::Point& point : stencils.of(load).points) {
    if (point.steps != stencils.point_of(load).steps) continue;
    for (const Access* other : point.accesses) {
      if (!is_done(*other) && std::abs(offset(other) - offset(&load)) < width) row.push_back(other);
    }
  }
  std::ranges::sort(row, {}, [&](const Access* access) { return std::pair(offset(access), access->number); });
  const int64_t end = offset(row.front()) + width;
  std::erase_if(row, [&](const Access* other) { return offset(other) >= end; });
  return row;
}

void LoadEmitter::emit_point(const Loads& loads, const Address& address) {
  const auto each = [&](auto read) {
    return [&, read] {
      for (const Access* load : loads) give(*load, read(*load));
    };
  };
  const auto gathered = each([&](const Access& load) { return gather(load, address); });
  const auto from = [&](llvm::Value* cell) {
    return each([&, cell](const Access& load) { return load_consecutive(load, cell, address.mask); });
  };
  const Length cells = task_.buffer_of(*loads.front()).cells();
  const Spread spread = address.cell.spread;
  for (const Access* load : loads) addresses_.prefetch(*load, address);

  if (spread.is_uniform()) {
    each([&](const Access& load) { return load_uniform(load, address); })();
  } else if (spread.is_varying()) {
    builder_.branch(address.consecutive, from(address.first_cell), gathered);
  } else if (spread.stride == 1) {
    from(address.cell.value)();
  } else if (const int64_t span = int64_t{spread.stride} * builder_.lanes();
             is_shuffled(spread) && (!cells.is_constant() || span <= cells.value)) {
    llvm::Value* overhangs = builder_.CreateICmpUGE(address.cell.value, addresses_.room(cells, span));
    builder_.branch(overhangs, gathered, each([&](const Access& load) { return load_strided(load, address); }),
                    Odds::Rare);
  } else {
    gathered();
  }
}

void LoadEmitter::emit_row(const Loads& row, llvm::Value* active) {
  const Stencils& stencils = addresses_.stencils();
  const Address start = addresses_.locate(*row.front(), active);
  const auto length =
      static_cast<unsigned>(stencils.point_of(*row.back()).offset - stencils.point_of(*row.front()).offset + 1);
  const int width = static_cast<int>(std::bit_ceil(length));

  const auto careful = [&] {
    Address address{};
    const Stencil::Point* point = nullptr;
    for (const Access* load : row) {
      if (std::exchange(point, &stencils.point_of(*load)) != &stencils.point_of(*load)) {
        address = addresses_.locate(*load, active);
        if (address.unusual != nullptr) address = addresses_.ask_monitor(*load, address);
      }
      give(*load, gather(*load, address));
    }
  };
  const auto plain = [&] {
    for (const Access* load : row)
      give(*load, load_consecutive(*load, addresses_.locate(*load, active).first_cell, active));
  };
  const auto usual = [&] {
    if (start.consecutive == nullptr) return transpose_row(row, start, width);
    builder_.branch(start.consecutive, plain, [&] { transpose_row(row, start, width); });
  };

  llvm::Value* unusual = start.unusual;
  if (std::cmp_greater(width, length)) {
    llvm::Value* starts = addresses_.room(task_.buffer_of(*row.front()).cells(), width);
    llvm::Value* overhangs = builder_.CreateICmpUGE(builder_.widen(start.cell), builder_.splat(starts));
    overhangs = builder_.any(builder_.CreateAnd(builder_.from_flags(overhangs), active));
    unusual = unusual != nullptr ? builder_.CreateOr(unusual, overhangs) : overhangs;
  }
  if (unusual == nullptr) return usual();
  builder_.branch(unusual, careful, usual, Odds::Rare);
}

// A gather takes about as long as a load for each lane, and such a load can bring the lane's whole row.
void LoadEmitter::transpose_row(const Loads& row, const Address& start, int width) {
  const Stencils& stencils = addresses_.stencils();
  llvm::AllocaInst* table = builder_.slot_holding(builder_.or_zero(start.mask, builder_.widen(start.cell)));
  std::vector<llvm::Value*> cells;
  cells.reserve(builder_.lanes());
  for (int lane = 0; lane < builder_.lanes(); ++lane) {
    // Volatile, since extracting the lanes from the register is slower.
    cells.push_back(builder_.CreateLoad(builder_.getInt32Ty(),
                                        builder_.CreateConstGEP1_64(builder_.getInt32Ty(), table, lane), true));
  }
  llvm::Type* piece = llvm::FixedVectorType::get(builder_.memory_type(task_.type_of(*row.front())), width);
  std::map<int32_t, llvm::Value*> by_component;
  for (const Access* load : row) {
    llvm::Value*& all = by_component[load->place().component];
    if (all == nullptr) {
      std::vector<llvm::Value*> pieces;
      pieces.reserve(cells.size());
      for (llvm::Value* cell : cells) {
        pieces.push_back(
            builder_.CreateAlignedLoad(piece, addresses_.pointer(*load, cell), addresses_.alignment(*load)));
      }
      all = llvm::concatenateVectors(builder_, pieces);
    }
    const int32_t column = stencils.point_of(*load).offset - stencils.point_of(*row.front()).offset;
    give(*load, builder_.CreateShuffleVector(all, llvm::createStrideMask(column, width, builder_.lanes())));
  }
}

llvm::Value* LoadEmitter::load_uniform(const Access& load, const Address& address) {
  const Buffer& buffer = task_.buffer_of(load);
  llvm::Type* type = builder_.memory_type(task_.type_of(load));
  const auto read = [&](llvm::Value* cell) { return builder_.CreateLoad(type, addresses_.pointer(load, cell)); };
  if (!address.checked && llvm::isa<llvm::Constant>(address.cell.value) && !task_.accesses.is_written(load.place())) {
    return builder_.at_entry([&] { return read(address.cell.value); });
  }
  if (!address.checked) return read(address.cell.value);
  llvm::Value* admitted = builder_.any(address.mask);
  if (!buffer.cells().is_constant() || buffer.cells().value == 0) {
    // There may be no cell to read in place of a refused one.
    llvm::AllocaInst* value = builder_.slot_holding(LaneBuilder::zero(type));
    builder_.branch(admitted, [&] { builder_.CreateStore(read(address.cell.value), value); });
    return builder_.read(value);
  }
  llvm::Value* cell = builder_.CreateSelect(admitted, address.cell.value, builder_.getInt32(0));
  return builder_.CreateSelect(admitted, read(cell), LaneBuilder::zero(type));
}

llvm::Value* LoadEmitter::load_consecutive(const Access& load, llvm::Value* first_cell, llvm::Value* mask) {
  return builder_.load_lanes(builder_.memory_type(task_.type_of(load)), addresses_.pointer(load, first_cell), mask);
}

llvm::Value* LoadEmitter::load_strided(const Access& load, const Address& address) {
  const int stride = address.cell.spread.stride;
  llvm::Type* wide = llvm::FixedVectorType::get(builder_.memory_type(task_.type_of(load)), stride * builder_.lanes());
  llvm::Value* all =
      builder_.CreateAlignedLoad(wide, addresses_.pointer(load, address.cell.value), addresses_.alignment(load));
  llvm::Value* picked = builder_.CreateShuffleVector(all, llvm::createStrideMask(0, stride, builder_.lanes()));
  return address.checked ? builder_.or_zero(address.mask, picked) : picked;
}

llvm::Value* LoadEmitter::gather(const Access& load, const Address& address) {
  llvm::Type* type = builder_.vector_of(builder_.memory_type(task_.type_of(load)));
  return builder_.CreateMaskedGather(type, addresses_.pointer(load, builder_.widen(address.cell)),
                                     addresses_.alignment(load), builder_.to_flags(address.mask),
                                     LaneBuilder::zero(type));
}

}  // namespace pullback::compiler::llvm_backend
