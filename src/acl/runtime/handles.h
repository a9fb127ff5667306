// The handles that C callers hold.
//
// A handle is not an address but a number, made of the object's kind and a serial that is never used again. So a
// destroyed handle cannot come to mean a newer object, nothing that the caller passes is dereferenced, and each misuse
// has its own message. Lookups share ownership: an object outlives the calls that are using it.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "acl/base/call_site.h"

namespace pullback::acl {

/// An object that has a handle names its kind in a constant `kKind`.
enum class HandleKind {
  Context,
  Stream,
  Event,
  Tensor,
  Scalar,
  IntArray,
  FloatArray,
  BoolArray,
  TensorList,
  ScalarList,
  Executor,
};

namespace detail {
enum class Lookup { Keep, Remove };
void* add_handle(HandleKind kind, std::shared_ptr<void> object);
std::shared_ptr<void> look_up(HandleKind kind, const void* handle, Lookup lookup);
[[noreturn]] void refuse_handle(HandleKind kind, const void* handle, std::string_view name);
std::vector<std::shared_ptr<void>> live_objects(HandleKind kind);

template <class Object>
std::shared_ptr<Object> require(const void* handle, std::string_view name, Lookup lookup) {
  std::shared_ptr<void> object = look_up(Object::kKind, handle, lookup);
  if (!object) refuse_handle(Object::kKind, handle, name);
  return std::static_pointer_cast<Object>(std::move(object));
}
}  // namespace detail

template <class Object>
void* add_handle(std::shared_ptr<Object> object) {
  return detail::add_handle(Object::kKind, std::move(object));
}

/// Null unless `handle` is a live handle of that kind.
template <class Object>
std::shared_ptr<Object> try_find(const void* handle) {
  return std::static_pointer_cast<Object>(detail::look_up(Object::kKind, handle, detail::Lookup::Keep));
}

/// Refuses a null, destroyed or foreign handle, calling it `name`.
template <class Object>
std::shared_ptr<Object> find(const void* handle, std::string_view name) {
  return detail::require<Object>(handle, name, detail::Lookup::Keep);
}

/// As `find`, and ends the handle's life.
template <class Object>
std::shared_ptr<Object> take(const void* handle, std::string_view name) {
  return detail::require<Object>(handle, name, detail::Lookup::Remove);
}

/// Ends the handle's life, and says whether it had one.
template <class Object>
bool drop(const void* handle) {
  return detail::look_up(Object::kKind, handle, detail::Lookup::Remove) != nullptr;
}

template <class Object>
std::vector<std::shared_ptr<Object>> live_objects() {
  std::vector<std::shared_ptr<Object>> objects;
  for (const auto& object : detail::live_objects(Object::kKind)) {
    objects.push_back(std::static_pointer_cast<Object>(object));
  }
  return objects;
}

struct LiveHandle {
  const void* handle;
  std::string_view type;
  CallSite created_at;
};

/// By kind, and then the oldest first.
std::vector<LiveHandle> live_handles();

}  // namespace pullback::acl
