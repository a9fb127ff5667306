// What the command knows of an operator's arguments.
//
// A signature only *proposes* the shapes and dtypes that a user leaves out. The operator checks them like any others.
// It is a list of parameters, divided by semicolons, each of the form `[out] NAME[?] TYPE [NOTE]...`:
//
//     x T[B...,L,D]; scale? T[B...,D]; eps float = 1e-6; out y like x
//
// TYPE   DTYPE[AXES], `like NAME`, int, float, bool, ints, ints[AXES], scalar, scalar(T), subscript, or one|of|these
// DTYPE  a dtype's name; T; W, in which arithmetic on T is done; or another capital, which is T unless a file differs
// AXES   names, one of which may be a group such as B..., and sums of products such as N*N+2*N. An int names a length
// NOTE   `= TEXT`    the default
//        `if A B=C`  an optional output that is computed by default when A is given (or true) and B is C. Comes last
//        `unread`    an input whose values are not used
//        `rare`      an optional input that a random problem leaves out
//        `positive`, `small`  the range of random values: around 1, or suited to a product along the last axis
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "pullback/tensor.h"

namespace pullback::cli {

enum class Kind { Input, Output, Integer, Real, Flag, Integers, Scalar, Subscript, Choice };

struct Parameter {
  std::string name;
  Kind kind = Kind::Input;
  bool is_optional = false;
  std::string type;   ///< As it was declared.
  std::string dtype;  ///< Of a tensor, or of a scalar that must have a tensor's.
  std::optional<std::vector<std::string>> axes;
  std::string like;
  std::optional<std::string> fallback;
  std::vector<std::string> conditions;
  bool is_unread = false;
  bool is_rare = false;
  bool is_positive = false;
  bool is_small = false;

  bool is_tensor() const { return kind == Kind::Input || kind == Kind::Output; }
};

std::vector<Parameter> parse_signature(std::string_view text);

/// What a signature's names stand for in one call. The first value that a name is given holds.
class Bindings {
 public:
  void bind(const std::string& name, const Shape& lengths) { lengths_.emplace(name, lengths); }
  /// Returns false, and learns nothing, if the rank does not fit.
  bool learn_shape(const std::vector<std::string>& axes, const Shape& shape);
  void learn_dtype(const std::string& name, DType dtype) { dtypes_.emplace(name, dtype); }

  // Each of these is absent while a name that it needs is unknown.
  std::optional<Shape> lengths(const std::string& name) const;
  std::optional<Shape> shape(const std::vector<std::string>& axes) const;
  std::optional<DType> dtype(const std::string& name) const;
  /// A group counts as the product of its lengths. An overflow gives the largest number.
  std::optional<int64_t> evaluate(std::string_view sum) const;

 private:
  std::map<std::string, Shape> lengths_;
  std::map<std::string, DType> dtypes_;
};

}  // namespace pullback::cli
