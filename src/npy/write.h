#pragma once

#include <cstdio>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "pullback/tensor.h"

namespace pullback::npy {

/// Files that appear whole or not at all. Each is written under a temporary name, and `commit` renames them. Without
/// it they are removed, and whatever had their names stays as it was. A device or a pipe is written at once.
class Batch {
 public:
  Batch() = default;
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch();

  /// The elements of any view, in row-major order: raw if the name ends in .bin, and otherwise as .npy.
  void add(const std::string& path, const Tensor& tensor);
  void add_text(const std::string& path, std::string_view text);
  void commit();

 private:
  struct Pending {
    std::filesystem::path temporary;
    std::filesystem::path target;
  };

  std::FILE* open(const std::string& path);
  void write(const std::string& path, const std::function<void(std::FILE*)>& fill);

  std::vector<Pending> pending_;
};

}  // namespace pullback::npy
