#include "compiler/passes/worker_memory.h"

#include <array>
#include <utility>

namespace pullback::compiler {

int WorkerMemory::add(std::string name, Type type, int length, int components) {
  adopt(static_cast<int>(signature_.buffers.size()));
  signature_.buffers.push_back({.name = std::move(name),
                                .type = type,
                                .layout = Layout({{.first = 0, .extent = length, .stride = 1}}, components),
                                .has_gradient = is_float(type),
                                .is_scratch = true});
  return buffers_.back();
}

int64_t WorkerMemory::bytes_per_worker() const {
  int64_t bytes = 0;
  for (const int number : buffers_) {
    const Buffer& buffer = signature_.buffers[number];
    bytes += buffer.layout.cells() * buffer.layout.components() * size_of(buffer.type);
  }
  return bytes;
}

void WorkerMemory::lay_out(int64_t rows) {
  for (const int number : buffers_) {
    Layout& layout = signature_.buffers[number].layout;
    layout = Layout(std::array<int64_t, 3>{rows, layout.cells(), kColumns}, std::array<int64_t, 3>{},
                    std::array{0, 1, 2}, layout.components());
  }
}

}  // namespace pullback::compiler
