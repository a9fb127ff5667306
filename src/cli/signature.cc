#include "cli/signature.h"

#include <algorithm>
#include <cctype>

#include "cli/text.h"
#include "core/fail.h"
#include "npy/array.h"
#include "ops/common/floats.h"

namespace pullback::cli {
namespace {

constexpr std::string_view kGroupMark = "...";

bool is_group(std::string_view axis) { return axis.ends_with(kGroupMark); }
std::string group_name(const std::string& axis) { return axis.substr(0, axis.size() - kGroupMark.size()); }

void parse_type(Parameter& parameter) {
  static const std::map<std::string, Kind> kKinds = {{"int", Kind::Integer},   {"float", Kind::Real},
                                                     {"bool", Kind::Flag},     {"ints", Kind::Integers},
                                                     {"scalar", Kind::Scalar}, {"subscript", Kind::Subscript}};
  const std::string& type = parameter.type;
  const size_t bracket = type.find_first_of("[(");
  const std::string head = type.substr(0, bracket);
  if (const auto found = kKinds.find(head); found != kKinds.end()) {
    parameter.kind = found->second;
  } else if (bracket == std::string::npos) {
    parameter.kind = Kind::Choice;
  } else {
    parameter.dtype = head;
  }
  if (bracket == std::string::npos) return;
  const std::string inside = type.substr(bracket + 1, type.size() - bracket - 2);
  if (parameter.kind == Kind::Scalar) {
    parameter.dtype = inside;
  } else {
    parameter.axes = split(inside, ',');
  }
}

Parameter parse_parameter(std::string_view text) {
  const std::vector<std::string> words = words_of(text);
  Parameter parameter;
  size_t at = 0;
  if (words.at(at) == "out") {
    parameter.kind = Kind::Output;
    ++at;
  }
  parameter.name = words.at(at++);
  parameter.is_optional = parameter.name.ends_with('?');
  if (parameter.is_optional) parameter.name.pop_back();
  parameter.type = words.at(at++);
  if (parameter.type == "like") {
    parameter.like = words.at(at++);
    parameter.type += " " + parameter.like;
  } else {
    parse_type(parameter);
  }
  const std::map<std::string, bool*> notes = {{"unread", &parameter.is_unread},
                                              {"rare", &parameter.is_rare},
                                              {"positive", &parameter.is_positive},
                                              {"small", &parameter.is_small}};
  while (at < words.size()) {
    const std::string& note = words[at++];
    if (note == "=") {
      parameter.fallback = words.at(at++);
    } else if (note == "if") {
      while (at < words.size()) parameter.conditions.push_back(words[at++]);
    } else {
      *notes.at(note) = true;
    }
  }
  return parameter;
}

}  // namespace

std::vector<Parameter> parse_signature(std::string_view text) {
  std::vector<Parameter> parameters;
  for (const std::string& part : split(text, ';')) parameters.push_back(parse_parameter(part));
  for (Parameter& parameter : parameters) {
    if (parameter.like.empty()) continue;
    const auto model = std::ranges::find(parameters, parameter.like, &Parameter::name);
    if (model == parameters.end() || !model->axes) fail<InternalError>("{} has no model in {}", parameter.name, text);
    parameter.dtype = model->dtype;
    parameter.axes = model->axes;
  }
  return parameters;
}

bool Bindings::learn_shape(const std::vector<std::string>& axes, const Shape& shape) {
  const auto group = std::ranges::find_if(axes, is_group);
  const int64_t spare = std::ssize(shape) - std::ssize(axes) + (group == axes.end() ? 0 : 1);
  if (spare < 0 || (group == axes.end() && spare > 0)) return false;
  if (group != axes.end()) {
    if (const auto known = lengths(group_name(*group)); known && std::ssize(*known) != spare) return false;
  }
  auto next = shape.begin();
  for (const std::string& axis : axes) {
    const auto first = next;
    next += is_group(axis) ? spare : 1;
    // A sum is filed under its own text, where nothing looks for it.
    bind(is_group(axis) ? group_name(axis) : axis, Shape(first, next));
  }
  return true;
}

std::optional<Shape> Bindings::lengths(const std::string& name) const {
  const auto found = lengths_.find(name);
  return found == lengths_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Shape> Bindings::shape(const std::vector<std::string>& axes) const {
  Shape result;
  for (const std::string& axis : axes) {
    if (is_group(axis)) {
      const auto group = lengths(group_name(axis));
      if (!group) return std::nullopt;
      result.insert(result.end(), group->begin(), group->end());
    } else {
      const auto length = evaluate(axis);
      if (!length) return std::nullopt;
      result.push_back(*length);
    }
  }
  return result;
}

std::optional<DType> Bindings::dtype(const std::string& name) const {
  if (const auto named = npy::dtype_named(name)) return named;
  if (const auto found = dtypes_.find(name); found != dtypes_.end()) return found->second;
  const auto main = dtypes_.find("T");
  if (main == dtypes_.end()) return std::nullopt;
  return name == "W" ? wide_dtype(main->second) : main->second;
}

std::optional<int64_t> Bindings::evaluate(std::string_view sum) const {
  int64_t total = 0;
  for (const std::string& term : split(sum, '+')) {
    int64_t product = 1;
    for (const std::string& name : split(term, '*')) {
      const auto factors = std::isdigit(name.front()) != 0 ? Shape{parse_integer(name)} : lengths(name);
      if (!factors) return std::nullopt;
      for (const int64_t factor : *factors) {
        if (__builtin_mul_overflow(product, factor, &product)) product = INT64_MAX;
      }
    }
    if (__builtin_add_overflow(total, product, &total)) total = INT64_MAX;
  }
  return total;
}

}  // namespace pullback::cli
