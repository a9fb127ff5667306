#include "ptx/statement.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "instructions/lanes.h"

namespace pullback::simulator {
namespace {

struct Tables {
  Tables() {
    for (const auto add : {add_integer_decoders, add_bit_decoders, add_move_decoders, add_comparison_decoders,
                           add_conversion_decoders, add_memory_decoders, add_control_decoders}) {
      add(general);
    }
    add_float_decoders(floats);
  }

  Decoders general;
  Decoders floats;
};

Decoder find_decoder(std::string_view opcode, bool is_float) {
  // Never destroyed, so that exit handlers can still load modules.
  static const Tables& tables = *new Tables;
  if (is_float) {
    if (const auto found = tables.floats.find(opcode); found != tables.floats.end()) return found->second;
  }
  const auto found = tables.general.find(opcode);
  return found == tables.general.end() ? nullptr : found->second;
}

void negate_predicate(const Instruction& instruction, Warp& warp, Mask lanes) {
  warp.set_predicate(instruction.slots[0], ~warp.predicate(instruction.slots[1]), lanes);
}

}  // namespace

void Statement::read_guard() {
  guard_flip_ = lexer_.accept("!") ? kAllLanes : 0;
  guard_ = read_register(Pred, false);
}

void Statement::decode(std::string_view mnemonic) {
  mnemonic_ = mnemonic;
  size_t dot = mnemonic.find('.');
  opcode_ = mnemonic.substr(0, dot);
  while (dot != mnemonic.npos) {
    if (modifier_count_ == modifiers_.size()) fail(fmt::format("'{}' has too many modifiers", mnemonic));
    const size_t start = dot + 1;
    dot = mnemonic.find('.', start);
    modifiers_[modifier_count_++] = mnemonic.substr(start, dot - start);
  }
  const Decoder decoder = find_decoder(opcode_, has_type(kFloats | F16));
  if (decoder == nullptr) fail(fmt::format("unknown instruction '{}'", mnemonic));
  decoder(*this);
  if (modifier_count_ > 0) fail(fmt::format("unknown modifier '.{}' in '{}'", modifiers_[0], mnemonic));
  lexer_.expect(";");
}

void Statement::remove_modifier(size_t index) {
  for (--modifier_count_; index < modifier_count_; ++index) modifiers_[index] = modifiers_[index + 1];
}

bool Statement::take(std::string_view modifier) { return take_any({modifier}) == 0; }

int Statement::take_any(std::initializer_list<std::string_view> modifiers) {
  for (size_t index = 0; index < modifier_count_; ++index) {
    const auto* const found = std::ranges::find(modifiers, modifiers_[index]);
    if (found == modifiers.end()) continue;
    remove_modifier(index);
    return static_cast<int>(found - modifiers.begin());
  }
  return -1;
}

int Statement::take_one(std::initializer_list<std::string_view> modifiers) {
  const int index = take_any(modifiers);
  if (index < 0) fail(fmt::format("'{}' needs a modifier such as '.{}'", mnemonic_, *modifiers.begin()));
  return index;
}

Type Statement::take_type(Types allowed) {
  for (size_t index = 0; index < modifier_count_; ++index) {
    const std::optional<Type> type = type_named(modifiers_[index]);
    if (!type) continue;
    if (!is_in(*type, allowed)) break;
    remove_modifier(index);
    return *type;
  }
  fail(fmt::format("'{}' has no type that it is known for", mnemonic_));
}

bool Statement::has_type(Types set) const {
  const std::optional<Type> type = modifier_count_ == 0 ? std::nullopt : type_named(modifiers_[modifier_count_ - 1]);
  return type && is_in(*type, set);
}

Lexer& Statement::operand() {
  if (needs_comma_) lexer_.expect(",");
  needs_comma_ = false;
  return lexer_;
}

bool Statement::open(std::string_view bracket) { return operand().accept(bracket); }

void Statement::close(std::string_view bracket) {
  lexer_.expect(bracket);
  end_operand();
}

std::optional<Scope::Registers> Statement::find_register(std::string_view name) const {
  size_t stem = name.size();
  while (stem > 0 && name[stem - 1] >= '0' && name[stem - 1] <= '9' && name.size() - stem < 9) --stem;
  uint32_t number = 0;
  for (const char digit : name.substr(stem)) number = number * 10 + (digit - '0');
  for (Scope::Registers registers : std::views::reverse(scope_.registers)) {
    if (registers.count == 0) {
      if (registers.name == name) return registers;
    } else if (stem < name.size() && number < registers.count && registers.name == name.substr(0, stem)) {
      registers.first.index += number;
      return registers;
    }
  }
  return std::nullopt;
}

Slot Statement::read_register(Type type, bool loose) {
  const std::string_view name = lexer_.next();
  const std::optional<Scope::Registers> found = find_register(name);
  if (!found) fail(fmt::format("unknown register '{}'", name));
  const bool fits = loose ? size_of(found->type) >= size_of(type) : size_of(found->type) == size_of(type);
  if (!fits || (found->type == Pred) != (type == Pred)) fail(fmt::format("register '{}' has the wrong type", name));
  return found->first;
}

Slot Statement::output(Type type, bool loose) {
  Slot slot = operand().accept("_") ? temporary(type) : read_register(type, loose);
  slot.written = 1;
  end_operand();
  return slot;
}

Slot Statement::input(Type type, bool loose) {
  const bool literal = operand().at_number();
  end_operand();
  if (!literal) return read_register(type, loose);
  const uint64_t bits = lexer_.literal(type);
  if (type != Pred) return constant(bits);
  return bits != 0 ? kTrue : compute(negate_predicate, kTrue, {}, Pred);
}

Slot Statement::second_output() { return lexer_.accept("|") ? read_register(Pred, false) : Slot{}; }

Slot Statement::condition() {
  return operand().accept("!") ? compute(negate_predicate, input(Pred), {}, Pred) : input(Pred);
}

int64_t Statement::read_offset() { return lexer_.accept("+") || lexer_.peek() == "-" ? lexer_.integer() : 0; }

std::optional<Statement::Address> Statement::read_variable() {
  const std::string_view name = lexer_.peek();
  if (lexer_.at_number() || find_register(name)) return std::nullopt;
  Scope::Place place{};
  const auto inner = std::ranges::find(scope_.places.rbegin(), scope_.places.rend(), name, &Scope::Place::name);
  if (inner != scope_.places.rend()) {
    place = *inner;
  } else if (const auto outer = scope_.unit.variables.find(name); outer != scope_.unit.variables.end()) {
    place = {name, outer->second->space, outer->second->address, {}, outer->second};
  } else {
    return std::nullopt;
  }
  lexer_.next();
  if (place.variable != nullptr) place.variable->used = true;
  if (place.space == Space::Shared) scope_.function.shared.push_back(place.variable);
  return Address{place.base, place.extent.offset + read_offset(), place.space};
}

std::optional<Statement::Address> Statement::variable() {
  operand();
  const std::optional<Address> found = read_variable();
  if (found) end_operand();
  return found;
}

const Scope::Place& Statement::parameter() {
  const std::string_view name = operand().next();
  end_operand();
  const auto place = std::ranges::find(scope_.places.rbegin(), scope_.places.rend(), name, &Scope::Place::name);
  if (place == scope_.places.rend() || place->space != Space::Local) fail(fmt::format("unknown parameter '{}'", name));
  return *place;
}

Statement::Address Statement::address() {
  operand().expect("[");
  std::optional<Address> found = read_variable();
  if (!found) {
    const std::optional<Scope::Registers> named = find_register(lexer_.peek());
    const bool narrow = named && size_of(named->type) == 4;
    const Slot base = narrow ? compute(unary<uint32_t>([](uint32_t a) { return a; }), input(U32)) : input(U64);
    found = {base, read_offset()};
  }
  close("]");
  return *found;
}

Slot Statement::temporary(Type type) {
  Slot slot = scope_.new_registers(type);
  slot.written = 1;
  return slot;
}

Instruction& Statement::emit(Handler run, std::initializer_list<Slot> slots) {
  Instruction& instruction = scope_.function.code.emplace_back();
  instruction = {.run = run, .guard = guard_, .guard_flip = guard_flip_, .source = source_};
  std::ranges::copy(slots, instruction.slots.begin());
  return instruction;
}

Instruction& Statement::emit(Flow flow, std::initializer_list<Slot> slots) {
  Instruction& instruction = emit(nullptr, slots);
  instruction.flow = flow;
  return instruction;
}

Slot Statement::compute(Handler run, Slot a, Slot b, Type type) {
  const Slot result = temporary(type);
  emit(run, {result, a, b});
  return result;
}

}  // namespace pullback::simulator
