// Loads, stores and atomics. The first slot holds the address. One host thread runs the device, so every access is seen
// at once by all threads, and orderings, scopes and cache hints change nothing.
#include <algorithm>
#include <cstring>
#include <functional>

#include "instructions/rounding.h"
#include "machine/access.h"

namespace pullback::simulator {
namespace {

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

// `mode` is the length of the vector.
template <class T>
void load(const Instruction& instruction, Warp& warp, Mask lanes) {
  const int count = instruction.mode;
  const uint64_t offset = instruction.offset;
  Access access(warp, instruction.space, Access::Read, sizeof(T) * count);
  const Lanes& addresses = warp.input(instruction.slots[0]);
  Lanes& first = warp.output(instruction.slots[1]);
  for_each_lane(lanes, [&](int lane) {
    const std::byte* const from = access.at(lane, addresses[lane] + offset);
    first[lane] = to_bits(read<T>(from));
    for (int index = 1; index < count; ++index) {
      warp.output(instruction.slots[index + 1])[lane] = to_bits(read<T>(from + sizeof(T) * index));
    }
  });
}

// For a kernel's parameter by name, which is the same for all lanes.
template <class T>
void load_uniform(const Instruction& instruction, Warp& warp, Mask lanes) {
  Access access(warp, instruction.space, Access::Read, sizeof(T) * instruction.mode);
  const std::byte* const from = access.at(std::countr_zero(lanes), instruction.offset);
  for (int index = 0; index < instruction.mode; ++index) {
    const uint64_t value = to_bits(read<T>(from + sizeof(T) * index));
    Lanes& output = warp.output(instruction.slots[index + 1]);
    if (lanes == kAllLanes) {
      output.fill(value);
    } else {
      for_each_lane(lanes, [&](int lane) { output[lane] = value; });
    }
  }
}

// Starts at a lane that varies, so that no lane always has the last word on a cell.
template <class Visit>
void for_each_lane_rotated(Warp& warp, Mask lanes, const Visit& visit) {
  for_each_lane(std::rotr(lanes, warp.first_lane), [&](int lane) { visit((lane + warp.first_lane) % kWarpSize); });
}

template <class T>
void store(const Instruction& instruction, Warp& warp, Mask lanes) {
  const int count = instruction.mode;
  Access access(warp, instruction.space, Access::Write, sizeof(T) * count);
  const Lanes& addresses = warp.input(instruction.slots[0]);
  for_each_lane_rotated(warp, lanes, [&](int lane) {
    std::byte* const to = access.at(lane, addresses[lane] + instruction.offset);
    for (int index = 0; index < count; ++index) {
      const T value = from_bits<T>(warp.input(instruction.slots[index + 1])[lane]);
      std::memcpy(to + sizeof(T) * index, &value, sizeof(T));
    }
  });
}

// The slots are the address, the result and two operands. Under the planted fault, a fifth holds an earlier load.
template <class T, class Function>
void atomic(const Instruction& instruction, Warp& warp, Mask lanes) {
  Access access(warp, instruction.space, Access::Atomic, sizeof(T));
  for_each_lane_rotated(warp, lanes, [&](int lane) {
    const auto operand = [&](int index) { return from_bits<T>(warp.input(instruction.slots[index])[lane]); };
    std::byte* const cell = access.at(lane, warp.input(instruction.slots[0])[lane] + instruction.offset);
    const T old = instruction.slots[4].bank == Slot::None ? read<T>(cell) : operand(4);
    T value = Function{}(old, operand(2), operand(3));
    if constexpr (std::is_same_v<T, float>) {
      if (access.found() == Space::Global) value = flushed(Function{}(flushed(old), flushed(operand(2)), 0.0F));
    }
    std::memcpy(cell, &value, sizeof(T));
    warp.output(instruction.slots[1])[lane] = to_bits(old);
  });
}

template <class Function>
Handler integer_atomic(Type type, Function /*function*/) {
  return for_word(type, []<class T>(T) -> Handler { return atomic<T, Function>; });
}

struct FloatSum {
  template <class T>
  T operator()(T old, T b, T /*unused*/) const {
    return canonical(old + b);
  }
};

Space take_space(Statement& s) {
  return static_cast<Space>(s.take_any({"global", "const", "shared", "local", "param"}) + 1);
}

// The parameters of a call live in local memory, and only a kernel's own have a space to themselves.
Space resolve(Statement& s, Space space, const Statement::Address& address) {
  if (space == Space::Parameter && (address.space == Space::Local || !s.scope().function.is_kernel)) {
    space = Space::Local;
  }
  if (address.space && space != Space::Generic && space != address.space) s.fail("the variable is in another space");
  return address.space.value_or(space);
}

Instruction& emit_access(Statement& s, Handler run, Space space, const Statement::Address& address,
                         const std::array<Slot, 4>& values, int count = 1) {
  Instruction& instruction = s.emit(run, {address.base, values[0], values[1], values[2], values[3]});
  instruction.offset = address.offset;
  instruction.space = resolve(s, space, address);
  instruction.mode = count;
  const Space used = instruction.space;
  if (used == Space::Generic || used == Space::Global || used == Space::Shared) instruction.flow = Flow::Access;
  return instruction;
}

struct Shape {
  Type type;
  int count;
};

Shape take_shape(Statement& s) {
  const int count = 1 << (s.take_any({"v2", "v4"}) + 1);
  const Type type = s.take_type(kValues | kBytes);
  if (size_of(type) * count > 16) s.fail("a vector has at most 128 bits");
  return {type, count};
}

std::array<Slot, 4> read_vector(Statement& s, Shape shape, Slot (Statement::*read_one)(Type, bool)) {
  std::array<Slot, 4> values{};
  const bool braces = s.open("{");
  if (shape.count > 1 && !braces) s.fail("expected a vector");
  for (int index = 0; index < shape.count; ++index) values[index] = (s.*read_one)(shape.type, true);
  if (braces) s.close("}");
  return values;
}

void take_ordering(Statement& s, std::string_view strong) {
  if (s.take_any({"weak", "volatile", "relaxed", strong}) >= 2) s.take_one({"gpu", "cta", "sys"});
}

Handler load_handler(Type type) {
  return for_integer_or_byte(type, []<class T>(T) -> Handler { return load<T>; });
}

void decode_ld(Statement& s) {
  take_ordering(s, "acquire");
  const Space space = take_space(s);
  if (space == Space::Global) s.take("nc");
  s.take_any({"ca", "cg", "cs", "lu", "cv"});
  const Shape shape = take_shape(s);
  const std::array<Slot, 4> values = read_vector(s, shape, &Statement::output);
  const Statement::Address address = s.address();
  const Handler run = address.space == Space::Parameter
                          ? for_integer_or_byte(shape.type, []<class T>(T) -> Handler { return load_uniform<T>; })
                          : load_handler(shape.type);
  emit_access(s, run, space, address, values, shape.count);
}

void decode_st(Statement& s) {
  take_ordering(s, "release");
  const Space space = take_space(s);
  s.take_any({"wb", "cg", "cs", "wt"});
  const Shape shape = take_shape(s);
  const Statement::Address address = s.address();
  const Handler run =
      for_integer_or_byte(shape.type, []<class T>(T) -> Handler { return store<std::make_unsigned_t<T>>; });
  const Space used = emit_access(s, run, space, address, read_vector(s, shape, &Statement::input), shape.count).space;
  if (used == Space::Constant || used == Space::Parameter) s.fail("this space cannot be written");
}

struct Update {
  Type type;
  Handler run;
  bool compares = false;
};

Update take_update(Statement& s) {
  const auto integer = [&](Types types, auto function) {
    const Type type = s.take_type(types);
    return Update{type, integer_atomic(type, function)};
  };
  if (s.take("add")) {
    if (!s.has_type(kFloats)) return integer(U32 | S32 | U64, [](auto a, auto b, auto) { return to_bits(a) + b; });
    const Type type = s.take_type(kFloats);
    return {type, type == F32 ? atomic<float, FloatSum> : atomic<double, FloatSum>};
  }
  if (s.take("min")) return integer(U32 | S32 | U64 | S64, [](auto a, auto b, auto) { return std::min(a, b); });
  if (s.take("max")) return integer(U32 | S32 | U64 | S64, [](auto a, auto b, auto) { return std::max(a, b); });
  if (s.take("and")) return integer(B32 | B64, [](auto a, auto b, auto) { return a & b; });
  if (s.take("or")) return integer(B32 | B64, [](auto a, auto b, auto) { return a | b; });
  if (s.take("xor")) return integer(B32 | B64, [](auto a, auto b, auto) { return a ^ b; });
  if (s.take("inc")) return integer(U32, [](auto a, auto b, auto) { return a >= b ? 0 : a + 1; });
  if (s.take("dec")) return integer(U32, [](auto a, auto b, auto) { return a == 0 || a > b ? b : a - 1; });
  if (s.opcode() == "red") s.fail("unknown reduction");
  if (s.take_one({"exch", "cas"}) == 0) return integer(B32 | B64, [](auto, auto b, auto) { return b; });
  Update update = integer(B32 | B64, [](auto a, auto b, auto c) { return a == b ? c : a; });
  update.compares = true;
  return update;
}

void decode_atom(Statement& s) {
  s.take_any({"relaxed", "acquire", "release", "acq_rel"});
  s.take_any({"gpu", "cta", "sys"});
  const Space space = s.take("global") ? Space::Global : s.take("shared") ? Space::Shared : Space::Generic;
  const Update update = take_update(s);
  const Slot d = s.opcode() == "red" ? s.temporary() : s.output(update.type);
  const Statement::Address address = s.address();
  const Slot b = s.input(update.type);
  const Slot c = update.compares ? s.input(update.type) : b;
  Slot stale;
  if (s.has_fault(PlantedFault::Atomics)) {
    stale = s.temporary();
    emit_access(s, load_handler(update.type), space, address, {stale});
  }
  emit_access(s, update.run, space, address, {d, b, c, stale});
}

void decode_cvta(Statement& s) {
  const bool from_generic = s.take("to");
  const Space space = take_space(s);
  if (space == Space::Generic) s.fail("cvta needs a space");
  const Type type = s.take_type(U64);
  const Slot d = s.output(type);
  const std::optional<Statement::Address> variable = from_generic ? std::nullopt : s.variable();
  const Statement::Address address = variable ? *variable : Statement::Address{s.input(type)};
  const uint64_t base = generic_base(resolve(s, space, address));
  s.emit(add_bits(), {d, address.base, s.constant(from_generic ? 0 - base : base + address.offset)});
}

void decode_isspacep(Statement& s) {
  const Space space = std::array{Space::Global, Space::Shared, Space::Local}[s.take_one({"global", "shared", "local"})];
  s.emit(lanewise<uint64_t, Space>([](uint64_t address, Space asked) { return space_of_generic(address) == asked; }),
         {s.output(Pred), s.input(U64), s.constant(static_cast<uint64_t>(space))});
}

// All that is left of a fence is a chance for other threads to run.
void emit_pause(Statement& s) {
  s.emit([](const Instruction&, Warp&, Mask) {}, {}).flow = Flow::Access;
}

void decode_membar(Statement& s) {
  s.take_one({"gl", "cta", "sys"});
  emit_pause(s);
}

void decode_fence(Statement& s) {
  s.take_any({"sc", "acq_rel"});
  s.take_one({"gpu", "cta", "sys"});
  emit_pause(s);
}

void decode_nanosleep(Statement& s) {
  s.input(s.take_type(U32));
  emit_pause(s);
}

}  // namespace

void add_memory_decoders(Decoders& decoders) {
  decoders.insert({{"ld", decode_ld},
                   {"ldu", decode_ld},
                   {"st", decode_st},
                   {"atom", decode_atom},
                   {"red", decode_atom},
                   {"cvta", decode_cvta},
                   {"isspacep", decode_isspacep},
                   {"membar", decode_membar},
                   {"fence", decode_fence},
                   {"nanosleep", decode_nanosleep}});
}

}  // namespace pullback::simulator
