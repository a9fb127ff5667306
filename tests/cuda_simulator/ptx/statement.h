// One PTX instruction while it is decoded. A decoder takes the modifiers that it knows, reads the operands in order,
// and emits one or more Instructions. A modifier that is left over is an error.
#pragma once

#include <array>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "ptx/lexer.h"
#include "ptx/scope.h"

namespace pullback::simulator {

class Statement {
 public:
  struct Address {
    Slot base;
    int64_t offset = 0;
    std::optional<Space> space;  // Known if it names a variable.
  };

  Statement(Lexer& lexer, Scope& scope) : lexer_(lexer), scope_(scope), source_(lexer.offset()) {}

  void read_guard();
  void decode(std::string_view mnemonic);

  std::string_view opcode() const { return opcode_; }
  bool take(std::string_view modifier);
  // The index of the one that is present, or -1.
  int take_any(std::initializer_list<std::string_view> modifiers);
  int take_one(std::initializer_list<std::string_view> modifiers);
  Type take_type(Types allowed);
  bool has_type(Types set) const;

  // A register must have the type's size, or with `loose` at least that size.
  Slot output(Type type, bool loose = false);
  Slot input(Type type, bool loose = false);
  // The `p` of `d|p`, or a slot in no bank.
  Slot second_output();
  // A predicate that may follow `!`.
  Slot condition();
  Address address();
  // Reads the next operand only if it is a variable's name, perhaps with an offset.
  std::optional<Address> variable();
  const Scope::Place& parameter();
  // Steps over the comma before the next operand, and returns the lexer there.
  Lexer& operand();
  // Say this once an operand has been read straight from the lexer.
  void end_operand() { needs_comma_ = true; }
  bool has_operand() const { return lexer_.peek() == ","; }
  bool open(std::string_view bracket);
  void close(std::string_view bracket);

  Slot temporary(Type type = B64);
  Slot constant(uint64_t bits) { return scope_.module.constant(bits); }
  Instruction& emit(Handler run, std::initializer_list<Slot> slots);
  Instruction& emit(Flow flow, std::initializer_list<Slot> slots = {});
  // Emits an instruction whose first slot is a new temporary, and returns that.
  Slot compute(Handler run, Slot a, Slot b = {}, Type type = B64);

  Scope& scope() { return scope_; }
  bool has_fault(PlantedFault fault) const { return scope_.module.target.fault == fault; }
  [[noreturn]] void fail(const std::string& message) const { lexer_.fail(message); }

 private:
  std::optional<Scope::Registers> find_register(std::string_view name) const;
  Slot read_register(Type type, bool loose);
  std::optional<Address> read_variable();
  int64_t read_offset();
  void remove_modifier(size_t index);

  Lexer& lexer_;
  Scope& scope_;
  uint32_t source_;
  Slot guard_ = kTrue;
  Mask guard_flip_ = 0;
  std::string_view mnemonic_;
  std::string_view opcode_;
  std::array<std::string_view, 8> modifiers_;
  size_t modifier_count_ = 0;
  bool needs_comma_ = false;
};

using Decoder = void (*)(Statement&);
using Decoders = std::unordered_map<std::string_view, Decoder>;

void add_integer_decoders(Decoders& decoders);
void add_bit_decoders(Decoders& decoders);
void add_move_decoders(Decoders& decoders);
void add_comparison_decoders(Decoders& decoders);
void add_conversion_decoders(Decoders& decoders);
void add_memory_decoders(Decoders& decoders);
void add_control_decoders(Decoders& decoders);
// These come first for an instruction with a float type, since `add` and its kin also exist for integers.
void add_float_decoders(Decoders& decoders);

}  // namespace pullback::simulator
