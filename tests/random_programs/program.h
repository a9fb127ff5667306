// Random programs are small syntax trees, which share nothing with the compiler's IR but the names of ops.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "compiler/ir/op.h"
#include "compiler/sparse/node.h"

namespace pullback::random_programs {

using compiler::Op;

// Every stretch of code has these variables. The first of each type are the kernel's, and parallel loops share them.
constexpr int kSharedReals = 2;
constexpr int kReals = kSharedReals + 3;
constexpr int kSharedWholes = 1;
constexpr int kWholes = kSharedWholes + 2;

constexpr double initial_real(int id) { return 0.25 * id - 0.625; }

enum class Sort : uint8_t { Real, Whole, Truth, Statement };

enum class Kind : uint8_t {
  Number,
  Parameter,  // One of each sort: a time step, and a factor.
  Index,      // Of the loop that is `id` levels in.
  Variable,
  Entry,    // Of the private reals, as a vector. Child: the index.
  Element,  // Of field `id`. Children: the indices.
  Random,
  Apply,
  Convert,
  Select,
  Exchange,  // An atomic whose old value is used. Children: the element and the operand.
  Call,      // Children: statements, then the value to return if none of them does.
  Wrap,      // The child modulo `id`. Shrinking keeps it, so an index stays in range.
  Fixed,     // The child, which shrinking leaves alone, so an index stays its iteration's own.

  Block,
  Assign,  // Children: the target and the value.
  Update,  // The same, with `op` applied in place.
  If,
  For,       // Children: begin, end and body.
  While,     // Children: condition and body. It makes at most `id` trips.
  Parallel,  // Children: the end of each axis, then the body.
  Break,
  Continue,
  Return,
};

struct Node {
  Kind kind = Kind::Block;
  Sort sort = Sort::Statement;
  std::vector<Node> children;
  Op op = Op::Add;
  int id = 0;
  int component = 0;
  double number = 0;
};

/// A node of a sparse tree, with its length along each axis of the field, or zero.
struct LevelSpec {
  compiler::Node::Kind kind;
  std::vector<int64_t> lengths;
};

struct FieldSpec {
  std::vector<int64_t> shape;
  int components = 1;
  Sort sort = Sort::Real;
  bool has_gradient = true;
  bool transposed = false;
  std::vector<double> initial;  // By cell in row-major order, then component.
  std::vector<LevelSpec> tree;  // From the top. None for a dense field. It has room for at least `shape`.
};

/// A launch of kernel `id`, or a write from the host of `value` to `element` of field `id`, or to all of it.
struct Action {
  enum class Kind : uint8_t { Launch, Write, Fill };
  Kind kind = Kind::Launch;
  int id = 0;
  int time = 1;
  double value = 0;
  int element = 0;
};

/// Field 0 is the loss.
struct Program {
  bool single_precision = false;
  bool leaves_range = false;  // Some index may be outside its field.
  bool may_race = false;      // Inside a mode it must then give what running in order does.
  std::vector<FieldSpec> fields;
  std::vector<Node> kernels;
  std::vector<Action> actions;
};

/// By field, in the order of `FieldSpec::initial`.
using Arrays = std::vector<std::vector<double>>;

/// The same for a seed on every platform.
Program generate(uint64_t seed);

/// The same program with code that changes no value.
Program add_neutral_code(Program program, uint64_t seed);

/// The same program with most of its fields on sparse nodes, where many of their cells start as zero.
Program make_sparse(Program program, uint64_t seed);

std::string to_string(const Program& program);

}  // namespace pullback::random_programs
