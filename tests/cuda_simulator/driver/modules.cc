// Loading and linking. A linked image is a marker followed by the PTX that went into it.
#include <fmt/core.h>
#include <unistd.h>

#include <bit>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "driver/driver.h"
#include "machine/source.h"

using namespace pullback::simulator;

namespace {

constexpr std::string_view kLinkedMarker = "\177linked PTX\n";

ErrorLog read_options(unsigned count, const CUjit_option* options, void** values) {
  require(count == 0 || (options != nullptr && values != nullptr));
  ErrorLog log;
  char* information = nullptr;
  size_t information_capacity = 0;
  for (unsigned index = 0; index < count; ++index) {
    const auto number = static_cast<unsigned>(std::bit_cast<uintptr_t>(values[index]));
    switch (options[index]) {
      case CU_JIT_ERROR_LOG_BUFFER: log.buffer = static_cast<char*>(values[index]); break;
      case CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES:
        log.capacity = number;
        log.length = &values[index];
        break;
      case CU_JIT_INFO_LOG_BUFFER: information = static_cast<char*>(values[index]); break;
      case CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES:
        information_capacity = number;
        values[index] = nullptr;
        break;
      default: break;  // The others only tune the machine code.
    }
  }
  if (information != nullptr && information_capacity > 0) *information = '\0';
  return log;
}

void write_log(const ErrorLog& log, const char* message) {
  if (log.buffer == nullptr || log.capacity == 0) return;
  std::snprintf(log.buffer, log.capacity, "%s", message);
  *log.length = std::bit_cast<void*>(std::strlen(log.buffer));
}

template <class Body>
void with_log(const ErrorLog& log, const Body& body) {
  try {
    write_log(log, "");
    body();
  } catch (const Error& error) {
    write_log(log, error.what());
    throw;
  }
}

// Several processes may share the folder, so a file appears only when it is whole.
void dump(std::string_view text) {
  const std::filesystem::path folder = driver().settings.dump_folder;
  if (folder.empty()) return;
  const std::filesystem::path path = folder / fmt::format("{:016x}.ptx", std::hash<std::string_view>{}(text));
  std::error_code error;
  if (std::filesystem::exists(path, error)) return;
  std::filesystem::create_directories(folder, error);
  const std::filesystem::path partial = folder / fmt::format("{}.partial", getpid());
  std::ofstream file(partial);
  file << text;
  file.close();
  if (file) std::filesystem::rename(partial, path, error);
  if (!file || error) std::fprintf(stderr, "CUDA simulator: cannot write %s\n", path.c_str());
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return cuModuleLoadDataEx(module, image, 0, nullptr, nullptr);
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count, CUjit_option* options, void** values) {
  return in_context([&](Context& context, Call&) {
    require(module != nullptr && image != nullptr);
    std::string_view text = static_cast<const char*>(image);
    if (text.starts_with(kLinkedMarker)) {
      text.remove_prefix(kLinkedMarker.size());
    } else {
      require(!text.empty() && !text.starts_with('\177'), CUDA_ERROR_INVALID_IMAGE);
      dump(text);
    }
    with_log(read_options(count, options, values), [&] {
      *module = context.modules.add({link(parse(std::string(text), driver().settings.target), context.memory)});
    });
    ++driver().counters.module_loads;
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return in_context([&](Context& context, Call&) {
    const LoadedModule& loaded = context.modules.at(module);
    loaded.program->unloaded = true;
    for (const uint64_t address : loaded.program->variables) context.memory.release(*context.memory.find(address));
    for (const auto& [name, function] : loaded.functions) context.kernels.remove(function);
    context.modules.remove(module);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return in_context([&](Context& context, Call&) {
    require(function != nullptr && name != nullptr);
    LoadedModule& loaded = context.modules.at(module);
    if (!loaded.functions.contains(name)) {
      const auto kernel = std::ranges::find(loaded.program->kernels, name, &Kernel::name);
      require(kernel != loaded.program->kernels.end(), CUDA_ERROR_NOT_FOUND);
      loaded.functions[name] = context.kernels.add({loaded.program, &*kernel});
    }
    *function = loaded.functions[name];
  });
}

CUresult cuLinkCreate_v2(unsigned count, CUjit_option* options, void** values, CUlinkState* link) {
  return in_context([&](Context& context, Call&) {
    require(link != nullptr);
    *link = context.links.add({read_options(count, options, values)});
  });
}

CUresult cuLinkAddData_v2(CUlinkState link, int type, void* data, size_t bytes, const char* /*name*/, unsigned count,
                          CUjit_option* options, void** values) {
  return in_context([&](Context& context, Call&) {
    Link& state = context.links.at(link);
    require(data != nullptr && bytes > 0);
    require(type == CU_JIT_INPUT_PTX, CUDA_ERROR_NOT_SUPPORTED);
    const std::string text(static_cast<const char*>(data), strnlen(static_cast<const char*>(data), bytes));
    // The real driver may read up to the null character, whatever the size.
    require(text.size() < bytes || static_cast<const char*>(data)[bytes] == '\0');
    dump(text);
    const ErrorLog own = read_options(count, options, values);
    with_log(own.buffer != nullptr ? own : state.log, [&] { parse(text, driver().settings.target); });
    if (!state.text.empty()) state.text += kUnitSeparator;
    state.text += text;
  });
}

CUresult cuLinkComplete(CUlinkState link, void** image, size_t* bytes) {
  return in_context([&](Context& context, Call&) {
    Link& state = context.links.at(link);
    with_log(state.log, [&] {
      Module module = parse(state.text, driver().settings.target);
      check_links(module);
    });
    state.image = std::string(kLinkedMarker) + state.text;
    out(image) = state.image.data();
    if (bytes != nullptr) *bytes = state.image.size() + 1;
    ++driver().counters.links;
  });
}

CUresult cuLinkDestroy(CUlinkState link) {
  return in_context([&](Context& context, Call&) {
    // The image dies with the link, and a load that comes too late must not work by luck.
    std::string& image = context.links.at(link).image;
    explicit_bzero(image.data(), image.size());
    context.links.remove(link);
  });
}
