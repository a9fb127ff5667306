#pragma once

#include <link.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

namespace pullback::cli {

/// The folders from which this process has loaded Pullback's libraries.
inline std::vector<std::string> library_folders() {
  std::vector<std::string> folders;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* data) {
        auto& found = *static_cast<std::vector<std::string>*>(data);
        const std::filesystem::path path = library->dlpi_name;
        if (path.filename() != "libascendcl.so" && path.filename() != "libpullback.so") return 0;
        const std::string folder = std::filesystem::weakly_canonical(path.parent_path());
        if (std::ranges::count(found, folder) == 0) found.push_back(folder);
        return 0;
      },
      &folders);
  return folders;
}

}  // namespace pullback::cli
