#pragma once

#include <llvm/Support/MemoryBuffer.h>

#include <filesystem>
#include <memory>
#include <string>

#include "compiler/backends/cache_options.h"

namespace pullback::compiler::llvm_backend {

/// A hash of `parts`, in hexadecimal digits.
std::string digest(llvm::ArrayRef<llvm::StringRef> parts);

/// Object files on disk, each under the `digest` of all that it was made from.
///
/// No trouble with the disk is an error: an entry that cannot be read, or fails its checksum, is just a miss. Entries
/// appear by renaming, so processes need no locks. Since they are code, a folder that others can write to is not used.
class ObjectCache {
 public:
  explicit ObjectCache(const CacheOptions& options);

  std::unique_ptr<llvm::MemoryBuffer> find(const std::string& key) const;
  void add(const std::string& key, llvm::StringRef object);

 private:
  std::filesystem::path entry(const std::string& key) const;
  void drop_least_used() const;

  std::filesystem::path folder_;  ///< Empty if there is none that can be trusted.
  uint64_t max_bytes_;
  uint64_t unchecked_bytes_;  ///< Added since the folder's size was last looked at.
};

}  // namespace pullback::compiler::llvm_backend
