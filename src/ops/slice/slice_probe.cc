// Lets tests/test_slice_numpy.py try slices. Each line of input holds a shape, begin, end and strides, each after its
// length, and then the five masks. The answer is a line of JSON: y's shape, y for x = 1, 2, 3..., and grad_x for
// grad_y = y; or the error.

#include <fmt/ranges.h>

#include <iostream>
#include <numeric>
#include <vector>

#include "ops/testing/values.h"
#include "pullback/pullback.h"

namespace pullback {
namespace {

std::istream& operator>>(std::istream& input, Shape& list) {
  size_t length = 0;
  input >> length;
  list.resize(length);
  for (int64_t& number : list) input >> number;
  return input;
}

void answer(const Shape& shape, const Slice& slice) {
  const Shape sliced = sliced_shape(shape, slice);
  std::vector<int32_t> x(element_count(shape));
  std::iota(x.begin(), x.end(), 1);
  std::vector<int32_t> y(element_count(sliced), -1);
  std::vector<int32_t> grad_x(x.size(), -1);
  strided_slice({{x.data(), shape}, slice, {y.data(), sliced}});
  strided_slice_backward({{y.data(), sliced}, slice, {grad_x.data(), shape}});
  fmt::print("{{\"shape\": {}, \"y\": {}, \"grad_x\": {}}}\n", sliced, y, grad_x);
}

void answer_all() {
  Shape shape;
  Slice slice;
  while (std::cin >> shape >> slice.begin >> slice.end >> slice.strides >> slice.begin_mask >> slice.end_mask >>
         slice.ellipsis_mask >> slice.new_axis_mask >> slice.shrink_axis_mask) {
    try {
      answer(shape, slice);
    } catch (const InvalidArgument& error) {
      fmt::print("{{\"error\": \"{}\"}}\n", error.what());
    }
  }
}

}  // namespace
}  // namespace pullback

int main() { pullback::answer_all(); }  // NOLINT(bugprone-exception-escape): a crash fails the test, as it should.
