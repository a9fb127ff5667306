#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>

#include "core/fail.h"

namespace pullback {

/// Up to `kMost` items that need no destructor, without the heap: allocations were most of the cost of a small call.
template <class T, size_t kMost>
class ShortList {
 public:
  ShortList() {}
  ShortList(std::initializer_list<T> items) {
    for (const T& item : items) push_back(item);
  }
  ShortList(const ShortList& other) { assign(other); }
  ShortList& operator=(const ShortList& other) {
    if (this != &other) assign(other);
    return *this;
  }

  T& push_back(const T& item) {
    if (size_ == kMost) fail<InternalError>("a list of at most {} items is full", kMost);
    return *std::construct_at(&items_[size_++], item);
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return items_; }
  T* end() { return items_ + size_; }
  T& back() { return items_[size_ - 1]; }
  const T* begin() const { return items_; }
  const T* end() const { return items_ + size_; }
  const T& operator[](size_t index) const { return items_[index]; }

 private:
  void assign(const ShortList& other) {
    size_ = other.size_;
    std::uninitialized_copy_n(other.items_, size_, items_);
  }

  size_t size_ = 0;
  union {  // Leaves the unused items unconstructed.
    T items_[kMost];
  };
};

}  // namespace pullback
