#include "cli/problem.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/fail.h"
#include "core/machine.h"

namespace pullback::cli {
namespace {

constexpr std::string_view kNone = "none";
constexpr std::string_view kRandom = "random";

// Puts the argument before the message of whatever `take` throws.
template <class Take>
void taking(const Parameter& parameter, const std::string& text, const Take& take) {
  try {
    take();
  } catch (const InvalidArgument& error) {
    fail("{}={}: {}", parameter.name, text, error.what());
  }
}

}  // namespace

Problem::Problem(const std::vector<std::string>& words, const Options& options) : options_(options) {
  std::span<const std::string> rest = words;
  if (!rest.empty() && is_trace_mark(rest.front())) rest = rest.subspan(1);
  if (rest.empty()) fail("an operator is needed; `pullback list` names them all");
  std::optional<SavedCall> saved;
  if (!is_operator(rest.front()) && (is_saved_call(rest.front()) || rest.front().find('/') != std::string::npos))
    saved = load_call(rest.front());
  callee_ = saved ? saved->callee : &find_operator(rest.front());
  // A line of a trace ends in a comment, which not every shell removes.
  texts_ = name_arguments(*callee_, {rest.begin() + 1, std::ranges::find(rest.begin() + 1, rest.end(), "#")});
  if (saved) {
    NamedArguments rest_of_call = saved->arguments_with_files();
    // Other inputs or attributes may call for other outputs.
    const auto is_output = [&](const auto& it) { return callee_->parameter(it.first).kind == Kind::Output; };
    if (!std::ranges::all_of(texts_, is_output)) {
      const auto is_stale = [&](const auto& it) { return is_output(it) && it.second != kNone; };
      std::erase_if(rest_of_call, is_stale);
      std::erase_if(saved->arguments, is_stale);
    }
    texts_.merge(rest_of_call);
  }

  for (const Parameter& parameter : callee_->parameters) {
    if (parameter.fallback) texts_.emplace(parameter.name, *parameter.fallback);
    const auto found = texts_.find(parameter.name);
    if (found == texts_.end()) continue;
    const std::string& text = found->second;
    taking(parameter, text, [&] {
      if (text == kNone && parameter.is_optional) return;
      if (text == kNone) fail("{} cannot do without it", callee_->name);
      if (parameter.is_tensor()) {
        take_tensor(parameter, text);
        if (saved) keep_layout(parameter, *saved);
      } else if (parameter.kind != Kind::Scalar) {
        take_value(parameter, text);
      }
    });
  }

  const bool is_random = std::ranges::none_of(tensors_, [](const auto& it) { return it.second.has_values; });
  std::vector<std::string> missing;
  for (const Parameter& parameter : callee_->parameters) {
    const bool follows = parameter.axes && (parameter.kind != Kind::Input || parameter.is_unread || is_random);
    if (!texts_.contains(parameter.name) && !parameter.is_optional && !follows) missing.push_back(parameter.name);
  }
  if (!missing.empty() || tensors_.empty()) {
    fail("{0} needs {1}; `pullback list {0}` shows its arguments", callee_->name,
         missing.empty() ? "a file or a layout for an input" : fmt::to_string(fmt::join(missing, ", ")));
  }

  learn();
  for (const Parameter& parameter : callee_->parameters) {
    if (has(parameter.name) || !is_wanted(parameter, is_random)) continue;
    if (parameter.kind == Kind::Scalar) {
      const std::string& text = texts_.at(parameter.name);
      taking(parameter, text, [&] { take_value(parameter, text); });
    } else {
      propose(parameter);
    }
  }
}

void Problem::take_tensor(const Parameter& parameter, const std::string& text) {
  if (text == kRandom && parameter.kind == Kind::Input) return;
  const TensorText& tensor = tensor_texts_[parameter.name] = parse_tensor(text);
  if (!tensor.path.empty() && parameter.kind == Kind::Input) {
    tensors_.emplace(parameter.name, npy::read_file(tensor.path, tensor.contents));
  } else if (tensor.contents.shape && (tensor.path.empty() || !options_.outputs_exist)) {
    tensors_.emplace(parameter.name, Tensor(nullptr, *tensor.contents.dtype, *tensor.contents.shape, tensor.strides));
  }
}

// Naming a file for an output of a saved call does not change what that output is.
void Problem::keep_layout(const Parameter& parameter, const SavedCall& saved) {
  const TensorText* named = file(parameter.name);
  const auto found = saved.arguments.find(parameter.name);
  if (has(parameter.name) || named == nullptr || found == saved.arguments.end()) return;
  if (named->contents.dtype && !options_.outputs_exist) return;
  const npy::Contents layout = parse_tensor(found->second).contents;
  if (layout.shape) tensors_.emplace(parameter.name, Tensor(nullptr, *layout.dtype, *layout.shape));
}

void Problem::take_value(const Parameter& parameter, const std::string& text) {
  Value& value = values_[parameter.name];
  switch (parameter.kind) {
    case Kind::Integer: value = parse_integer(text); break;
    case Kind::Real: value = parse_real(text); break;
    case Kind::Flag: value = parse_flag(text); break;
    case Kind::Integers: value = parse_integers(text); break;
    case Kind::Subscript: value = parse_subscript(text); break;
    case Kind::Scalar:
      value = parse_scalar(text, parameter.dtype.empty() ? std::nullopt : bindings_.dtype(parameter.dtype));
      break;
    default: {
      const std::vector<std::string> choices = split(parameter.type, '|');
      value = std::ranges::find(choices, text) - choices.begin();
      if (integer(parameter.name) == std::ssize(choices)) fail("it must be one of {}", fmt::join(choices, ", "));
    }
  }
}

void Problem::learn() {
  bool fits = true;
  std::optional<Tensor> first;
  // Inputs come first in a signature, so they have the last word.
  for (const Parameter& parameter : callee_->parameters) {
    if (!has(parameter.name)) continue;
    if (parameter.is_tensor()) {
      const Tensor& view = buffer(parameter.name).view;
      if (!first) first = Tensor(nullptr, view.dtype, view.shape);
      bindings_.learn_dtype(parameter.dtype, view.dtype);
      fits = bindings_.learn_shape(*parameter.axes, view.shape) && fits;
    } else if (parameter.axes) {
      fits = bindings_.learn_shape(*parameter.axes, integers(parameter.name)) && fits;
    } else if (parameter.kind == Kind::Integer) {
      bindings_.bind(parameter.name, {integer(parameter.name)});
    }
  }
  try {
    if (callee_->derive) callee_->derive(*this, bindings_);
  } catch (const InvalidArgument&) {
    fits = false;
  }
  if (!fits) stand_in_ = first;
}

bool Problem::is_wanted(const Parameter& parameter, bool is_random) const {
  if (const auto found = texts_.find(parameter.name); found != texts_.end()) return found->second != kNone;
  if (!parameter.is_optional) return true;
  if (parameter.kind != Kind::Output) return parameter.kind == Kind::Input && is_random && !parameter.is_rare;
  return std::ranges::all_of(parameter.conditions, [&](const std::string& condition) {
    const std::vector<std::string> sides = split(condition, '=');
    const Kind kind = callee_->parameter(sides[0]).kind;
    if (kind == Kind::Output) return !texts_.contains(sides[0]) || texts_.at(sides[0]) != kNone;
    if (!has(sides[0])) return false;
    if (sides.size() == 2) return texts_.at(sides[0]) == sides[1];
    return kind != Kind::Flag || get<bool>(sides[0]);
  });
}

void Problem::propose(const Parameter& parameter) {
  std::optional<Shape> shape = bindings_.shape(*parameter.axes);
  std::optional<DType> dtype = bindings_.dtype(parameter.dtype);
  if (has(parameter.like)) {
    shape = buffer(parameter.like).view.shape;
    dtype = buffer(parameter.like).view.dtype;
  }
  if (const auto found = tensor_texts_.find(parameter.name); found != tensor_texts_.end()) {
    const TensorText& text = found->second;
    if (text.contents.dtype && (text.path.empty() || !options_.outputs_exist)) dtype = text.contents.dtype;
  }
  if (stand_in_ && !shape) shape = stand_in_->shape;
  if (stand_in_ && !dtype) dtype = stand_in_->dtype;
  if (!shape || !dtype) {
    fail("{0}: the {1} of {2}, which is {3}, does not follow from the other arguments; `pullback list {0}` shows them",
         callee_->name, shape ? "dtype" : "shape", parameter.name, parameter.type);
  }
  if (parameter.is_tensor()) {
    tensors_.emplace(parameter.name, Tensor(nullptr, *dtype, *shape));
  } else {
    texts_[parameter.name] = fmt::to_string(fmt::join(*shape, ","));
    values_[parameter.name] = *shape;
  }
}

Tensor Problem::tensor(const std::string& name) const {
  return tensors_.contains(name) ? buffer(name).view : get<npy::Array>(name).view();
}

std::optional<Tensor> Problem::optional(const std::string& name) const {
  return has(callee_->parameter(name).name) ? std::optional(tensor(name)) : std::nullopt;
}

std::vector<const Parameter*> Problem::given(Kind kind) const {
  std::vector<const Parameter*> parameters;
  for (const Parameter& parameter : callee_->parameters) {
    if (parameter.kind == kind && has(parameter.name)) parameters.push_back(&parameter);
  }
  return parameters;
}

std::vector<const Parameter*> Problem::random_inputs() const {
  std::vector<const Parameter*> inputs = given(Kind::Input);
  std::erase_if(inputs, [&](const Parameter* it) { return it->is_unread || buffer(it->name).has_values; });
  return inputs;
}

const TensorText* Problem::file(const std::string& name) const {
  const auto found = tensor_texts_.find(name);
  return found == tensor_texts_.end() || found->second.path.empty() ? nullptr : &found->second;
}

void Problem::allocate(size_t copies, size_t workspace_bytes) {
  const auto for_each_tensor = [&](const auto& visit) {
    for (auto& [name, tensor] : tensors_) {
      try {
        visit(tensor);
      } catch (const Error& error) {
        fail("{}={}: {}", name, tensor.layout(), error.what());
      }
    }
  };
  // The system would grant each block, and then kill the process as it filled them.
  size_t bytes = 0;
  for_each_tensor([&](const Buffer& tensor) { bytes += copies * tensor.bytes(); });
  if (bytes + workspace_bytes > physical_memory()) {
    fail("{} needs {} bytes for its tensors and {} for its workspace, but this machine has {} bytes of memory",
         callee_->name, bytes, workspace_bytes, physical_memory());
  }
  for_each_tensor([](Buffer& tensor) { tensor.allocate(); });
  for (const Parameter* input : random_inputs()) buffer(input->name).fill_at_random(*input, options_.seed);
}

std::vector<std::string> Problem::words() const {
  std::vector<std::string> all = {callee_->name};
  for (const Parameter& parameter : callee_->parameters) {
    const std::string& name = parameter.name;
    const std::string text = !has(name)              ? std::string(kNone)
                             : parameter.is_tensor() ? buffer(name).layout()
                                                     : fmt::to_string(fmt::join(words_of(texts_.at(name)), ""));
    all.push_back(fmt::format("{}={}", name, text));
  }
  return all;
}

}  // namespace pullback::cli
