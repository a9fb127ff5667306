#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "cli/buffer.h"
#include "cli/operator.h"
#include "cli/saved_call.h"
#include "cli/text.h"

namespace pullback::cli {

/// An operator with all its arguments.
class Problem {
 public:
  struct Options {
    uint64_t seed = 0;
    /// The files of outputs hold someone else's results, so what is said of them must not shape ours.
    bool outputs_exist = false;
  };

  /// `words` are an operator's name, or the folder of a saved call, and then NAME=VALUE for each argument. This reads
  /// the inputs' files and fills in what was left out.
  Problem(const std::vector<std::string>& words, const Options& options);

  const Operator& callee() const { return *callee_; }
  const Bindings& bindings() const { return bindings_; }

  bool has(const std::string& name) const { return tensors_.contains(name) || values_.contains(name); }
  Buffer& buffer(const std::string& name) { return tensors_.at(name); }
  const Buffer& buffer(const std::string& name) const { return tensors_.at(name); }
  /// The value of an argument that is not a tensor. A choice is its index.
  template <class T>
  const T& get(const std::string& name) const {
    return std::get<T>(values_.at(name));
  }

  // For the fields of an operator's arguments.
  Tensor tensor(const std::string& name) const;
  std::optional<Tensor> optional(const std::string& name) const;
  int64_t integer(const std::string& name) const { return get<int64_t>(name); }
  double real(const std::string& name) const { return get<double>(name); }
  /// Empty if it was left out.
  Shape integers(const std::string& name) const { return has(name) ? get<Shape>(name) : Shape(); }

  /// The parameters of one kind that this call has.
  std::vector<const Parameter*> given(Kind kind) const;
  /// The inputs whose values matter and come from no file.
  std::vector<const Parameter*> random_inputs() const;
  /// The file that was named for a tensor, if any.
  const TensorText* file(const std::string& name) const;

  /// Gives memory to every tensor, and values to the random inputs. It first refuses a call for which the machine has
  /// no room, given that its runner holds each tensor `copies` times.
  void allocate(size_t copies, size_t workspace_bytes);

  /// The operator and every argument, with layouts in place of files.
  std::vector<std::string> words() const;

 private:
  using Value = std::variant<int64_t, double, bool, Shape, npy::Array, Slice>;

  void take_tensor(const Parameter& parameter, const std::string& text);
  void keep_layout(const Parameter& parameter, const SavedCall& saved);
  void take_value(const Parameter& parameter, const std::string& text);
  void learn();
  bool is_wanted(const Parameter& parameter, bool is_random) const;
  void propose(const Parameter& parameter);

  const Operator* callee_ = nullptr;
  Options options_;
  std::map<std::string, std::string> texts_;
  std::map<std::string, TensorText> tensor_texts_;
  std::map<std::string, Buffer> tensors_;
  std::map<std::string, Value> values_;
  Bindings bindings_;
  /// The layout for tensors that cannot be worked out because the arguments do not fit the signature. The operator
  /// then says what is wrong, in its own words.
  std::optional<Tensor> stand_in_;
};

}  // namespace pullback::cli
