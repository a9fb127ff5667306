// mov, from registers, special registers and the addresses of variables.
#include <algorithm>

#include "instructions/lanes.h"
#include "ptx/statement.h"

namespace pullback::simulator {
namespace {

template <class Function>
void read_special(const Instruction& instruction, Warp& warp, Mask lanes) {
  Lanes& output = warp.output(instruction.slots[0]);
  for_each_lane(lanes, [&](int lane) { output[lane] = Function{}(warp, lane, instruction.mode); });
}

template <class Function>
constexpr Handler special(Function /*function*/) {
  return read_special<Function>;
}

uint32_t thread_index(const Warp& warp, int lane, int axis) {
  const Dimensions& block = warp.launch->block;
  const uint32_t thread = warp.first_thread + lane;
  if (axis == 0) return thread < block[0] ? thread : thread % block[0];
  return axis == 1 ? thread / block[0] % block[1] : thread / block[0] / block[1];
}

struct Special {
  std::string_view name;  // One that ends in a dot takes an axis.
  Handler run;
};

constexpr std::array<Special, 12> kSpecials = {{
    {"%tid.", special([](const Warp& warp, int lane, int axis) { return thread_index(warp, lane, axis); })},
    {"%ntid.", special([](const Warp& warp, int, int axis) { return warp.launch->block[axis]; })},
    {"%ctaid.", special([](const Warp& warp, int, int axis) { return warp.block->index[axis]; })},
    {"%nctaid.", special([](const Warp& warp, int, int axis) { return warp.launch->grid[axis]; })},
    {"%laneid", special([](const Warp&, int lane, int) { return lane; })},
    {"%warpid", special([](const Warp& warp, int, int) { return warp.first_thread / kWarpSize; })},
    {"%lanemask_eq", special([](const Warp&, int lane, int) { return lane_bit(lane); })},
    {"%lanemask_lt", special([](const Warp&, int lane, int) { return lane_bit(lane) - 1; })},
    {"%lanemask_le", special([](const Warp&, int lane, int) { return lane_bit(lane) * 2 - 1; })},
    {"%lanemask_gt", special([](const Warp&, int lane, int) { return ~(lane_bit(lane) * 2 - 1); })},
    {"%lanemask_ge", special([](const Warp&, int lane, int) { return ~(lane_bit(lane) - 1); })},
    {"WARP_SZ", special([](const Warp&, int, int) { return kWarpSize; })},
}};

bool move_special(Statement& s, Slot d) {
  std::string_view name = s.operand().peek();
  const bool has_axis = name.ends_with(".x") || name.ends_with(".y") || name.ends_with(".z");
  const int axis = has_axis ? name.back() - 'x' : 0;
  if (has_axis) name.remove_suffix(1);
  const auto* const found = std::ranges::find(kSpecials, name, &Special::name);
  if (found == kSpecials.end() || name.ends_with('.') != has_axis) return false;
  s.operand().next();
  s.emit(found->run, {d}).mode = axis;
  return true;
}

// The parts of `{a, b}` or `{a, b, c, d}`, whose opening brace has been read.
int count_parts(Statement& s, Type type) {
  Lexer ahead = s.operand();
  int parts = 1;
  while (ahead.peek() != "}" && !ahead.peek().empty()) parts += ahead.next() == "," ? 1 : 0;
  if (!is_in(type, kBits) || (parts != 2 && parts != 4) || size_of(type) < static_cast<uint32_t>(parts)) {
    s.fail("these parts cannot make up this type");
  }
  return parts;
}

Type part_type(Type type, int parts) { return static_cast<Type>(type / parts); }

void unpack(Statement& s, Type type) {
  const int parts = count_parts(s, type);
  std::array<Slot, 4> outputs{};
  for (int part = 0; part < parts; ++part) outputs[part] = s.output(part_type(type, parts));
  s.close("}");
  const Slot whole = s.input(type);
  for (int part = 0; part < parts; ++part) {
    s.emit(binary<uint64_t>([](uint64_t a, uint64_t by) { return a >> by; }),
           {outputs[part], whole, s.constant(size_of(type) * 8 / parts * uint64_t(part))});
  }
}

void pack(Statement& s, Type type, Slot d) {
  const int parts = count_parts(s, type);
  Slot low = s.input(part_type(type, parts));
  for (int part = 1; part < parts; ++part) {
    s.emit(ternary<uint64_t>([](uint64_t a, uint64_t b, uint64_t by) { return (a & ~(~uint64_t{0} << by)) | b << by; }),
           {d, low, s.input(part_type(type, parts)), s.constant(size_of(type) * 8 / parts * uint64_t(part))});
    low = d;
  }
  s.close("}");
}

void copy_predicate(const Instruction& instruction, Warp& warp, Mask lanes) {
  warp.set_predicate(instruction.slots[0], warp.predicate(instruction.slots[1]), lanes);
}

void decode_mov(Statement& s) {
  const Type type = s.take_type(kValues | Pred);
  if (s.open("{")) {
    unpack(s, type);
    return;
  }
  const Slot d = s.output(type);
  if (type == Pred) {
    s.emit(copy_predicate, {d, s.input(type)});
  } else if (s.open("{")) {
    pack(s, type, d);
  } else if (const std::optional<Statement::Address> address = s.variable()) {
    s.emit(add_bits(), {d, address->base, s.constant(address->offset)});
  } else if (!move_special(s, d)) {
    s.emit(copy_bits(), {d, s.input(type)});
  }
}

}  // namespace

void add_move_decoders(Decoders& decoders) { decoders.emplace("mov", decode_mov); }

}  // namespace pullback::simulator
