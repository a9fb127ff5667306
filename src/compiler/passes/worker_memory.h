#pragma once

#include <string>
#include <vector>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// The scratch buffers of one parallel loop. Each *worker* has its own part of them, for the block that it is running.
/// They get the axes [row, position, column], so that workers in neighbouring vector lanes have neighbouring elements.
class WorkerMemory {
 public:
  static constexpr int kColumns = 32;

  WorkerMemory(Signature& signature, Value row, Value column) : signature_(signature), row_(row), column_(column) {}

  std::vector<Value> indices(Value position) const { return {row_, position, column_}; }
  /// Takes over a buffer with one axis.
  void adopt(int buffer) { buffers_.push_back(buffer); }
  int add(std::string name, Type type, int length, int components);
  int64_t bytes_per_worker() const;
  /// Gives the buffers their three axes.
  void lay_out(int64_t rows);

 private:
  Signature& signature_;
  Value row_;
  Value column_;
  std::vector<int> buffers_;
};

}  // namespace pullback::compiler
