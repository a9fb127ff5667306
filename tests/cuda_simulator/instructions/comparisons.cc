#include "instructions/rounding.h"

namespace pullback::simulator {
namespace {

// A comparison is the set of outcomes for which it holds.
enum Outcome : uint8_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <class T>
void compare(const Instruction& instruction, Warp& warp, Mask lanes) {
  const Lanes& first = warp.input(instruction.slots[1]);
  const Lanes& second = warp.input(instruction.slots[2]);
  Mask value = 0;
  for_each_lane(lanes, [&](int lane) {
    const T a = from_bits<T>(first[lane]);
    const T b = from_bits<T>(second[lane]);
    const int outcome = 3 - 3 * int{a < b} - 2 * int{a == b} - int{a > b};  // The number of its bit, with no branch.
    value |= static_cast<Mask>(instruction.mode >> outcome & 1) << lane;
  });
  warp.set_predicate(instruction.slots[0], value, lanes);
}

uint8_t take_comparison(Statement& s, Type type) {
  if (is_in(type, kBits)) return s.take_one({"eq", "ne"}) == 0 ? kEqual : kLess | kGreater;
  // Each list is in the order of the outcomes that its entries stand for.
  if (is_in(type, kUnsigned)) {
    if (const int index = s.take_any({"lo", "eq", "ls", "hi", "ne", "hs"}); index >= 0) return index + 1;
  }
  if (is_in(type, kIntegers)) return s.take_one({"lt", "eq", "le", "gt", "ne", "ge"}) + 1;
  return s.take_one({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"}) + 1;
}

enum Combination : uint8_t { kAnd, kOr, kXor };

// Sets p from the comparison and q from its opposite, each combined with a third predicate.
void combine(const Instruction& instruction, Warp& warp, Mask lanes) {
  const Mask holds = warp.predicate(instruction.slots[2]);
  const Mask other = warp.predicate(instruction.slots[3]);
  const auto combined = [&](Mask value) {
    return instruction.mode == kAnd ? value & other : instruction.mode == kOr ? value | other : value ^ other;
  };
  warp.set_predicate(instruction.slots[0], combined(holds), lanes);
  if (instruction.slots[1].bank != Slot::None) warp.set_predicate(instruction.slots[1], combined(~holds), lanes);
}

void decode_setp(Statement& s) {
  const Type type = s.take_type(kValues | F16);
  const bool is_float = is_in(type, kFloats | F16);
  const uint8_t outcomes = take_comparison(s, type);
  const int combination = s.take_any({"and", "or", "xor"});
  const bool flush = is_in(type, F16 | F32) && s.take("ftz");
  const Slot p = s.output(Pred);
  const Slot q = s.second_output();
  const Slot a = is_float ? float_input(s, type, flush) : s.input(type);
  const Slot b = is_float ? float_input(s, type, flush) : s.input(type);
  const auto make = []<class T>(T) -> Handler { return compare<T>; };
  const bool plain = combination < 0 && q.bank == Slot::None;
  const Slot holds = plain ? p : s.temporary(Pred);
  s.emit(is_float ? for_float(type, make) : for_integer(type, make), {holds, a, b}).mode = outcomes;
  if (plain) return;
  s.emit(combine, {p, q, holds, combination < 0 ? kTrue : s.condition()}).mode = combination < 0 ? 0 : combination;
}

void decode_testp(Statement& s) {
  const int test = s.take_one({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  const Type type = s.take_type(kFloats);
  const Handler run = for_float(type, [&]<class T>(T) {
    const std::array handlers = {unary<T>([](T a) { return std::isfinite(a); }),
                                 unary<T>([](T a) { return std::isinf(a); }),
                                 unary<T>([](T a) { return !std::isnan(a); }),
                                 unary<T>([](T a) { return std::isnan(a); }),
                                 unary<T>([](T a) { return std::isnormal(a) || a == 0; }),
                                 unary<T>([](T a) { return std::fpclassify(a) == FP_SUBNORMAL; })};
    return handlers[test];
  });
  s.emit(run, {s.output(Pred), s.input(type)});
}

void select(const Instruction& instruction, Warp& warp, Mask lanes) {
  Lanes& output = warp.output(instruction.slots[0]);
  const std::array choices = {warp.input(instruction.slots[2]).data(), warp.input(instruction.slots[1]).data()};
  const Mask holds = warp.predicate(instruction.slots[3]);
  for_each_lane(lanes, [&](int lane) { output[lane] = choices[holds >> lane & 1][lane]; });
}

void decode_selp(Statement& s) {
  const Type type = s.take_type(kValues);
  s.emit(select, {s.output(type), s.input(type), s.input(type), s.input(Pred)});
}

}  // namespace

void add_comparison_decoders(Decoders& decoders) {
  decoders.insert({{"setp", decode_setp}, {"testp", decode_testp}, {"selp", decode_selp}});
}

}  // namespace pullback::simulator
