#include "dsl/trace.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "core/fail.h"
#include "core/scope_exit.h"

namespace pullback::kernels::detail {
namespace {

thread_local Trace* active_trace = nullptr;

uint64_t new_region() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

// Containers and `std::swap` copy values too, and their lines would mean nothing to the user.
bool is_users(Where where) {
  const std::string_view file = where.file_name();
  const bool ours = file.find("pullback/kernels/") != file.npos && file.ends_with(".h");
  return where.line() != 0 && !ours && file.find("/include/c++/") == file.npos;
}

}  // namespace

Trace::Trace(RuntimeState& owner, const std::string& name, Where where)
    : owner_(owner), name_(name), builder_(name), position_(where), regions_{new_region()} {
  builder_.set_position(position_of(where));
  active_trace = this;
}

Trace::~Trace() { active_trace = nullptr; }

const Trace* Trace::active() { return active_trace; }

Trace& Trace::at(Where where) {
  if (active_trace == nullptr) {
    fail(
        "a Var, an element such as x(i), or a branch or loop is used outside any kernel; on the host, use plain "
        "numbers and a field's get() and set(){}",
        is_users(where) ? "\n" + position_of(where).to_string() : "");
  }
  Trace& trace = *active_trace;
  trace.require_whole();
  if (is_users(where)) trace.position_ = where;
  trace.builder_.set_position(position_of(trace.position_));
  return trace;
}

void Trace::require_whole() const {
  if (broken_) {
    fail(
        "kernel {} caught an exception from the body of a branch or loop, which is therefore half built; let it "
        "leave the kernel",
        name_);
  }
}

std::vector<Local> Trace::add_parameters(std::span<const Parameter> parameters) {
  std::vector<Local> locals(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].rank) continue;
    Values values(parameters[i].kind.count);
    for (compiler::Value& value : values) value = builder_.add_parameter(type_of(parameters[i].kind.dtype));
    locals[i] = hold(parameters[i].kind.dtype, values);
  }
  // The lengths of arrays come after all the arguments.
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].rank) locals[i] = add_array(parameters[i], i);
  }
  return locals;
}

Local Trace::add_array(const Parameter& parameter, size_t position) {
  const Type type = type_of(parameter.kind.dtype);
  const std::string name = fmt::format("argument {}", position + 1);
  std::vector<int> axes(parameter.rank.value_or(0));
  std::iota(axes.begin(), axes.end(), 0);
  const compiler::Layout layout = row_major(Shape(axes.size(), 1), parameter.kind.count);
  const int buffer =
      builder_.add_buffer({.name = name, .type = type, .layout = layout, .has_gradient = is_float(type)});
  builder_.open_axes(buffer, axes, axes);
  arrays_.push_back({name, parameter, static_cast<int>(builder_.signature().settings.size())});
  for (size_t axis = 0; axis < axes.size(); ++axis) builder_.add_setting(Type::I32);
  return {.region = innermost_region(), .first = buffer, .kind = parameter.kind, .made = position_};
}

ArrayParameter& Trace::array(const Local& handle) {
  require_visible(handle);
  return arrays_[handle.first];
}

// Wide indices stay wide, so that one that is out of range cannot wrap into it.
Local Trace::hold_indices(std::initializer_list<Operand> indices) {
  const bool wide = std::ranges::any_of(indices, [](const auto& index) { return size_of(index.kind.dtype) == 8; });
  Values values;
  for (const Operand& index : indices) values.push_back(read(index).front());
  return hold(wide ? DType::Int64 : DType::Int32, values);
}

Local Trace::hold(DType dtype, const Values& values) {
  const Local local{.region = innermost_region(),
                    .first = static_cast<int>(variables_.size()),
                    .kind = {dtype, static_cast<int>(values.size())},
                    .made = position_};
  for (const compiler::Value value : values)
    variables_.push_back(builder_.declare(builder_.cast(value, type_of(dtype))));
  return local;
}

bool Trace::is_open(uint64_t region) const { return std::ranges::binary_search(regions_, region); }

void Trace::require_visible(const Local& local) const {
  if (is_open(local.region)) return;
  fail("kernel {} uses a value from {}:{} {}", name_, local.made.file_name(), local.made.line(),
       local.region < regions_.front()
           ? "that belongs to another kernel; pass it through a field or an argument"
           : "after the end of the branch, loop or function that made it; declare a Var before that, and assign to it");
}

compiler::Variable Trace::variable(const Local& local, int index) const {
  require_visible(local);
  return variables_[local.first + index];
}

Values Trace::read(const Operand& operand, int count) {
  const Type type = type_of(operand.kind.dtype);
  Values values;
  for (int i = 0; i < operand.kind.count; ++i) {
    values.push_back(operand.local != nullptr ? builder_.get(variable(*operand.local, i))
                                              : builder_.constant(type, read_number(type, operand.numbers, i)));
  }
  return values.size() == 1 ? Values(count, values.front()) : values;
}

Values Trace::read_as(Type type, const Operand& operand, int count) {
  Values values = read(operand, count);
  for (compiler::Value& value : values) value = builder_.cast(value, type);
  return values;
}

compiler::Value Trace::integer(int64_t number) {
  return builder_.constant(Type::I32, Scalar::of_int(Type::I32, number));
}

void Trace::construct(const Body& body) {
  try {
    body();
  } catch (...) {
    broken_ = true;
    throw;
  }
}

void Trace::region(const Body& body) {
  regions_.push_back(new_region());
  const ScopeExit close([&] { regions_.pop_back(); });
  body();
  require_whole();
}

void Trace::differentiated_region(const Body& body) {
  if (open_functions_++ == 0) functions_.emplace_back();
  region(body);
  --open_functions_;
}

void Trace::note_access(const Target& target, bool writes) {
  if (open_functions_ != 0 && target.buffer >= 0) functions_.back()[target.buffer] |= writes;
}

int Trace::buffer_of(const FieldState& field) {
  if (field.owner.get() != &owner_) {
    fail("kernel {} uses {}, a field of another runtime; make them both with one", name_, field.field->name());
  }
  for (const auto& [known, buffer] : buffers_) {
    if (known == field.field) return buffer;
  }
  return buffers_.emplace_back(field.field, builder_.add_buffer(field.field->buffer())).second;
}

ArrayKernel Trace::finish() {
  require_whole();
  std::vector<std::shared_ptr<runtime::Field>> fields;
  fields.reserve(buffers_.size());
  for (const auto& [field, buffer] : buffers_) fields.push_back(field);
  return {builder_.finish(), std::move(arrays_), std::move(fields), std::move(functions_)};
}

Op op_named(std::string_view name) {
  if (const std::optional<Op> op = compiler::find_op(name)) return *op;
  fail<InternalError>("the kernel headers ask for an op named {}, which this library lacks", name);
}

}  // namespace pullback::kernels::detail
