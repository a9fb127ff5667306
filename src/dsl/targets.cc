// Reads and writes of variables and elements. An entry chosen at run time becomes a branch for each that it may be, so
// that the others are neither read nor written.
#include "core/fail.h"
#include "dsl/trace.h"

namespace pullback::kernels::detail {
namespace {

// One number of a target.
struct Slot {
  compiler::Value load() const {
    return is_field() ? trace.builder().load(place(), indices) : trace.builder().get(variable());
  }
  void store(compiler::Value value) const {
    is_field() ? trace.builder().store(place(), indices, value) : trace.builder().set(variable(), value);
  }
  compiler::Value atomic(Op op, compiler::Value value) const {
    return is_field() ? trace.builder().atomic(op, place(), indices, value)
                      : trace.builder().atomic(op, variable(), value);
  }

  bool is_field() const { return target.buffer >= 0; }
  compiler::Place place() const { return {target.buffer, component, static_cast<Plane>(target.plane)}; }
  compiler::Variable variable() const { return trace.variable(target.base, component); }

  Trace& trace;
  const Target& target;
  const Values& indices;
  int component;
};

void begin_write(Trace& trace, const Target& target) {
  trace.note_access(target, /*writes=*/true);
  if (target.run_time_offset.kind.count != 0)
    trace.builder().use_position(trace.read(operand(target.run_time_offset)).front());
}

// Calls `access(slot, i)` for number i of the target, and gives what it does.
Local for_each_slot(Trace& trace, const Target& target,
                    const std::function<compiler::Value(const Slot&, int)>& access) {
  compiler::Builder& builder = trace.builder();
  trace.require_visible(target.base);
  trace.note_access(target, /*writes=*/false);
  const Values indices = target.buffer >= 0 ? trace.read(operand(target.base)) : Values();
  const auto access_from = [&](int offset) {
    Values values;
    for (int i = 0; i < target.count; ++i) values.push_back(access({trace, target, indices, offset + i}, i));
    return values;
  };
  if (target.run_time_offset.kind.count == 0) return trace.hold(target.whole.dtype, access_from(target.offset));

  const compiler::Value chosen = trace.read(operand(target.run_time_offset)).front();
  const Local result = trace.hold(target.whole.dtype, Values(target.count, trace.integer(0)));
  trace.construct([&] {
    for (int offset = 0; offset < target.whole.count; offset += target.count) {
      builder.begin_if(builder.binary(Op::Eq, chosen, trace.integer(offset)));
      const Values values = access_from(offset);
      for (int i = 0; i < target.count; ++i) builder.set(trace.variable(result, i), values[i]);
      builder.end_if();
    }
  });
  return result;
}

}  // namespace

Target entry_of(const Target& target, int length, Operand index, Where where) {
  Trace& trace = Trace::at(where);
  Target entry = target;
  entry.count = target.count / length;
  const bool was_constant = target.run_time_offset.kind.count == 0;
  if (index.local == nullptr) {
    const Type type = type_of(index.kind.dtype);
    const Scalar number = read_number(type, index.numbers, 0);
    if (number.as_int() < 0 || number.as_int() >= length) {
      fail<OutOfRange>("index {} is out of range: the entries run from 0 to {}", number.to_string(type), length - 1);
    }
    entry.offset += static_cast<int>(number.as_int()) * entry.count;
    if (was_constant) return entry;
  }
  compiler::Builder& builder = trace.builder();
  const compiler::Value start =
      was_constant ? trace.integer(target.offset) : trace.read(operand(target.run_time_offset)).front();
  const compiler::Value given = trace.read(index).front();
  entry.run_time_offset = trace.hold(
      DType::Int32, {builder.entry_position(start, given, length, entry.count, fmt::format("{} entries", length))});
  return entry;
}

Local load(const Target& target, Where where) {
  return for_each_slot(Trace::at(where), target, [](const Slot& slot, int) { return slot.load(); });
}

void store(const Target& target, Operand value, Where where) {
  Trace& trace = Trace::at(where);
  const Values values = trace.read(value, target.count);
  begin_write(trace, target);
  for_each_slot(trace, target, [&](const Slot& slot, int i) {
    slot.store(values[i]);
    return values[i];
  });
}

Local atomic(std::string_view op, const Target& target, Operand value, Where where) {
  Trace& trace = Trace::at(where);
  const Type type = type_of(target.whole.dtype);
  const Type given = type_of(value.kind.dtype);
  // C++ would convert the result, which no atomic can, and here converting the operand gives another answer.
  if ((is_float(given) && !is_float(type)) || (type == Type::Bool && given != type)) {
    fail("{} in place got {} for a target of type {}; convert it with cast<>() first", op, name_of(given),
         name_of(type));
  }
  const Values values = trace.read(value, target.count);
  begin_write(trace, target);
  return for_each_slot(trace, target, [&](const Slot& slot, int i) { return slot.atomic(op_named(op), values[i]); });
}

}  // namespace pullback::kernels::detail
