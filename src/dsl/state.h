// What stands behind the public handles.
#pragma once

#include <memory>
#include <string_view>

#include "dsl/stripping.h"
#include "pullback/kernels/runtime.h"
#include "runtime/diagnostics/chain_watch.h"

namespace pullback::kernels::detail {

using compiler::Plane;
using compiler::Scalar;
using compiler::Type;

struct RuntimeState {
  explicit RuntimeState(const RuntimeOptions& options);
  RuntimeState(const RuntimeState&) = delete;
  RuntimeState& operator=(const RuntimeState&) = delete;
  /// Waits for the device. An error that nobody has heard becomes a warning.
  ~RuntimeState();

  /// The runtime, for something that only the host can do. Throws while a kernel is being built, where it would happen
  /// once and not at each launch.
  runtime::Session& host(std::string_view action);
  /// Calls `use(host(action))`, and then shows the warnings, even if it throws. On a GPU any call may bring those of
  /// earlier launches.
  template <class Use>
  void on_host(std::string_view action, const Use& use) {
    runtime::Session& session = host(action);
    try {
      use(session);
    } catch (...) {
      show_warnings_without_throwing();
      throw;
    }
    show_warnings();
  }
  void show_warnings();
  void show_warnings_without_throwing() noexcept;

  runtime::Session runtime;
  runtime::ChainWatch chains{runtime};
  Stripping stripping;
  std::function<void(const std::string&)> on_warning;
};

struct FieldState {
  std::shared_ptr<RuntimeState> owner;
  std::shared_ptr<runtime::Field> field;
  Plane plane;
  DType dtype;
  Shape shape;
  Shape element;
};

struct Access {
  static const FieldState& state(const AnyField& field) { return *field.state_; }
  static AnyField make(FieldState state) { return AnyField(std::make_shared<const FieldState>(std::move(state))); }
  static void copy_in(const AnyField& field, const void* elements) { field.copy_in(elements, field.size()); }
  static void copy_out(const AnyField& field, void* elements) { field.copy_out(elements); }
};

/// Refuses a field of another runtime, and a `grad()` or `dual()`.
const std::shared_ptr<runtime::Field>& own_field(const RuntimeState& owner, std::string_view caller,
                                                 std::string_view argument, const AnyField& field);

compiler::Layout row_major(const Shape& shape, int components);
Type type_of(DType dtype);
/// Number `index` of an array of `type`.
Scalar read_number(Type type, const void* numbers, int index);

compiler::SourcePosition position_of(Where where);
/// Runs `action`. If it refuses something, adds the line that `where` then holds to the message.
void naming_line(const Where& where, const std::function<void()>& action);

}  // namespace pullback::kernels::detail
