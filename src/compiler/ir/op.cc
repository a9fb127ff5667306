#include "compiler/ir/op.h"

#include <iterator>

namespace pullback::compiler {
namespace {

constexpr OpInfo kOps[] = {
    {Op::Const, "const", 0, Domain::Any, 0},
    {Op::Param, "param", 0, Domain::Any, 0},
    {Op::Undef, "undef", 0, Domain::Any, 0},
    {Op::Cast, "cast", 1},
    {Op::Bitcast, "bitcast", 1, Domain::Numbers, 0},
    {Op::Neg, "neg", 1, Domain::Numbers},
    {Op::Abs, "abs", 1, Domain::Numbers},
    {Op::Not, "not", 1, Domain::Bits},
    {Op::Sqrt, "sqrt", 1, Domain::Floats, 10},
    {Op::NormRoot, "norm_root", 1, Domain::Floats, 10},
    {Op::Exp, "exp", 1, Domain::Floats, 25},
    {Op::Log, "log", 1, Domain::Floats, 30},
    {Op::Sin, "sin", 1, Domain::Floats, 35},
    {Op::Cos, "cos", 1, Domain::Floats, 35},
    {Op::Tan, "tan", 1, Domain::Floats, 45},
    {Op::Tanh, "tanh", 1, Domain::Floats, 45},
    {Op::Asin, "asin", 1, Domain::Floats, 130},
    {Op::Acos, "acos", 1, Domain::Floats, 130},
    {Op::Floor, "floor", 1, Domain::Floats},
    {Op::Ceil, "ceil", 1, Domain::Floats},
    {Op::Round, "round", 1, Domain::Floats, 4},
    {Op::ToHalf, "to_half", 1, Domain::Floats, 2},
    {Op::Add, "add", 2, Domain::Numbers},
    {Op::Sub, "sub", 2, Domain::Numbers},
    {Op::Mul, "mul", 2, Domain::Numbers},
    {Op::Scale, "scale", 2, Domain::Floats, 2},
    {Op::Div, "div", 2, Domain::Floats, 8},
    {Op::FloorDiv, "floor_div", 2, Domain::Numbers, 15},
    {Op::Mod, "mod", 2, Domain::Numbers, 15},
    {Op::Pow, "pow", 2, Domain::Floats, 140},
    {Op::Atan2, "atan2", 2, Domain::Floats, 110},
    {Op::Graft, "graft", 2, Domain::Floats, 0},
    // Too dear to be run needlessly, which could fail.
    {Op::Rough, "rough", 2, Domain::Floats, 20},
    {Op::Min, "min", 2, Domain::Numbers},
    {Op::Max, "max", 2, Domain::Numbers},
    {Op::And, "and", 2, Domain::Bits},
    {Op::Or, "or", 2, Domain::Bits},
    {Op::Xor, "xor", 2, Domain::Bits},
    {Op::Shl, "shl", 2, Domain::Integers},
    {Op::Shr, "shr", 2, Domain::Integers},
    {Op::Eq, "eq", 2, Domain::Numbers},
    {Op::Ne, "ne", 2, Domain::Numbers},
    {Op::Lt, "lt", 2, Domain::Numbers},
    {Op::Le, "le", 2, Domain::Numbers},
    {Op::Select, "select", 3},
    {Op::Load, "load", 0, Domain::Any, 4},
    {Op::Store, "store", 0, Domain::Any, 6},
    {Op::Atomic, "atomic", 0, Domain::Any, 10},
    {Op::Get, "get"},
    {Op::Set, "set"},
    {Op::Doubt, "doubt"},
    {Op::Decomposed, "decomposed", 0, Domain::Floats, 0},
    {Op::Factor, "factor", 0, Domain::Floats, 0},
    {Op::Lost, "lost", 0, Domain::Floats, 0},
    {Op::Report, "report"},
    {Op::Meet, "meet"},
    {Op::If, "if", 0, Domain::Any, 4},
    {Op::Loop, "loop", 0, Domain::Any, 4},
    {Op::Parallel, "parallel"},
    {Op::Push, "push", 0, Domain::Any, 3},
    {Op::Pop, "pop", 0, Domain::Any, 2},
    {Op::Keep, "keep", 0, Domain::Any, 6},
    {Op::Restore, "restore", 0, Domain::Any, 4},
};

constexpr bool table_follows_enum() {
  for (size_t i = 0; i < std::size(kOps); ++i) {
    if (static_cast<size_t>(kOps[i].op) != i) return false;
  }
  return kOps[std::size(kOps) - 1].op == Op::Restore;
}
static_assert(table_follows_enum());

}  // namespace

bool accepts(Domain domain, Type type) {
  switch (domain) {
    case Domain::Numbers: return type != Type::Bool;
    case Domain::Floats: return is_float(type);
    case Domain::Integers: return !is_float(type) && type != Type::Bool;
    case Domain::Bits: return !is_float(type);
    default: return true;
  }
}

const OpInfo& info(Op op) { return kOps[static_cast<int>(op)]; }

std::optional<Op> find_op(std::string_view name) {
  for (const OpInfo& entry : kOps) {
    if (entry.name == name) return entry.op;
  }
  return std::nullopt;
}

}  // namespace pullback::compiler
