// Arithmetic. The templates have already chosen the result's type by C++'s rules, so the operands are converted to it
// and the builder has nothing left to promote.
#include "core/fail.h"
#include "dsl/trace.h"

namespace pullback::kernels::detail {
namespace {

using compiler::Builder;

// C++ computes in nothing narrower than `int`.
Type widened(Type type) { return promote(type, Type::I32); }

Type common_type(DType a, DType b) { return widened(promote(type_of(a), type_of(b))); }

// The IR rounds a quotient down and C++ rounds it towards zero. They differ when the remainder has the wrong sign.
compiler::Value divide_truncating(Builder& builder, Op op, compiler::Value a, compiler::Value b) {
  const compiler::Value remainder = builder.binary(Op::Mod, a, b);
  const compiler::Value floored = op == Op::Mod ? remainder : builder.binary(Op::FloorDiv, a, b);
  if (!is_signed(a.type)) return floored;
  const compiler::Value zero = builder.constant(a.type, {});
  const compiler::Value signs_differ =
      builder.binary(Op::Xor, builder.binary(Op::Lt, remainder, zero), builder.binary(Op::Lt, a, zero));
  const compiler::Value differs = builder.binary(Op::And, builder.binary(Op::Ne, remainder, zero), signs_differ);
  return op == Op::Mod ? builder.select(differs, builder.binary(Op::Sub, remainder, b), remainder)
                       : builder.binary(Op::Add, floored, differs);
}

Values combine(Trace& trace, Op op, Type type, int count, const Operand& a, const Operand& b) {
  if (op == Op::Mod && is_float(type)) fail("% needs integers but got {}", name_of(type));
  Values left = trace.read_as(type, a, count);
  // The builder turns a constant exponent into multiplications, and would not know one that was converted.
  const bool as_given = op == Op::Pow || op == Op::Shl || op == Op::Shr;
  const Values right = as_given ? trace.read(b, count) : trace.read_as(type, b, count);
  const bool truncates = !is_float(type) && (op == Op::Div || op == Op::Mod);
  for (int i = 0; i < count; ++i) {
    left[i] = truncates ? divide_truncating(trace.builder(), op, left[i], right[i])
                        : trace.builder().binary(op, left[i], right[i]);
  }
  return left;
}

}  // namespace

Local declare(Kind kind, std::initializer_list<Operand> parts, Where where) {
  Trace& trace = Trace::at(where);
  Values values;
  for (const Operand& part : parts) {
    for (const compiler::Value value : trace.read(part)) values.push_back(value);
  }
  if (values.empty()) values.push_back(trace.integer(0));
  return trace.hold(kind.dtype, values.size() == 1 ? Values(kind.count, values.front()) : values);
}

Local unary(std::string_view op, Kind result, Operand a, Where where) {
  Trace& trace = Trace::at(where);
  Values values = trace.read_as(type_of(result.dtype), a);
  for (compiler::Value& value : values) value = trace.builder().unary(op_named(op), value);
  return trace.hold(result.dtype, values);
}

Local binary(std::string_view op, Kind result, Operand a, Operand b, Where where) {
  Trace& trace = Trace::at(where);
  return trace.hold(result.dtype, combine(trace, op_named(op), type_of(result.dtype), result.count, a, b));
}

Local compare(std::string_view op, Operand a, Operand b, Where where) {
  Trace& trace = Trace::at(where);
  return trace.hold(DType::Bool, combine(trace, op_named(op), common_type(a.kind.dtype, b.kind.dtype), 1, a, b));
}

void modify(std::string_view op, const Target& target, Operand value, Where where) {
  Trace& trace = Trace::at(where);
  const Op code = op_named(op);
  const DType dtype = target.whole.dtype;
  const Type type = code == Op::Shl || code == Op::Shr ? widened(type_of(dtype)) : common_type(dtype, value.kind.dtype);
  const Local old = load(target, where);
  store(target, operand(trace.hold(dtype, combine(trace, code, type, target.count, operand(old), value))), where);
}

Local select(Kind result, Operand condition, Operand a, Operand b, Where where) {
  Trace& trace = Trace::at(where);
  const compiler::Value chosen = trace.read(condition).front();
  Values values = trace.read_as(type_of(result.dtype), a, result.count);
  const Values others = trace.read_as(type_of(result.dtype), b, result.count);
  for (int i = 0; i < result.count; ++i) values[i] = trace.builder().select(chosen, values[i], others[i]);
  return trace.hold(result.dtype, values);
}

Local random(Kind result, Where where) {
  Trace& trace = Trace::at(where);
  Values values(result.count);
  for (compiler::Value& value : values) value = trace.builder().random(type_of(result.dtype));
  return trace.hold(result.dtype, values);
}

Local contract(Kind result, int rows, Operand a, Operand b, Where where) {
  Trace& trace = Trace::at(where);
  const int inner = a.kind.count / rows;
  const int columns = result.count / rows;
  const Values left = trace.read_as(type_of(result.dtype), a);
  const Values right = trace.read_as(type_of(result.dtype), b, inner);
  Values sums(result.count);
  for (int i = 0; i < result.count; ++i) {
    for (int k = 0; k < inner; ++k) {
      const compiler::Value term =
          trace.builder().binary(Op::Mul, left[i / columns * inner + k], right[k * columns + i % columns]);
      sums[i] = k == 0 ? term : trace.builder().binary(Op::Add, sums[i], term);
    }
  }
  return trace.hold(result.dtype, sums);
}

Local length(Kind result, Operand a, Where where) {
  Trace& trace = Trace::at(where);
  const Type type = type_of(result.dtype);
  return trace.hold(result.dtype, {trace.builder().norm(trace.read_as(type, a), trace.builder().constant(type, {}))});
}

Local permute(Operand a, std::span<const int> order, Where where) {
  Trace& trace = Trace::at(where);
  const Values given = trace.read(a);
  Values values;
  for (const int index : order) values.push_back(given[index]);
  return trace.hold(a.kind.dtype, values);
}

}  // namespace pullback::kernels::detail
