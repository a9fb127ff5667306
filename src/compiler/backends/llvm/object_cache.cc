// An entry is the digest of its key and object, followed by the object.
#include "compiler/backends/llvm/object_cache.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/BLAKE3.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Path.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

namespace pullback::compiler::llvm_backend {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestBytes = 20;
constexpr const char* kExtension = ".pullback-code";

// The folder is measured whenever this share of its limit has been added, and then left that much room.
constexpr uint64_t kChecksPerLimit = 16;

fs::path choose_folder(const CacheOptions& options) {
  if (!options.folder.empty()) return options.folder;
  if (const char* chosen = std::getenv("PULLBACK_CACHE_DIR")) return chosen;
  llvm::SmallString<128> caches;
  return llvm::sys::path::cache_directory(caches) ? fs::path(caches.c_str()) / "pullback" / "kernels" : fs::path();
}

bool is_private(const fs::path& path, mode_t kind) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && (status.st_mode & S_IFMT) == kind && status.st_uid == geteuid() &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

fs::path open_folder(const fs::path& chosen) {
  if (chosen.empty()) return {};
  std::error_code failure;
  fs::path folder = fs::absolute(chosen, failure);
  failure = llvm::sys::fs::create_directories(folder.native(), /*IgnoreExisting=*/true, llvm::sys::fs::owner_all);
  return is_private(folder, S_IFDIR) ? folder : fs::path();
}

}  // namespace

std::string digest(llvm::ArrayRef<llvm::StringRef> parts) {
  llvm::BLAKE3 hasher;
  for (const llvm::StringRef part : parts) {
    hasher.update(std::to_string(part.size()) + ":");
    hasher.update(part);
  }
  return llvm::toHex(hasher.final<kDigestBytes>(), /*LowerCase=*/true);
}

ObjectCache::ObjectCache(const CacheOptions& options)
    : folder_(open_folder(choose_folder(options))), max_bytes_(options.max_bytes), unchecked_bytes_(max_bytes_ / 2) {}

fs::path ObjectCache::entry(const std::string& key) const { return folder_ / (key + kExtension); }

std::unique_ptr<llvm::MemoryBuffer> ObjectCache::find(const std::string& key) const {
  if (folder_.empty() || !is_private(entry(key), S_IFREG)) return nullptr;
  // Read rather than mapped, so that truncating the file cannot crash us.
  const auto file = llvm::MemoryBuffer::getFile(entry(key).native(), /*IsText=*/false,
                                                /*RequiresNullTerminator=*/true, /*IsVolatile=*/true);
  if (!file) return nullptr;
  const llvm::StringRef object = (*file)->getBuffer().substr(2 * kDigestBytes);
  if (!(*file)->getBuffer().starts_with(digest({key, object}))) return nullptr;
  std::error_code ignored;
  fs::last_write_time(entry(key), fs::file_time_type::clock::now(), ignored);
  return llvm::MemoryBuffer::getMemBufferCopy(object);
}

void ObjectCache::add(const std::string& key, llvm::StringRef object) {
  if (folder_.empty()) return;
  // Named like an entry, so that one left by a killed process is dropped in its turn.
  std::string draft = entry("XXXXXX").native();
  const int descriptor = mkstemps(draft.data(), static_cast<int>(std::string_view(kExtension).size()));
  if (descriptor < 0) return;
  const std::string contents = digest({key, object}) + object.str();
  const bool whole = write(descriptor, contents.data(), contents.size()) == std::ssize(contents);
  if (close(descriptor) != 0 || !whole || rename(draft.c_str(), entry(key).c_str()) != 0) unlink(draft.c_str());

  unchecked_bytes_ += contents.size();
  if (unchecked_bytes_ < max_bytes_ / kChecksPerLimit) return;
  unchecked_bytes_ = 0;
  drop_least_used();
}

void ObjectCache::drop_least_used() const {
  struct Entry {
    fs::file_time_type used;
    uint64_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  std::error_code failure;
  for (fs::directory_iterator file(folder_, failure); file != fs::directory_iterator(); file.increment(failure)) {
    if (file->path().extension() != kExtension) continue;
    Entry found{file->last_write_time(failure), file->file_size(failure), file->path()};
    if (!failure) entries.push_back(std::move(found));
  }
  std::ranges::sort(entries, std::greater(), &Entry::used);
  uint64_t total = 0;
  for (const Entry& found : entries) {
    total += found.bytes;
    if (total > max_bytes_ - max_bytes_ / kChecksPerLimit) fs::remove(found.path, failure);
  }
}

}  // namespace pullback::compiler::llvm_backend
