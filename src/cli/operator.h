// The operators that the command can call. Each is one entry in operators.cc or entry_points.cc.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "cli/signature.h"
#include "pullback/error.h"

namespace pullback::cli {

class Problem;

/// The operator does not take these arguments, as opposed to a mistake in the command line or in a file.
class Refused : public Error {
 public:
  using Error::Error;
};

/// A call that its operator has accepted. It must not outlive the problem.
class Runner {
 public:
  virtual ~Runner() = default;
  /// May be repeated.
  virtual void run() = 0;
  /// Leaves the results in the problem's outputs.
  virtual void fetch() {}
};

/// Binds the names in a signature that follow from others by more than a sum of products. It may throw
/// `InvalidArgument`, which leaves the refusal to the operator.
using Derive = std::function<void(const Problem&, Bindings&)>;

struct Description {
  std::string summary;
  std::string signature;
  /// Their number, in the signature's names. Empty if elements are only copied, and so must come out exactly.
  std::string multiply_adds = {};
  Derive derive = {};
};

struct Operator : Description {
  /// Throws `Refused` before it allocates anything. Otherwise it gives the problem's tensors their memory.
  using Prepare = std::function<std::unique_ptr<Runner>(Problem&)>;

  Operator(std::string operator_name, Description description, Prepare preparation);

  /// Throws `InvalidArgument`, with the names that there are.
  const Parameter& parameter(std::string_view parameter_name) const;
  bool only_copies() const { return multiply_adds.empty(); }

  std::string name;
  std::vector<Parameter> parameters;
  Prepare prepare;
};

/// Those of the C++ API, and those of aclnn.
std::vector<Operator> own_operators();
std::vector<Operator> entry_points();

const std::vector<Operator>& all_operators();
bool is_operator(std::string_view name);
/// Throws `InvalidArgument`, with the nearest names.
const Operator& find_operator(std::string_view name);

}  // namespace pullback::cli
