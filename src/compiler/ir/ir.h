// The IR: typed scalars in static single assignment, with structured control flow.
//
// A value is visible from its definition to the end of its block, nested regions included. Values leave a region
// only as its yields. Everything is held by value, so a pass that needs the original simply copies the task.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "compiler/ir/fault_site.h"
#include "compiler/ir/layout.h"
#include "compiler/ir/message.h"
#include "compiler/ir/op.h"
#include "compiler/ir/type.h"

namespace pullback::compiler {

struct Value {
  int32_t id = -1;
  Type type = Type::I32;

  explicit operator bool() const { return id >= 0; }
  bool operator==(const Value&) const = default;
};

/// A mutable local. It begins at its first `Set`, and takes its number from the same sequence as values.
struct Variable {
  int32_t id = -1;
  Type type = Type::I32;
};

/// The arrays that stand behind one buffer, all with its layout.
enum class Plane : uint8_t { Primal, Gradient, Shadow, Dual };
constexpr int kPlanes = 4;

/// What an access touches, but for its indices.
struct Place {
  int32_t buffer = -1;
  int32_t component = 0;
  Plane plane = Plane::Primal;

  /// Its array's position in a launch's table of pointers.
  int array() const { return buffer * kPlanes + static_cast<int>(plane); }
  Place on(Plane other) const { return {buffer, component, other}; }
  auto operator<=>(const Place&) const = default;
};

struct Instruction;

struct Block {
  std::vector<Value> arguments;
  std::vector<Instruction> instructions;
  std::vector<Value> yields;

  /// Puts the instructions of `other` before the one numbered `at`.
  void insert(size_t at, Block other);
};

struct Instruction {
  /// The `immediate` of a load whose value may be thrown away. A bad index is a fault only where the value is used.
  static constexpr uint64_t kTentative = 1;
  /// That of a store which usually finds its value there already, and which many threads make.
  static constexpr uint64_t kSeldomChanges = 2;

  Op op = Op::Undef;
  std::vector<Value> results;
  std::vector<Value> operands;
  std::vector<Block> regions;
  uint64_t immediate = 0;
  Place place;
  Op combine = Op::Add;     ///< For `Atomic`, and for a load and a store that stand for a minimum or maximum.
  bool descending = false;  ///< For `Loop`: from end - 1 down to begin.
  int32_t position = 0;     ///< In `Signature::positions`.

  Value result() const { return results.front(); }
  /// For accesses.
  std::span<const Value> indices() const { return {operands.data(), operands.size() - (op == Op::Load ? 0 : 1)}; }
  /// For loops: the operands that start the carried values.
  std::span<const Value> initial() const { return std::span(operands).subspan(2); }
};

/// One end of a parallel loop's range, known before the task starts.
struct Bound {
  enum class Kind : uint8_t { Constant, Parameter, Local };
  Kind kind = Kind::Constant;
  int32_t value = 0;  ///< The constant, or the number of the parameter or buffer.
};

/// The unit that is launched and differentiated: one top-level loop, or one stretch of serial code.
struct Task {
  struct Axis {
    Bound begin;
    Bound end;
  };
  std::vector<Axis> axes;   ///< None for serial code. The body has one argument for each.
  bool ordered = false;     ///< Iterations must run one after another.
  int slot_size = 0;        ///< The bytes of one slot of `Keep` and `Restore`; zero if the task keeps nothing.
  bool joins_rows = false;  ///< Whether its addresses stay regular from the end of one row into the next.
  bool is_reverse = false;
  /// It is made from a reverse task. The task that was reversed has answered for all its indices.
  bool is_from_reverse = false;
  /// Not zero in a *native* task. Its axes are then blocks and that many threads, and all of those come to each `Meet`.
  int block_size = 0;
  Block body;
  int32_t value_count = 0;

  Value new_value(Type type) { return {value_count++, type}; }
};

/// A size of a buffer: a constant, or a launch parameter. Those are `I32`, and `I64` for a plane.
struct Length {
  int64_t value = 0;  ///< For a parameter, only an example: what it was when the kernel was built.
  int parameter = -1;

  bool is_constant() const { return parameter < 0; }
  int64_t in(std::span<const Scalar> parameters) const {
    return is_constant() ? value : parameters[parameter].as_int();
  }
  auto operator<=>(const Length&) const = default;
};

struct Buffer {
  /// The launch parameters that hold the sizes which may differ from launch to launch; -1 for the others.
  struct LengthParameters {
    std::vector<int> extents;  ///< Empty if the layout is fixed, and otherwise one for each axis.
    std::vector<int> strides;
    int cells = -1;
    int plane = -1;
  };

