// Array parameters, through which one kernel serves many fields and shapes, and the caller's own memory.
#pragma once

#include <ranges>
#include <variant>

#include "pullback/kernels/field.h"

namespace pullback::kernels {

/// An `Array` of any element type and rank.
class PULLBACK_API AnyArray {
 public:
  int rank() const { return rank_; }
  Int length(int axis = 0, detail::Where where = detail::Where::current()) const;

 protected:
  AnyArray(const detail::Local& handle, int rank) : handle_(handle), rank_(rank) {}

  AnyArray gradient_view(detail::Where where) const;
  AnyArray dual_view(detail::Where where) const;
  detail::Target locate(std::initializer_list<detail::Operand> indices, detail::Where where) const;

 private:
  AnyArray view(int plane, detail::Where where) const;

  detail::Local handle_;  ///< Its `first` is the array's number among the kernel's.
  int rank_;
  int plane_ = 0;
};

/// A kernel's parameter with `kRank` axes, whose lengths and elements come with each launch. It is indexed as a field
/// is, and exists only inside its kernel.
template <class T, int kRank = 1>
class Array : public AnyArray {
  static_assert(detail::Plain<T> && kRank >= 0);

 public:
  explicit Array(const detail::Local& handle) : AnyArray(handle, kRank) {}

  template <detail::Integer... Rest>
  Element<T> operator()(detail::IntegerInput first, const Rest&... rest) const {
    static_assert(1 + sizeof...(Rest) == kRank, "an array takes one index for each axis");
    return {locate({first.value, detail::operand(rest)...}, first.where), first.where};
  }
  Element<T> operator()(detail::Where where = detail::Where::current()) const {
    static_assert(kRank == 0, "an array takes one index for each axis");
    return {locate({}, where), where};
  }

  /// A kernel that calls one of these can only be given a field with a gradient.
  Array grad(detail::Where where = detail::Where::current()) const { return Array(gradient_view(where)); }
  Array dual(detail::Where where = detail::Where::current()) const { return Array(dual_view(where)); }

 private:
  explicit Array(const AnyArray& array) : AnyArray(array) {}
};

namespace detail {

using ArraySource = std::variant<AnyField, Tensor>;

template <class Range, class T>
concept RangeOf = std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
                  std::same_as<std::ranges::range_value_t<Range>, T>;

}  // namespace detail

/// What a caller may pass for an `Array<T, kRank>`. A field is used in place, with its gradient. The caller's own
/// memory has no gradient: it is copied in, and back out if the kernel writes it, before the call returns.
template <class T, int kRank>
class ArrayArgument {
 public:
  ArrayArgument(const Field<T>& field) : source_(field) {}
  /// Dense, and with the axes of a vector or matrix element as its last ones.
  ArrayArgument(const Tensor& tensor) : source_(tensor) {}
  /// Such as a `std::vector` or a `std::span`.
  template <detail::RangeOf<T> Range>
    requires(kRank == 1)
  ArrayArgument(Range&& elements) : source_(over(std::ranges::data(elements), std::ranges::ssize(elements))) {}

  const detail::ArraySource& source() const { return source_; }

 private:
  template <class MaybeConst>
  static Tensor over(MaybeConst* first, int64_t count) {
    Shape shape = detail::element_shape<T>();
    shape.insert(shape.begin(), count);
    return {first, detail::kind_of<T>.dtype, std::move(shape)};
  }

  detail::ArraySource source_;
};

}  // namespace pullback::kernels
