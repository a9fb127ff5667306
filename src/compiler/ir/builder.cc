#include "compiler/ir/builder.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "compiler/ir/faults.h"
#include "compiler/ir/halves.h"
#include "compiler/ir/parameters.h"
#include "core/fail.h"

namespace pullback::compiler {
namespace {

// An exponent up to this size becomes multiplications.
constexpr double kLargestUnrolledExponent = 64;
constexpr int kHalfDigits = 11;

void require_domain(Op op, Type type) {
  if (!accepts(info(op).domain, type)) {
    fail("{} needs integers but got {}; convert with int() first", info(op).name, name_of(type));
  }
}

// A bijection on 32 bits in which every input bit reaches every output bit. The constants are MurmurHash3's.
Value scramble(Emitter& emitter, Value bits) {
  const auto fold = [&](int shift) {
    bits = emitter.apply(Op::Xor, bits, emitter.apply(Op::Shr, bits, emitter.number(Type::U32, shift)));
  };
  const auto multiply = [&](uint32_t factor) {
    bits = emitter.apply(Op::Mul, bits, emitter.number(Type::U32, factor));
  };
  fold(16);
  multiply(0x85EBCA6B);
  fold(13);
  multiply(0xC2B2AE35);
  fold(16);
  return bits;
}

}  // namespace

Builder::Builder(std::string name, Type default_float) : default_float_(default_float) {
  signature_.name = std::move(name);
  begin_random_stream({});
}

void Builder::set_position(const SourcePosition& position) {
  const auto [entry, is_new] = positions_.try_emplace({position.file, position.line}, signature_.positions.size());
  if (is_new) signature_.positions.push_back(position);
  emitter().set_position(entry->second);
}

Value Builder::parameter(int number) {
  return emitter().emit(signature_.parameters[number], {.op = Op::Param, .immediate = static_cast<uint64_t>(number)});
}

Value Builder::add_parameter(Type type) {
  if (signature_.add_parameter(type) != signature_.argument_count) {
    fail<InternalError>("kernel {} gets an argument after other parameters", signature_.name);
  }
  return parameter(signature_.argument_count++);
}

int Builder::add_setting(Type type) {
  signature_.settings.push_back(signature_.add_parameter(type));
  return static_cast<int>(signature_.settings.size()) - 1;
}

void Builder::open_axes(int buffer, std::span<const int> axes, std::span<const int> nesting) {
  compiler::open_axes(signature_, buffer, axes, nesting);
}

int Builder::add_buffer(Buffer buffer) {
  signature_.buffers.push_back(std::move(buffer));
  return static_cast<int>(signature_.buffers.size()) - 1;
}

void Builder::set_results(std::span<const Value> values) {
  for (const Value value : values) {
    signature_.results.push_back(signature_.add_local(working_type(value.type)));
    emitter().store({.buffer = signature_.results.back()}, {}, value);
  }
}

Value Builder::constant(Type type, Scalar value) {
  const Value result = emitter().constant(type, value);
  constants_[result] = value;
  return result;
}

Value Builder::as_number(Value value) { return value.type == Type::Bool ? cast(value, Type::I32) : value; }

Value Builder::as_float(Value value) { return is_float(value.type) ? value : cast(value, default_float_); }

// Clamped rather than wrapped, so that a wide index that is out of range stays so.
Value Builder::as_index(Value value) {
  if (size_of(value.type) == 8)
    value = emitter().apply(Op::Min, value, emitter().number(value.type, std::numeric_limits<int32_t>::max()));
  if (value.type == Type::I64)
    value = emitter().apply(Op::Max, value, emitter().number(value.type, std::numeric_limits<int32_t>::min()));
  return cast(value, Type::I32);
}

Value Builder::doubt(Value value, Value subject, FaultSite site) {
  site.position = emitter().position();
  const auto number = static_cast<uint64_t>(add_fault_site(signature_, site));
  return emitter().emit(value.type, {.op = Op::Doubt, .operands = {value, subject}, .immediate = number});
}

Value Builder::bit_cast(Value value, Type type) {
  if (value.type == type) return value;
  if (size_of(value.type) != size_of(type) || value.type == Type::Bool || type == Type::Bool) {
    fail("bit_cast needs two types with the same number of bits but got {} and {}", name_of(value.type), name_of(type));
  }
  return emitter().emit(type, {.op = Op::Bitcast, .operands = {value}});
}

Value Builder::detach(Value value) { return emitter().emit(value.type, {.op = Op::Bitcast, .operands = {value}}); }

Value Builder::unary(Op op, Value a) {
  if (is_conversion(op) || info(op).arity != 1) fail<InternalError>("{} is no unary op", info(op).name);
  const bool rounds = op == Op::Floor || op == Op::Ceil || op == Op::Round;
  if (rounds && !is_float(a.type)) return a;
  if (info(op).domain == Domain::Floats) a = as_float(a);
  if (info(op).domain == Domain::Numbers) a = as_number(a);
  require_domain(op, a.type);
  return emitter().apply(op, a);
}

Value Builder::norm(std::span<const Value> values, Value extra) {
  Type type = extra.type;
  for (const Value value : values) type = promote(type, value.type);
  if (!is_float(type)) type = default_float_;
  std::vector<Value> operands = {cast(extra, type)};
  for (const Value value : values) operands.push_back(cast(value, type));
  return emitter().emit(type, {.op = Op::NormRoot, .operands = std::move(operands)});
}

Value Builder::binary(Op op, Value a, Value b) {
  if (info(op).arity != 2) fail<InternalError>("{} is no binary op", info(op).name);
  if (op == Op::Pow) return power(as_number(a), b);
  if (info(op).domain == Domain::Floats) {
    a = as_float(a);
    b = as_float(b);
  }
  Type type = promote(a.type, b.type);
  if (op == Op::Shl || op == Op::Shr) {
    require_domain(op, is_float(type) ? type : Type::I32);
    type = a.type;
  }
  if (type == Type::Bool && info(op).domain != Domain::Bits) type = Type::I32;
  a = cast(a, type);
  b = cast(b, type);
  if (is_float(type) && (op == Op::FloorDiv || op == Op::Mod)) return emitter().apply(op, a, b);
  require_domain(op, type);
  const Value result = emitter().apply(op, a, b);
  const bool may_divide_by_zero =
      (op == Op::FloorDiv || op == Op::Mod) && constants_.at(b).value_or(Scalar{}).bits == 0;
  return may_divide_by_zero ? doubt(result, b, {FaultSite::Kind::Division}) : result;
}

Value Builder::checked_binary(Op op, Value a, Value b) {
  const Value result = binary(op, a, b);
  if (is_float(result.type) || result.type == Type::Bool) return result;
  const Value wrapped = wraps(emitter(), op, cast(a, result.type), cast(b, result.type), result);
  return doubt(result, wrapped, {.kind = FaultSite::Kind::Overflow, .shape = std::string(name_of(result.type))});
}

bool Builder::has_shortcut(double exponent) {
  return exponent == 0.5 || (exponent == std::trunc(exponent) && std::abs(exponent) <= kLargestUnrolledExponent);
}

Value Builder::power(Value base, Value exponent) {
  const std::optional<Scalar> known = constants_.at(exponent);
  if (is_float(exponent.type)) base = cast(base, promote(base.type, exponent.type));
  if (known) {
    const double value = known->as_double(exponent.type);
    if (value < 0 && !is_float(base.type)) {
      fail("an integer cannot be raised to the negative power {}; make the base a float", value);
    }
    if (has_shortcut(value)) {
      return value == 0.5 ? emitter().apply(Op::Sqrt, base) : constant_power(base, static_cast<int64_t>(value));
    }
  }
  if (!is_float(base.type)) return integer_power(base, as_number(exponent));
  return emitter().apply(Op::Pow, base, cast(exponent, base.type));
}

Value Builder::constant_power(Value base, int64_t exponent) {
  Value product = emitter().number(base.type, 1);
  if (exponent < 0) {
    const Value value = emitter().apply(Op::Div, product, constant_power(base, -exponent));
    if (exponent == -1) return value;
    // That rounds less than a power of the reciprocal, but its adjoint on the way is the square of the result.
    const Value derivative = constant_power(emitter().apply(Op::Div, product, base), -exponent);
    return emitter().apply(Op::Graft, detach(value), derivative);
  }
  for (; exponent != 0; exponent /= 2) {
    if (exponent % 2 != 0) product = emitter().apply(Op::Mul, product, base);
    base = emitter().apply(Op::Mul, base, base);
  }
  return product;
}

// Square and multiply. A negative exponent gives zero, the true result truncated, unless the base is 1 or -1.
Value Builder::integer_power(Value base, Value exponent) {
  Emitter& e = emitter();
  const Value one = e.number(base.type, 1);
  const Value none = e.number(exponent.type, 0);
  const Variable product = e.declare(one);
  const Variable square = e.declare(base);
  const Variable rest = e.declare(e.apply(Op::Abs, exponent));
  Block body = e.region([&] {
    const Value odd = e.cast(e.apply(Op::And, e.get(rest), e.number(exponent.type, 1)), Type::Bool);
    e.set(product, e.apply(Op::Mul, e.get(product), e.select(odd, e.get(square), one)));
    e.set(square, e.apply(Op::Mul, e.get(square), e.get(square)));
    e.set(rest, e.apply(Op::Shr, e.get(rest), e.number(exponent.type, 1)));
    e.block().arguments = {task_.new_value(Type::I32)};
    e.block().yields = {e.apply(Op::Ne, e.get(rest), none)};
  });
  e.loop(e.number(Type::I32, 0), e.number(Type::I32, 8.0 * size_of(exponent.type)), std::move(body));
  const Value fraction =
      e.apply(Op::And, e.apply(Op::Lt, exponent, none), e.apply(Op::Ne, e.apply(Op::Abs, base), one));
  return e.select(fraction, e.number(base.type, 0), e.get(product));
}

Value Builder::select(Value condition, Value a, Value b) {
  const Type type = promote(a.type, b.type);
  const Value chosen = truth(condition);
  return emitter().select(chosen, cast(a, type), cast(b, type));
}

Value Builder::truth(Value value) {
  if (is_float(value.type)) {
    fail("a condition is {} but must be an integer or a comparison; write `x != 0`", name_of(value.type));
  }
  return cast(value, Type::Bool);
}

void Builder::begin_random_stream(std::vector<Value> indices) {
  indices.insert(indices.begin(), emitter().number(Type::I32, streams_begun_++));
  random_streams_.push_back({std::move(indices), emitter().declare(emitter().number(Type::U32, 0))});
}

// Counter-based: a draw is a hash of the launch, the iteration and the number of earlier draws, so that the reverse
// pass repeats it. Two 32-bit halves are hashed in turn, since vector units multiply those quickly.
Value Builder::random(Type type) {
  Emitter& e = emitter();
  if (signature_.seed_parameter < 0) signature_.seed_parameter = signature_.add_parameter(Type::U64);
  const Value seed = parameter(signature_.seed_parameter);
  const RandomStream& stream = random_streams_.back();
  Value low = e.cast(seed, Type::U32);
  Value high = e.cast(e.apply(Op::Shr, seed, e.number(Type::U64, 32)), Type::U32);
  const auto absorb = [&](Value word) {
    low = scramble(e, e.apply(Op::Xor, low, e.cast(word, Type::U32)));
    high = scramble(e, e.apply(Op::Add, high, low));
    std::swap(low, high);
  };
  // The launch's key is mixed on its own first, or a step in it and one in the first word would cancel. Any words
  // will do but zeros, which the hash leaves as they are.
  absorb(e.number(Type::U32, 0x9E3779B9));
  absorb(e.number(Type::U32, 0x7F4A7C15));
  for (const Value word : stream.key) absorb(word);
  absorb(e.get(stream.draws));
  e.set(stream.draws, e.apply(Op::Add, e.get(stream.draws), e.number(Type::U32, 1)));

  Value bits = low;
  if (size_of(type) == 8) {
    const Value upper = e.apply(Op::Shl, e.cast(low, Type::U64), e.number(Type::U64, 32));
    bits = e.apply(Op::Or, upper, e.cast(high, Type::U64));
  }
  if (type == Type::Bool) bits = e.apply(Op::Shr, bits, e.number(Type::U32, 31));
  if (!is_float(type)) return e.cast(bits, type);
  const int digits = type == Type::F16   ? kHalfDigits
                     : type == Type::F32 ? std::numeric_limits<float>::digits
                                         : std::numeric_limits<double>::digits;
  bits = e.apply(Op::Shr, bits, e.number(bits.type, 8 * size_of(bits.type) - digits));
  const Value whole = e.cast(e.cast(bits, type == Type::F64 ? Type::I64 : Type::I32), type);
  return e.apply(Op::Mul, whole, e.number(type, std::ldexp(1.0, -digits)));
}

void Builder::report(std::string format, std::span<const Value> values, bool fatal) {
  Message message{.format = std::move(format), .fatal = fatal, .position = emitter().position()};
  for (const Value value : values) message.types.push_back(working_type(value.type));
  message.fill(std::vector<Scalar>(values.size()));  // Refuses a bad format now, rather than in mid-launch.
  emitter().emit(
      {.op = Op::Report, .operands = {values.begin(), values.end()}, .immediate = signature_.messages.size()});
  signature_.messages.push_back(std::move(message));
}

const Buffer& Builder::buffer_of(Place place) const { return signature_.buffers.at(place.buffer); }

std::vector<Value> Builder::address(Place place, std::span<const Value> indices) {
  const Buffer& buffer = buffer_of(place);
  if (std::cmp_not_equal(indices.size(), buffer.layout.rank())) {
    fail("{} has {} axes but got {} indices", buffer.name, buffer.layout.rank(), indices.size());
  }
  if (place.plane != Plane::Primal && !buffer.has_gradient) fail("{} has no gradient", buffer.name);
  std::vector<Value> from_zero;
  for (Value index : indices) {
    if (is_float(index.type)) {
      fail("an index of {} is {} but must be an integer; convert it with int()", buffer.name, name_of(index.type));
    }
    const int32_t first = buffer.layout.axes()[from_zero.size()].first;
    index = as_index(index);
    from_zero.push_back(first == 0 ? index : emitter().apply(Op::Sub, index, emitter().number(Type::I32, first)));
  }
  return from_zero;
}

Value Builder::load(Place place, std::span<const Value> indices) {
  return emitter().load(buffer_of(place).type_on(place.plane), place, address(place, indices));
}

void Builder::store(Place place, std::span<const Value> indices, Value value) {
  const std::vector<Value> element = address(place, indices);
  emitter().store(place, element, cast(value, buffer_of(place).type_on(place.plane)));
}

Value Builder::entry_position(Value start, Value index, int length, int stride, std::string shape) {
  Emitter& e = emitter();
  index = as_index(index);
  const Value within = e.apply(Op::Lt, e.cast(index, Type::U32), e.number(Type::U32, length));
  const Value is_valid = e.apply(Op::And, within, e.apply(Op::Le, e.number(Type::I32, 0), start));
  const Value position = e.apply(Op::Add, start, e.apply(Op::Mul, index, e.number(Type::I32, stride)));
  return doubt(e.select(is_valid, position, e.number(Type::I32, -1)), index,
               {.kind = FaultSite::Kind::Entry, .extent = length, .shape = std::move(shape)});
}

void Builder::use_position(Value position) {
  const auto message = static_cast<uint64_t>(require_fault_message(signature_));
  emitter().emit({.op = Op::Report, .operands = {position}, .immediate = message});
}

std::pair<Op, Value> Builder::atomic_operand(Op combine, Type type, Value value) {
  if (!accepts(info(combine).domain, type)) {
    fail("cannot apply {} in place to a value of type {}", info(combine).name, name_of(type));
  }
  value = cast(value, type);
  return combine == Op::Sub ? std::pair(Op::Add, emitter().apply(Op::Neg, value)) : std::pair(combine, value);
}

Value Builder::atomic(Op combine, Place place, std::span<const Value> indices, Value value) {
  const auto [op, operand] = atomic_operand(combine, buffer_of(place).type_on(place.plane), value);
  return emitter().atomic(op, place, address(place, indices), operand);
}

// A variable that a parallel loop writes but did not declare lives in memory, where all iterations see it.
std::optional<Place> Builder::shared_place(Variable variable) {
  if (variable.id >= first_private_id_) return std::nullopt;
  if (!shared_[variable]) shared_[variable] = Place{.buffer = signature_.add_local(variable.type)};
  return shared_[variable];
}

void Builder::set(Variable variable, Value value) {
  shared_place(variable);
  emitter().set(variable, cast(value, variable.type));
}

Value Builder::atomic(Op combine, Variable variable, Value value) {
  if (const std::optional<Place> place = shared_place(variable)) return atomic(combine, *place, {}, value);
  const auto [op, operand] = atomic_operand(combine, variable.type, value);
  const Value old = get(variable);
  set(variable, emitter().apply(op, operand, old));
  return old;
}

Value Builder::loop_bound(Value bound) {
  Emitter& e = emitter();
  const Value narrow = cast(bound, Type::I32);
  if (bound.type == Type::I32 || size_of(bound.type) < 4) return narrow;
  const Value wide = cast(bound, Type::F64);
  const Value is_low = e.apply(Op::Lt, wide, e.number(Type::F64, std::numeric_limits<int32_t>::max() + 1.0));
  const Value is_high = e.apply(Op::Lt, e.number(Type::F64, std::numeric_limits<int32_t>::min() - 1.0), wide);
  return doubt(narrow, e.apply(Op::Not, e.apply(Op::And, is_low, is_high)), {FaultSite::Kind::Bound});
}

std::vector<Value> Builder::begin_for(std::span<const Range> ranges, bool serial, int block_size) {
  if (ranges.size() > kMaxAxes) fail("a loop has {} axes but may have at most {}", ranges.size(), kMaxAxes);
  std::vector<Value> bounds;
  for (const auto& [begin, end] : ranges) bounds.insert(bounds.end(), {loop_bound(begin), loop_bound(end)});
  const bool parallel = !serial && !ranges.empty() && flow_.at_top_level();
  const Scope whole = flow_.begin_scope();
  std::vector<Value> indices;
  if (parallel) {
    indices = flow_.begin_parallel(bounds);
    parallel_loop_ = {std::move(bounds), indices, block_size};
    first_private_id_ = task_.value_count;
    begin_random_stream(indices);
  } else {
    for (size_t i = 0; i < bounds.size(); i += 2) indices.push_back(flow_.begin_loop(bounds[i], bounds[i + 1]));
  }
  loops_.push_back({whole, flow_.begin_scope(), parallel ? 1 : ranges.size(), parallel});
  return indices;
}

void Builder::begin_while() {
  const Scope whole = flow_.begin_scope();
  flow_.begin_loop(emitter().number(Type::I64, 0),
                   emitter().constant(Type::I64, Scalar::of_int(Type::I64, std::numeric_limits<int64_t>::max())));
  loops_.push_back({whole, flow_.begin_scope(), 1, false});
}

const Builder::OpenLoop& Builder::innermost_loop() const {
  if (loops_.empty()) fail("there is no loop to leave");
  return loops_.back();
}

void Builder::break_loop() { flow_.leave(innermost_loop().whole); }

void Builder::continue_loop() { flow_.leave(innermost_loop().body); }

void Builder::end_loop() {
  const OpenLoop loop = innermost_loop();
  loops_.pop_back();
  flow_.end_scope();
  for (size_t level = 0; level < loop.depth; ++level) flow_.end_loop();
  if (loop.parallel) emitter().block().instructions.back().immediate = std::exchange(parallel_loop_, {})->block_size;
  flow_.end_scope();
  if (loop.parallel) {
    first_private_id_ = 0;
    random_streams_.pop_back();
  }
}

std::vector<Value> Builder::begin_subroutine(std::span<const Value> inputs) {
  subroutines_.push_back({task_.value_count, {inputs.begin(), inputs.end()}});
  flow_.begin_apart();
  std::vector<Value>& arguments = emitter().block().arguments;
  for (const Value input : inputs) arguments.push_back(task_.new_value(input.type));
  return arguments;
}

Subroutine Builder::end_subroutine(std::span<const Value> results) {
  OpenSubroutine open = std::move(subroutines_.back());
  subroutines_.pop_back();
  Block body = flow_.end_apart();
  body.yields.assign(results.begin(), results.end());
  move_shared_to_memory(body);
  Subroutine subroutine(task_, open.first_id, std::move(body), open.inputs);
  widen_halves(subroutine.task());
  return subroutine;
}

void Builder::move_shared_to_memory(Block& block) const {
  walk(block, [&](Instruction& instruction) {
    if (instruction.op != Op::Get && instruction.op != Op::Set) return;
    if (const std::optional<Place>& place = shared_.at(variable_of(instruction))) {
      instruction.op = instruction.op == Op::Get ? Op::Load : Op::Store;
      instruction.place = *place;
      instruction.immediate = 0;
    }
  });
}

Kernel Builder::finish() {
  move_shared_to_memory(task_.body);
  widen_halves(task_);
  std::ranges::transform(signature_.parameters, signature_.parameters.begin(), working_type);
  Kernel kernel{.signature = std::move(signature_)};
  kernel.tasks.push_back(std::move(task_));
  return kernel;
}

}  // namespace pullback::compiler
