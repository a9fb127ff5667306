// Device tensors and a harness for the tests of the operators.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "acl/tests/support.h"

namespace pullback::acl::test {

using Shape = std::vector<int64_t>;
using Values = std::vector<double>;

enum class Layout {
  Dense,
  Scattered,  ///< Column-major with gaps, an offset, and the last axis running backwards.
};

struct Description {
  aclDataType type;
  Shape shape;
  Layout layout = Layout::Dense;
  aclFormat format = ACL_FORMAT_ND;
};

int64_t count_of(const Shape& shape);

/// The indices of element number `flat`, in row-major order.
Shape indices_of(int64_t flat, const Shape& shape);

/// Starts out filled with a byte that no result consists of. Values are whole numbers, so that sums are exact until
/// they are rounded to the dtype. A dtype that operators only move holds its value in every byte.
class TestTensor {
 public:
  explicit TestTensor(const Description& description);
  ~TestTensor();

  operator aclTensor*() const { return handle_; }
  void* storage() const { return block_; }
  std::string storage_bytes() const { return block_.text(); }

  /// Fills it with random values from `lowest` to `highest`, and returns them.
  Values randomize(int lowest = -9, int highest = 9) const;
  void write(const Values& values) const;
  /// Whether its elements are `expected` after one rounding, and the gaps between them untouched.
  testing::AssertionResult holds(const Values& expected) const;
  bool is_untouched() const;

 private:
  std::string storage_with(const Values& values) const;

  Description description_;
  Shape strides_;
  int64_t offset_ = 0;
  int64_t storage_count_;
  Block block_;
  aclTensor* handle_;
};

class IntArray {
 public:
  IntArray(const Shape& values) : handle_(aclCreateIntArray(values.data(), values.size())) {}
  IntArray(const IntArray&) = delete;
  ~IntArray() { aclDestroyIntArray(handle_); }
  operator const aclIntArray*() const { return handle_; }

 private:
  aclIntArray* handle_;
};

using Descriptions = std::map<std::string, Description>;

/// The tensors of a call, by their names in the prototype.
class Tensors {
 public:
  explicit Tensors(const Descriptions& descriptions);
  /// Null for a name that is absent.
  aclTensor* operator()(const std::string& name) const;
  const TestTensor& operator[](const std::string& name) const { return tensors_.at(name); }
  bool are_untouched() const;

 private:
  std::map<std::string, TestTensor> tensors_;
};

struct Operator {
  std::function<aclnnStatus(const Tensors&, uint64_t*, aclOpExecutor**)> first_phase;
  aclnnStatus (*second_phase)(void*, uint64_t, aclOpExecutor*, aclrtStream);

  /// Runs both phases and waits.
  testing::AssertionResult runs(const Tensors& tensors) const;
  /// Whether the first phase refuses with 161002, or `code`, says `text`, and writes nothing.
  testing::AssertionResult refuses(const Descriptions& call, const std::string& text, int code = 161002) const;
  /// Spoils each tensor of a valid call in turn, in every general way, and expects a refusal that names it.
  void expect_every_tensor_checked(const Descriptions& valid, const std::set<std::string>& optional = {}) const;
};

/// `call` with some of its tensors replaced.
Descriptions with(const Descriptions& call, Descriptions changes);

}  // namespace pullback::acl::test
