// What the templates call in the library. Nothing here is for users.
//
// A kernel's lambda runs once, and each of these calls appends to the kernel that its thread is building. Values are
// handles, so the templates only work out types. A `Where` without a line keeps the last position.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <span>
#include <string_view>

#include "pullback/export.h"
#include "pullback/kernels/types.h"

namespace pullback::kernels::detail {

/// Variables of the kernel being built, one for each number of a value.
struct Local {
  uint64_t region = 0;  ///< The body that declared them. No two have the same number, even in different kernels.
  int first = 0;
  Kind kind = {DType::Int32, 0};
  Where made = {};
};

/// A run-time value, or plain numbers that outlive the call.
struct Operand {
  Kind kind;
  const Local* local = nullptr;
  const void* numbers = nullptr;
};

/// Something that can be assigned to: a variable, an element of a field, or an entry of either.
struct Target {
  Local base;  ///< The variables, or the field's indices.
  int buffer = -1;
  int plane = 0;
  Kind whole = base.kind;
  int count = whole.count;
  int offset = 0;
  Local run_time_offset = {};  ///< Stands for `offset` unless it is empty. Negative when out of range.
};

/// Converts and copies. A single number is repeated, and none gives zeros.
PULLBACK_API Local declare(Kind kind, std::initializer_list<Operand> parts, Where where);
PULLBACK_API Local unary(std::string_view op, Kind result, Operand a, Where where);
PULLBACK_API Local binary(std::string_view op, Kind result, Operand a, Operand b, Where where);
PULLBACK_API Local compare(std::string_view op, Operand a, Operand b, Where where);
PULLBACK_API Local select(Kind result, Operand condition, Operand a, Operand b, Where where);
PULLBACK_API Local random(Kind result, Where where);
/// The product of a `rows` by n matrix and one with n rows. A single number for `b` is a column of it.
PULLBACK_API Local contract(Kind result, int rows, Operand a, Operand b, Where where);
PULLBACK_API Local length(Kind result, Operand a, Where where);
/// Number i of the result is number `order[i]` of `a`.
PULLBACK_API Local permute(Operand a, std::span<const int> order, Where where);

PULLBACK_API Target entry_of(const Target& target, int length, Operand index, Where where);
PULLBACK_API Local load(const Target& target, Where where);
PULLBACK_API void store(const Target& target, Operand value, Where where);
/// Gives the old value.
PULLBACK_API Local atomic(std::string_view op, const Target& target, Operand value, Where where);
/// A plain load, `op` and store.
PULLBACK_API void modify(std::string_view op, const Target& target, Operand value, Where where);

struct Bounds {
  Local begin;
  Local end;
};
/// Where a function was opened.
struct Exit {
  uint64_t region;
  size_t scope;
};
using Body = std::function<void()>;

PULLBACK_API void branch(Operand condition, const Body& then, const Body& otherwise, Where where);
/// `arity` is the number of indices that `body` takes.
PULLBACK_API void for_loop(std::span<const Bounds> axes, bool serial, size_t arity,
                           const std::function<void(std::span<const Local>)>& body, Where where);
PULLBACK_API void while_loop(const std::function<Local()>& condition, const Body& body, Where where);
PULLBACK_API void function(const std::function<void(Exit)>& body, Where where);
PULLBACK_API void leave(Exit exit, Where where);

template <Plain T>
Operand operand(const T& numbers) {
  return {.kind = kind_of<T>, .numbers = &numbers};
}
inline Operand operand(const Local& local) { return {.kind = local.kind, .local = &local}; }
template <class T>
Operand operand(const Var<T>& value) {
  return operand(value.local_);
}

/// A parameter that takes whatever `Fills` a `T`, and notes the caller's line. Operators cannot have default
/// arguments, but this conversion can.
template <class T>
struct Input {
  template <Fills<T> Given>
  Input(const Given& given, Where caller = Where::current()) : value(operand(given)), where(caller) {}

  Operand value;
  Where where;
};

/// The same for an index or a condition.
struct IntegerInput : Input<int> {
  template <Integer Given>
  IntegerInput(const Given& given, Where caller = Where::current()) : Input(given, caller) {}
};

/// The same for exactly a `Var<T>`.
template <class T>
struct Located : Input<T> {
  Located(const Var<T>& given, Where caller = Where::current()) : Input<T>(given, caller) {}
};

template <class>
inline constexpr bool kNever = false;

}  // namespace pullback::kernels::detail
