#include "dsl/state.h"

#include <cstdio>
#include <numeric>

#include "core/fail.h"
#include "dsl/open_session.h"
#include "dsl/trace.h"

namespace pullback::kernels::detail {
namespace {

void show(const std::function<void(const std::string&)>& on_warning, const std::string& message) {
  if (on_warning) return on_warning(message);
  std::fprintf(stderr, "pullback: warning: %s\n", message.c_str());
}

template <class Exception>
[[noreturn]] void throw_at(const Exception& error, Where where) {
  fail<Exception>("{}\n{}", error.what(), position_of(where).to_string());
}

}  // namespace

RuntimeState::RuntimeState(const RuntimeOptions& options)
    : runtime(open_session(options, [&](const std::string& message) { show(options.on_warning, message); })),
      on_warning(options.on_warning) {}

RuntimeState::~RuntimeState() {
  try {
    runtime.device().finish();
  } catch (const std::exception& error) {
    runtime.warnings().add(std::string("a launch failed, and nothing waited for it: ") + error.what());
  }
  show_warnings_without_throwing();
}

runtime::Session& RuntimeState::host(std::string_view action) {
  if (const Trace* trace = Trace::active()) {
    fail("{} is for the host, but was called inside kernel {}; there, index fields as x(i) and call plain functions",
         action, trace->name());
  }
  return runtime;
}

void RuntimeState::show_warnings() {
  for (const std::string& message : runtime.warnings().take()) show(on_warning, message);
}

void RuntimeState::show_warnings_without_throwing() noexcept {
  for (const std::string& message : runtime.warnings().take()) {
    try {
      show(on_warning, message);
    } catch (...) {
      show(nullptr, message);
    }
  }
}

const std::shared_ptr<runtime::Field>& own_field(const RuntimeState& owner, std::string_view caller,
                                                 std::string_view argument, const AnyField& field) {
  const FieldState& state = Access::state(field);
  if (state.owner.get() != &owner) {
    fail("{}: {} is {}, a field of another runtime; make them all with one", caller, argument, field.name());
  }
  if (state.plane != Plane::Primal) {
    fail("{}: {} is {}.{}() but must be a field itself", caller, argument, field.name(),
         state.plane == Plane::Dual ? "dual" : "grad");
  }
  return state.field;
}

compiler::Layout row_major(const Shape& shape, int components) {
  std::vector<int> nesting(shape.size());
  std::iota(nesting.begin(), nesting.end(), 0);
  return {shape, Shape(shape.size()), nesting, components};
}

Type type_of(DType dtype) {
  switch (dtype) {
    case DType::Bool: return Type::Bool;
    case DType::Int8: return Type::I8;
    case DType::Int16: return Type::I16;
    case DType::Int32: return Type::I32;
    case DType::Int64: return Type::I64;
    case DType::UInt8: return Type::U8;
    case DType::UInt16: return Type::U16;
    case DType::UInt32: return Type::U32;
    case DType::UInt64: return Type::U64;
    case DType::Float32: return Type::F32;
    case DType::Float64: return Type::F64;
    default: fail<InternalError>("kernels have no type {}", name_of(dtype));
  }
}

Scalar read_number(Type type, const void* numbers, int index) {
  return Scalar::read(type, static_cast<const std::byte*>(numbers) + ptrdiff_t{index} * size_of(type));
}

compiler::SourcePosition position_of(Where where) { return {where.file_name(), static_cast<int>(where.line())}; }

void naming_line(const Where& where, const std::function<void()>& action) {
  try {
    action();
  } catch (const OutOfRange& error) {
    throw_at(error, where);
  } catch (const InvalidArgument& error) {
    throw_at(error, where);
  } catch (const Unsupported& error) {
    throw_at(error, where);
  }
}

}  // namespace pullback::kernels::detail
