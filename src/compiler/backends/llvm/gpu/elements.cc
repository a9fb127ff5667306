#include "compiler/backends/llvm/gpu/elements.h"

#include "compiler/analysis/piles.h"
#include "compiler/backends/llvm/arithmetic.h"
#include "compiler/backends/llvm/gpu/sums.h"
#include "compiler/backends/llvm/halves.h"
#include "compiler/ir/faults.h"

namespace pullback::compiler::llvm_backend {
namespace {

using Atomic = ThreadBuilder::Atomic;
using gpu::Store;
using Kind = ThreadBuilder::Kind;

std::optional<Atomic> native_atomic(Op combine, Type type) {
  if (size_of(type) < 4) return std::nullopt;
  if (is_float(type)) return combine == Op::Add ? std::optional(Atomic::FAdd) : std::nullopt;
  switch (combine) {
    case Op::Add: return Atomic::Add;
    case Op::Min: return is_signed(type) ? Atomic::Min : Atomic::UMin;
    case Op::Max: return is_signed(type) ? Atomic::Max : Atomic::UMax;
    case Op::And: return Atomic::And;
    case Op::Or: return Atomic::Or;
    case Op::Xor: return Atomic::Xor;
    default: return std::nullopt;
  }
}

}  // namespace

ElementEmitter::ElementEmitter(ThreadBuilder& builder, RecordEmitter& records, const AnalysedTask& task,
                               const Promises& promises, const ValueMap<Lanes>& values)
    : builder_(builder),
      records_(records),
      task_(task),
      promises_(promises),
      values_(values),
      plan_(task, promises),
      stencils_(task),
      lottery_(promises.variant.spills ? builder.slot_holding(builder.getInt32(0)) : nullptr) {
  builder.for_each(task.reductions.size(), [&](size_t i) {
    const int number = task.reductions[i];
    // A thread may add millions of terms, and a float would drift.
    llvm::Type* type =
        is_float(task.buffer_of(task.accesses.all()[number]).type) ? builder.getDoubleTy() : builder.getInt64Ty();
    reductions_.emplace(number,
                        Reduction{builder.slot_holding(LaneBuilder::zero(type)), builder.variable(builder.word(0))});
  });
}

void ElementEmitter::finish() {
  builder_.for_each(task_.reductions.size(), [&](size_t i) {
    const auto& [sum, key] = reductions_.at(task_.reductions[i]);
    leave_partial_sum(builder_, i, builder_.word(builder_.read(sum)), key.get(), sum->getAllocatedType()->isDoubleTy());
  });
  if (!task_.reductions.empty()) finish_reductions(builder_, task_.reductions.size());
}

llvm::Value* ElementEmitter::length(Length length) {
  return length.is_constant() ? builder_.getInt64(length.value)
                              : builder_.argument(Kind::Parameter, length.parameter).value;
}

llvm::SmallVector<Word> ElementEmitter::indices_of(const Access& access) {
  llvm::SmallVector<Word> indices;
  for (const Value index : access.instruction->indices()) indices.push_back(builder_.word(values_.at(index).value));
  return indices;
}

// Accesses with the same indices share this, and the first of them answers for an address outside the field.
const ElementEmitter::Location& ElementEmitter::locate(const Access& access) {
  const Stencil::Point& point = stencils_.point_of(access);
  if (const auto known = locations_.find(&point); known != locations_.end()) return known->second;
  const Buffer& buffer = task_.buffer_of(access);
  const auto narrow = [&](Length each) { return builder_.CreateTrunc(length(each), builder_.getInt32Ty()); };
  const auto index = [&](int axis) { return values_.at(access.instruction->operands[axis]).value; };
  // The sum may wrap, but not for an access that is admitted, since a plane has fewer than 2^31 cells.
  llvm::Value* cell = builder_.getInt32(0);
  llvm::Value* within = nullptr;
  for (int axis = 0; axis < buffer.layout.rank(); ++axis) {
    cell = builder_.CreateAdd(cell, builder_.CreateMul(index(axis), narrow(buffer.stride(axis))));
    const auto is_known = [&](const Access* each) { return (promises_.axes_in_range[each->number] >> axis & 1) != 0; };
    if (std::ranges::all_of(point.accesses, is_known)) continue;
    llvm::Value* fits = builder_.CreateICmpULT(index(axis), narrow(buffer.extent(axis)));
    within = within != nullptr ? builder_.CreateAnd(within, fits) : fits;
  }
  if (within == nullptr) return locations_.emplace(&point, Location{builder_.word(cell)}).first->second;

  llvm::AllocaInst* admitted = builder_.slot_holding(within);
  const bool answers =
      task_.signature.index_checks != IndexChecks::None && answers_for_indices(task_.task, *access.instruction);
  const auto look_closer = [&] {
    const auto outside = [&] {
      if (answers) records_.fail(gpu::Status::kBadIndex | access.number, indices_of(access));
    };
    if (!admits_strays() || buffer.layout.rank() == 1) return outside();
    // Each term is below 2^62, and the strides at least double, so this cannot wrap.
    Word exact = builder_.word(0);
    for (int axis = 0; axis < buffer.layout.rank(); ++axis)
      exact = exact + builder_.word(builder_.CreateSExt(index(axis), builder_.getInt64Ty())) *
                          builder_.word(length(buffer.stride(axis)));
    const auto stray = [&] {
      builder_.CreateStore(builder_.getTrue(), admitted);
      if (answers && !task_.task.is_reverse) records_.note_warning(builder_.word(access.number), indices_of(access));
      for (const Access* each : point.accesses) {
        if (!each->writes() && lists_strays(*each)) records_.note_stray(*each, exact, exact);
      }
    };
    builder_.branch(exact.below(builder_.word(length(buffer.cells()))), stray, outside);
  };
  builder_.when(builder_.CreateNot(within), look_closer, Odds::Rare);
  llvm::Value* may_go = builder_.read(admitted);
  const Word safe = builder_.word(builder_.CreateSelect(may_go, cell, builder_.getInt32(0)));
  return locations_.emplace(&point, Location{safe, within, may_go}).first->second;
}

bool ElementEmitter::lists_strays(const Access& access) const {
  return !task_.task.is_reverse && admits_strays() && task_.buffer_of(access).layout.rank() > 1;
}

// With the component last, all of them share one address register.
Word ElementEmitter::address_of(const Access& access, Word cell) {
  const Buffer& buffer = task_.buffer_of(access);
  const int bytes = size_of(task_.type_of(access));
  const Word first = builder_.argument(Kind::Array, access.place().array()) + cell * bytes;
  if (access.place().component == 0) return first;
  return first + builder_.word(length(buffer.plane())) * (int64_t{access.place().component} * bytes);
}

llvm::Value* ElementEmitter::emit(const Access& access) {
  const Location& location = locate(access);
  const Type type = working_type(task_.type_of(access));
  if (!access.writes())
    return builder_.from_memory(widen(builder_, load(access, location), task_.type_of(access)), type);
  llvm::AllocaInst* old = nullptr;
  if (!access.instruction->results.empty()) old = builder_.slot_holding(LaneBuilder::zero(builder_.memory_type(type)));
  const auto code = [&] {
    llvm::Value* found = write(access, location);
    if (old != nullptr) builder_.CreateStore(found, old);
  };
  location.admitted != nullptr ? builder_.when(location.admitted, code) : code();
  return old != nullptr ? builder_.from_memory(builder_.read(old), type) : nullptr;
}

// Even an empty array has memory behind its first cell, so a refused load needs no branch.
llvm::Value* ElementEmitter::load(const Access& access, const Location& location) {
  llvm::Type* type = builder_.memory_type(task_.type_of(access));
  llvm::LoadInst* value = builder_.load(type, address_of(access, location.cell));
  // That lets it go through the cache for data that the kernel does not write.
  if (!task_.accesses.is_written(access.place()))
    value->setMetadata(llvm::LLVMContext::MD_invariant_load, llvm::MDNode::get(builder_.getContext(), {}));
  return location.admitted != nullptr ? builder_.CreateSelect(location.admitted, value, LaneBuilder::zero(type))
                                      : value;
}

llvm::Value* ElementEmitter::write(const Access& access, const Location& location) {
  const Buffer& buffer = task_.buffer_of(access);
  const Place place = access.place();
  const Type type = task_.type_of(access);
  const Word address = address_of(access, location.cell);
  llvm::Value* value = builder_.to_memory(values_.at(access.instruction->operands.back()).value, type);
  if (location.within_axes != nullptr && lists_strays(access)) {
    const auto list = [&] { records_.note_stray(access, location.cell, builder_.load_fresh(address, size_of(type))); };
    builder_.when(builder_.CreateNot(location.within_axes), list, Odds::Rare);
  }
  if (!promises_.unwatched && place.plane == Plane::Primal && !buffer.is_local) {
    builder_.when(builder_.room_in(Store::WatchLog, place.buffer).is_not(0),
                  [&] { records_.log_cell(Store::WatchLog, place.buffer, address, type); });
  }

  // What is put off is not written at all if the launch runs out of room.
  if (const auto reduction = reductions_.find(access.number); reduction != reductions_.end()) {
    const auto& [sum, key] = reduction->second;
    llvm::Value* term =
        is_float(type) ? builder_.CreateFPExt(value, builder_.getDoubleTy()) : builder_.word(value).value;
    builder_.CreateStore(builder_.add(builder_.read(sum), term), sum);
    key.set(key_of_element(address, type));
    return nullptr;
  }
  const auto at_once = [&]() -> llvm::Value* {
    if (promises_.variant.undoable) records_.log_cell(Store::UndoLog, 0, address, type);
    if (access.instruction->op == Op::Atomic) return update(access, address, value);
    builder_.store(address, narrow(builder_, value, type));
    return nullptr;
  };
  if (plan_.spilt[access.number]) {
    at_once();
    builder_.when(is_time_to_spill(), [&] { spill(builder_, address); }, Odds::Rare);
    return nullptr;
  }
  if (!plan_.is_put_off(access)) return at_once();
  const Word key = key_of_element(address, type);
  llvm::Value* is_done = promises_.variant.concurrency == Concurrency::Exact ? list_term(builder_, records_, key, value)
                                                                             : add_widened(builder_, key, value);
  builder_.when(builder_.CreateNot(is_done), [&] { at_once(); }, Odds::Rare);
  return nullptr;
}

// A linear congruential generator, into which each iteration stirs its number.
llvm::Value* ElementEmitter::is_time_to_spill() {
  llvm::Value* iteration = builder_.from_word(records_.iteration(), builder_.getInt32Ty());
  llvm::Value* state = builder_.CreateAdd(builder_.read(lottery_), iteration);
  state = builder_.CreateAdd(builder_.CreateMul(state, builder_.getInt32(0x9E3779B5)), builder_.getInt32(0x7F4A7C15));
  builder_.CreateStore(state, lottery_);
  return builder_.CreateICmpULT(state, builder_.getInt32(UINT32_MAX / Pile::kTermsPerSpill));
}

// On values as they are in memory, where a `Bool` is a byte, except that an `F16` is widened.
llvm::Value* ElementEmitter::combine(const Access& atomic, llvm::Value* value, llvm::Value* old) {
  const Type type = working_type(task_.type_of(atomic));
  return emit_arithmetic(builder_, atomic.instruction->combine, type == Type::Bool ? Type::U8 : type, value, old);
}

llvm::Value* ElementEmitter::update(const Access& atomic, Word address, llvm::Value* value) {
  const Type type = task_.type_of(atomic);
  const bool is_owned = task_.sharing[atomic.number] == Sharing::Owned;
  const bool is_alone = promises_.variant.concurrency == Concurrency::Exclusive;
  if (is_alone || (is_owned && (!admits_strays() || !plan_.strays_reach[atomic.place().array()]))) {
    llvm::Value* old = widen(builder_, builder_.load(builder_.memory_type(type), address), type);
    builder_.store(address, narrow(builder_, combine(atomic, value, old), type));
    return old;
  }
  // Only a stray can meet an owned element. That is no reason to flush subnormal numbers, as the hardware's addition
  // does.
  const std::optional<Atomic> native = native_atomic(atomic.instruction->combine, type);
  if (native && (!is_owned || type != Type::F32)) return builder_.atomic(*native, address, value);
  return update_by_exchange(atomic, address, value);
}

llvm::Value* ElementEmitter::update_by_exchange(const Access& atomic, Word address, llvm::Value* value) {
  const Type type = task_.type_of(atomic);
  const int bytes = size_of(type);
  llvm::Type* bits = builder_.getIntNTy(8 * bytes);
  llvm::AllocaInst* seen = builder_.slot_holding(builder_.from_word(builder_.load_fresh(address, bytes), bits));
  llvm::AllocaInst* pending = builder_.slot_holding(builder_.getTrue());
  const auto old = [&] {
    return widen(builder_, builder_.CreateBitCast(builder_.read(seen), builder_.memory_type(type)), type);
  };
  const auto attempt = [&] {
    llvm::Value* expected = builder_.read(seen);
    llvm::Value* wanted = builder_.CreateBitCast(narrow(builder_, combine(atomic, value, old()), type), bits);
    // Most updates of a minimum change nothing.
    builder_.when(builder_.CreateICmpNE(wanted, expected),
                  [&] { builder_.CreateStore(builder_.exchange_if(address, expected, wanted), seen); });
    builder_.CreateStore(builder_.CreateICmpNE(builder_.read(seen), expected), pending);
  };
  builder_.repeat_while([&] { return builder_.read(pending); }, attempt);
  return old();
}

}  // namespace pullback::compiler::llvm_backend
