#include "npy/write.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <memory>

#include "core/fail.h"
#include "npy/array.h"
#include "npy/header.h"

namespace pullback::npy {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_with_errno() { fail("{}", std::strerror(errno)); }

void put(std::FILE* file, const void* bytes, size_t count) {
  if (std::fwrite(bytes, 1, count, file) != count) fail_with_errno();
}

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

}  // namespace

Batch::~Batch() {
  for (const Pending& file : pending_) unlink(file.temporary.c_str());
}

std::FILE* Batch::open(const std::string& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (fs::exists(status) && !fs::is_regular_file(status)) return std::fopen(path.c_str(), "we");
  // A rename would pay no heed to a file's protection.
  if (fs::exists(status) && access(path.c_str(), W_OK) != 0) return nullptr;
  // Follows links, which a rename would replace.
  const fs::path target = fs::weakly_canonical(fs::absolute(path, error), error);
  if (error) fail("{}", error.message());
  if (std::ranges::count(pending_, target, &Pending::target) != 0) fail("another output goes to the same file");
  static std::atomic<int> serial = 0;
  const fs::path temporary = target.parent_path() / fmt::format(".pullback-{}-{}.tmp", getpid(), serial++);
  std::FILE* file = std::fopen(temporary.c_str(), "wxe");
  if (file == nullptr) return nullptr;
  pending_.push_back({temporary, target});
  if (fs::exists(status)) fs::permissions(temporary, status.permissions(), error);
  return file;
}

void Batch::write(const std::string& path, const std::function<void(std::FILE*)>& fill) {
  try {
    std::unique_ptr<std::FILE, Close> file(open(path));
    if (!file) fail_with_errno();
    fill(file.get());
    if (std::fclose(file.release()) != 0) fail_with_errno();
  } catch (const Error& error) {
    fail("cannot write {}: {}", path, error.what());
  }
}

void Batch::add(const std::string& path, const Tensor& tensor) {
  write(path, [&](std::FILE* file) {
    if (!path.ends_with(".bin")) {
      const std::string preamble = format_preamble(tensor.dtype, tensor.shape);
      put(file, preamble.data(), preamble.size());
    }
    const auto size = static_cast<int64_t>(size_of(tensor.dtype));
    for_each_row(tensor, [&](int64_t offset, int64_t count, int64_t stride) {
      const std::byte* first = static_cast<const std::byte*>(tensor.data) + offset * size;
      const int64_t together = stride == 1 ? count : 1;
      for (int64_t i = 0; i < count; i += together) put(file, first + i * stride * size, together * size);
    });
  });
}

void Batch::add_text(const std::string& path, std::string_view text) {
  write(path, [&](std::FILE* file) { put(file, text.data(), text.size()); });
}

void Batch::commit() {
  for (const Pending& file : pending_) {
    if (std::rename(file.temporary.c_str(), file.target.c_str()) != 0) {
      fail("cannot write {}: {}", file.target.string(), std::strerror(errno));
    }
  }
  pending_.clear();
}

}  // namespace pullback::npy
