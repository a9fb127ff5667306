#pragma once

#include <gtest/gtest.h>

#include <array>
#include <numeric>
#include <string>
#include <vector>

#include "compiler/ir/builder.h"
#include "compiler/ir/printer.h"
#include "compiler/lower.h"

namespace pullback::compiler {

/// A kernel with a time step `t` and float fields x[16], y[16], path[8, 16] and loss[], open in a loop over 16.
class KernelTest : public testing::Test {
 protected:
  Place field(const char* name, const std::vector<int64_t>& shape) {
    std::vector<int> nesting(shape.size());
    std::iota(nesting.begin(), nesting.end(), 0);
    return {b.add_buffer({name, Type::F32, Layout(shape, std::vector<int64_t>(shape.size()), nesting, 1), true})};
  }
  Value whole(int number) { return b.constant(Type::I32, Scalar::of_int(Type::I32, number)); }
  Value real(double number) { return b.constant(Type::F32, Scalar::of_float(Type::F32, number)); }
  Value plus(Value value, int number) { return b.binary(Op::Add, value, whole(number)); }
  Value begin_for(int end) { return b.begin_for(std::array{Builder::Range(whole(0), whole(end))})[0]; }
  Value load(Place place, const std::vector<Value>& indices) { return b.load(place, indices); }
  void store(Place place, const std::vector<Value>& indices, Value value) { b.store(place, indices, value); }
  Value add(Place place, const std::vector<Value>& indices, Value value) {
    return b.atomic(Op::Add, place, indices, value);
  }

  Task& lowered() {
    b.end_loop();
    kernel = b.finish();
    lower(kernel);
    return kernel.tasks.back();
  }
  std::string show(const Task& task) const { return print(kernel.signature, task); }

  Builder b{"test"};
  Value t = b.add_parameter(Type::I32);
  Place x = field("x", {16});
  Place y = field("y", {16});
  Place path = field("path", {8, 16});
  Place loss = field("loss", {});
  Value i = begin_for(16);
  Kernel kernel;
};

}  // namespace pullback::compiler
