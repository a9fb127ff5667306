// The names that the body of a function can use.
#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "ptx/module.h"
#include "ptx/types.h"

namespace pullback::simulator {

// What one PTX text has declared so far, outside functions.
struct Unit {
  std::unordered_map<std::string_view, Function*> functions;
  std::unordered_map<std::string_view, Variable*> variables;
};

struct Scope {
  // `%r<5>` declares five registers. A single one has a count of 0.
  struct Registers {
    std::string_view name;
    uint32_t count;
    Type type;
    Slot first;
  };

  struct Place {
    std::string_view name;
    Space space;
    Slot base;
    Extent extent;
    Variable* variable = nullptr;
  };

  struct Branch {
    uint32_t position;
    std::string_view label;
  };

  Slot new_registers(Type type, uint32_t count = 1) {
    uint32_t& used = type == Pred ? function.size.predicates : function.size.registers;
    // Predicates count from 1, after kTrue.
    const Slot first{.index = used + (type == Pred ? 1 : 0), .bank = type == Pred ? Slot::Predicate : Slot::Register};
    used += count;
    return first;
  }

  Module& module;
  const Unit& unit;
  Function& function;
  // Inner declarations come last.
  std::vector<Registers> registers;
  std::vector<Place> places;
  std::unordered_map<std::string_view, std::vector<std::string_view>> branch_tables;
  std::vector<Branch> branches;  // Those whose labels are still to be found.
};

}  // namespace pullback::simulator
