#pragma once

#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "pullback/kernels/var.h"
#include "pullback/tensor.h"

namespace pullback::kernels {
namespace detail {

struct FieldState;
struct Access;

template <class T>
Shape element_shape() {
  Shape shape;
  if constexpr (!Number<T>) {
    shape = element_shape<typename Traits<T>::Entry>();
    shape.insert(shape.begin(), Traits<T>::kLength);
  }
  return shape;
}

}  // namespace detail

/// A `Field` of any element type. Fields are handles: copies share the memory, and keep it and the runtime alive.
class PULLBACK_API AnyField {
 public:
  // Declared so that there is no move, which would leave an empty handle.
  AnyField(const AnyField&) = default;
  AnyField& operator=(const AnyField&) = default;

  const std::string& name() const;
  const Shape& shape() const;
  /// The number of elements.
  size_t size() const;
  bool needs_grad() const;

 protected:
  AnyField gradient_view() const;
  AnyField dual_view() const;
  detail::Target locate(std::initializer_list<detail::Operand> indices, detail::Where where) const;
  void read(const Shape& indices, void* element) const;
  void write(const Shape& indices, const void* element) const;
  void fill_with(const void* element) const;
  void copy_out(void* elements) const;
  void copy_in(const void* elements, size_t count) const;

 private:
  friend struct detail::Access;
  explicit AnyField(std::shared_ptr<const detail::FieldState> state) : state_(std::move(state)) {}

  std::shared_ptr<const detail::FieldState> state_;
};

/// A dense array of numbers, `Vector`s or `Matrix`es, made by `Runtime::field`. All zero at first.
template <class T>
class Field : public AnyField {
  static_assert(detail::Plain<T> && sizeof(T) == sizeof(detail::ScalarOf<T>) * detail::kind_of<T>.count);

 public:
  /// In a kernel: an element, given one integer for each axis.
  template <detail::Integer... Rest>
  Element<T> operator()(detail::IntegerInput first, const Rest&... rest) const {
    return {locate({first.value, detail::operand(rest)...}, first.where), first.where};
  }
  Element<T> operator()(detail::Where where = detail::Where::current()) const { return {locate({}, where), where}; }

  /// What a tape's backward pass leaves: the derivative of the loss by each element.
  Field grad() const { return Field(gradient_view()); }
  /// What forward mode leaves: the derivative of each element along the seed. That of `grad()` is a Hessian-vector
  /// product if a tape ran inside forward mode; ask for it on the host, afterwards.
  Field dual() const { return Field(dual_view()); }

  // The rest is for the host, outside kernels. Indices are checked, and copies are in row-major order.

  T get(const Shape& indices = {}) const {
    T element;
    read(indices, &element);
    return element;
  }
  void set(const Shape& indices, const T& element) const { write(indices, &element); }
  void fill(const T& element) const { fill_with(&element); }

  void copy_from(std::span<const T> elements) const { copy_in(elements.data(), elements.size()); }
  void copy_from(std::initializer_list<T> elements) const { copy_in(elements.begin(), elements.size()); }
  std::vector<T> to_vector() const {
    // A vector<bool> has no array to copy into.
    constexpr bool kPacked = std::same_as<T, bool>;
    std::vector<std::conditional_t<kPacked, uint8_t, T>> elements(size());
    copy_out(elements.data());
    if constexpr (kPacked) {
      return {elements.begin(), elements.end()};
    } else {
      return elements;
    }
  }

 private:
  friend class Runtime;
  explicit Field(const AnyField& field) : AnyField(field) {}
};

}  // namespace pullback::kernels