  std::string name;
  Type type = Type::F32;
  /// Its rank, components and first indices hold for every launch. Take its sizes from the methods below.
  Layout layout;
  bool has_gradient = false;
  /// A kernel's own scalar that outlives a task, rather than a field. Each launch has a fresh one.
  bool is_local = false;
  /// Memory that belongs to someone else, who may change it before a reverse task could read it again.
  bool is_borrowed = false;
  /// What the threads of a block share or set aside. Its field is the code's own, and no launch reads what another
  /// left.
  bool is_scratch = false;
  LengthParameters varying;

  Type type_on(Plane on) const { return on == Plane::Primal ? type : working_type(type); }
  bool is_fixed() const { return varying.extents.empty(); }
  Length extent(int axis) const { return {layout.axes()[axis].extent, is_fixed() ? -1 : varying.extents[axis]}; }
  Length stride(int axis) const { return {layout.axes()[axis].stride, is_fixed() ? -1 : varying.strides[axis]}; }
  Length cells() const { return {layout.cells(), varying.cells}; }
  Length plane() const { return {layout.plane(), varying.plane}; }
};

struct SourcePosition {
  std::string file;
  int line = 0;
  std::string text;

  /// As in a Python traceback.
  std::string to_string() const;
};

/// A parameter that the host works out from others before a launch: a loop's bound, or a step towards one.
struct DerivedParameter {
  int parameter;
  Op op;  ///< Exact arithmetic, or `Const`.
  std::vector<int> operands;
  Scalar constant;
};

/// What all the tasks of a kernel refer to.
struct Signature {
  std::string name;
  /// The caller's arguments come first. Each of the others is a setting, a length, derived or the seed.
  std::vector<Type> parameters;
  int argument_count = 0;
  std::vector<int> settings;  ///< The parameters that get their values when the code is bound to fields.
  std::vector<DerivedParameter> derived;
  std::vector<Buffer> buffers;
  std::vector<int> results;  ///< The local buffers that hold what the kernel returns.
  int seed_parameter = -1;   ///< Filled in by the launch, if the kernel draws random numbers.
  std::vector<SourcePosition> positions = {{}};
  std::vector<Message> messages;

  IndexChecks index_checks = IndexChecks::Address;
  std::vector<FaultSite> fault_sites;
  int fault_message = -1;             ///< The one whose operand is a token.
  std::vector<int> fault_parameters;  ///< Derived tokens, which the host checks before a launch.

  int add_parameter(Type type);
  int add_local(Type type);
};

struct Kernel {
  Signature signature;
  std::vector<Task> tasks;
  /// By task: a native one that does the same with a GPU's own blocks. It is not differentiated.
  std::vector<std::pair<size_t, Task>> native_tasks;
};

/// Calls `visit` on each instruction of `block`, before those of its regions.
template <class BlockType, class Visit>
void walk(BlockType& block, const Visit& visit) {
  for (auto& instruction : block.instructions) {
    visit(instruction);
    for (auto& region : instruction.regions) walk(region, visit);
  }
}

/// A table indexed by value or variable, which grows as values are made.
template <class T>
class ValueMap {
 public:
  template <class Key>
  T& operator[](Key key) {
    if (static_cast<size_t>(key.id) >= entries_.size()) entries_.resize(key.id + 1);
    return entries_[key.id].value;
  }
  template <class Key>
  const T& at(Key key) const {
    static const T kAbsent{};
    return static_cast<size_t>(key.id) < entries_.size() ? entries_[key.id].value : kAbsent;
  }

 private:
  struct Entry {
    T value{};
  };
  std::vector<Entry> entries_;
};

/// Values that a pass has replaced.
class Substitution {
 public:
  void replace(Value old_value, Value new_value) { replacements_[old_value] = new_value; }
  Value operator()(Value value) const {
    while (const Value next = replacements_.at(value)) value = next;
    return value;
  }
  void apply(std::vector<Value>& values) const {
    for (Value& value : values) value = (*this)(value);
  }

 private:
  ValueMap<Value> replacements_;
};

/// The instruction that defines each value of `task`; for a region's argument, the region's owner.
ValueMap<const Instruction*> find_definitions(const Task& task);

/// The variable that a `Get` or `Set` names.
Variable variable_of(const Instruction& instruction);

}  // namespace pullback::compiler
