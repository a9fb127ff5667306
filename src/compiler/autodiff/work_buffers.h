#pragma once

#include <vector>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Whether a launch has it to itself, so that a rehearsal can write it again.
inline bool is_rehearsed(const Buffer& buffer) { return buffer.is_local || buffer.is_scratch; }

/// A buffer that a reverse without a tape adds to its kernel's. It is all zeros when a pass over the tasks begins,
/// unless it has a `source`.
struct WorkBuffer {
  int buffer;
  int model = -1;   ///< The buffer whose layout it has, if its own is not fixed.
  int source = -1;  ///< It has what the pass before left in this one.
};

/// Adds those to a signature.
class WorkBuffers {
 public:
  explicit WorkBuffers(Signature& signature) : signature_(signature) {}

  int add_like(int model, Type type, int source = -1) {
    const Buffer& like = signature_.buffers[model];
    return add({.name = like.name, .type = type, .layout = like.layout, .varying = like.varying}, model, source);
  }
  int add(Type type, Layout layout = {}) {
    return add({.name = "a note of " + signature_.name + ".grad()", .type = type, .layout = std::move(layout)}, -1, -1);
  }

  const std::vector<WorkBuffer>& all() const { return buffers_; }
  bool contains(int buffer) const { return !buffers_.empty() && buffer >= buffers_.front().buffer; }

 private:
  int add(Buffer buffer, int model, int source) {
    buffers_.push_back({static_cast<int>(signature_.buffers.size()), model, source});
    signature_.buffers.push_back(std::move(buffer));
    return buffers_.back().buffer;
  }

  Signature& signature_;
  std::vector<WorkBuffer> buffers_;
};

}  // namespace pullback::compiler
