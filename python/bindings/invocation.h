#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "arrays.h"
#include "pullback/plan.h"
#include "pullback/tensor.h"

namespace pullback::python {

/// How Python calls an operator: with its parameters by position, and then `out`.
struct Interface {
  const char* name;
  std::vector<std::string_view> parameters;
  /// One is returned as it is and several as a tuple. If there is a parameter `wrt`, it chooses among them.
  std::vector<std::string_view> results;
};

/// One call from Python. It converts the arguments, provides the results, and keeps both alive. What is wrong with a
/// tensor is left for the operator's plan to say.
class Invocation {
 public:
  Invocation(const Interface& interface, const nb::args& arguments);

  nb::handle operator[](std::string_view name) const;

  Tensor input(std::string_view name);
  std::optional<Tensor> optional_input(std::string_view name);
  /// A number as a tensor of one element, or nothing for `None`.
  std::optional<Tensor> optional_scalar(std::string_view name, DType dtype);
  double real(std::string_view name) const;
  int64_t integer(std::string_view name) const { return integer(name, (*this)[name]); }
  int64_t integer(std::string_view name, nb::handle value) const;
  Shape integers(std::string_view name) const { return integers(name, (*this)[name]); }
  Shape optional_integers(std::string_view name) const { return (*this)[name].is_none() ? Shape() : integers(name); }
  Shape integers(std::string_view name, nb::handle values) const;
  /// The position of a string among `choices`.
  size_t choice(std::string_view name, std::initializer_list<std::string_view> choices) const;

  /// The caller's array for this result, or else a new one, whose axes lie in memory as those of `order` do.
  Tensor output(std::string_view name, DType dtype, const Shape& shape, const Tensor* order = nullptr);
  Tensor output(std::string_view name, const Tensor& like) { return output(name, like.dtype, like.shape); }
  /// The result `grad_X` if it is wanted, shaped like the input X. `fallback` stands in for an X that is `None`.
  std::optional<Tensor> gradient(std::string_view name, const std::optional<Tensor>& input,
                                 const std::optional<Tensor>& fallback = {});

  const Spelling& spelling() const { return spelling_; }
  void respell(std::string_view field, std::string_view name) { spelling_.arguments.emplace_back(field, name); }
  [[noreturn]] void refuse(const std::string& message) const;
  [[noreturn]] void refuse_type(std::string_view name, nb::handle value, std::string_view expected) const;

  /// Runs without the GIL, and returns the results.
  nb::object run(const Plan& plan);

 private:
  struct Result {
    nb::object array;
    bool is_named = false;  ///< By `wrt`.
  };

  void read_out(nb::handle out);
  void read_wrt(nb::handle wrt);
  Tensor view(nb::handle array, std::string_view name);
  size_t result_index(std::string_view name) const;
  std::string_view out_name(size_t index) const;

  const Interface& interface_;
  const nb::args& arguments_;
  Spelling spelling_;
  std::vector<Result> results_;
  std::vector<nb::object> owners_;
  bool has_wrt_ = false;
  std::optional<nb::python_error> failed_allocation_;
};

}  // namespace pullback::python
