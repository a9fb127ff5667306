#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

#include "core/fail.h"
#include "core/machine.h"
#include "core/rounding.h"
#include "ops/testing/values.h"
#include "pullback/tensor.h"

namespace pullback {

/// A dense tensor of zeros that starts or ends at a page which may not be touched, so that a stray read crashes.
class Fenced {
 public:
  Fenced(DType dtype, const Shape& shape, bool ends_at_fence) : tensor_(nullptr, dtype, shape) {
    const auto page = static_cast<int64_t>(page_size());
    const int64_t bytes = element_count(shape) * static_cast<int64_t>(size_of(dtype));
    const int64_t usable = round_up(bytes, page);
    length_ = usable + 2 * page;
    mapping_ = static_cast<std::byte*>(mmap(nullptr, length_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (mapping_ == MAP_FAILED || (usable != 0 && mprotect(mapping_ + page, usable, PROT_READ | PROT_WRITE) != 0))
      fail<OutOfMemory>("cannot map {} bytes", length_);
    tensor_.data = mapping_ + page + (ends_at_fence ? usable - bytes : 0);
  }
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;
  ~Fenced() { munmap(mapping_, length_); }

  operator Tensor() const { return tensor_; }

 private:
  Tensor tensor_;
  std::byte* mapping_;
  size_t length_;
};

}  // namespace pullback
