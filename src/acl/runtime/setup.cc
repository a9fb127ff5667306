#include "acl/runtime/setup.h"

#include <atomic>
#include <charconv>
#include <cstdio>
#include <mutex>
#include <nlohmann/json.hpp>

#include "acl/acl_rt.h"
#include "acl/base/immortal.h"
#include "acl/runtime/chip.h"
#include "acl/runtime/context.h"
#include "acl/runtime/status.h"
#include "aclnn/aclnn_base.h"

namespace pullback::acl {
namespace {

struct Setup {
  std::mutex mutex;
  uint64_t inits = 0;
  bool finalized = false;
  bool has_aclnn = false;
  std::atomic<const char*> obstacle = "AscendCL is not set up; call aclInit first";

  void update() {
    const bool is_up = inits > 0 || has_aclnn;
    if (is_up) {
      obstacle = nullptr;
    } else if (obstacle == nullptr) {
      obstacle = "AscendCL was finalised; call aclInit again first";
      set_fallback_device(std::nullopt);
    }
  }
};

nlohmann::json read_json(const char* path) {
  const auto close = [](std::FILE* stream) { std::fclose(stream); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path, "re"));
  if (!file) refuse(ACL_ERROR_INVALID_FILE, "configPath \"{}\" cannot be opened", path);
  try {
    return nlohmann::json::parse(file.get());
  } catch (const nlohmann::json::exception& error) {
    refuse(ACL_ERROR_INVALID_FILE, "configPath \"{}\" is not JSON: {}", path, error.what());
  }
}

// Returns how many inits remain. Contexts and memory stay, since programs release them in any order or never.
uint64_t finalize(bool every_init) {
  wait_for_all_streams();
  Setup& setup = immortal<Setup>();
  const std::scoped_lock lock(setup.mutex);
  if (setup.finalized) refuse(ACL_ERROR_REPEAT_FINALIZE, "AscendCL was already finalised");
  setup.inits = every_init || setup.inits == 0 ? 0 : setup.inits - 1;
  setup.finalized = setup.inits == 0;
  setup.update();
  return setup.inits;
}

// The environment is checked here too, since every program looks at this call's status.
void load_configuration(const char* path) {
  chip_name();
  require_valid_check_settings();
  if (path == nullptr || *path == '\0') return;
  const nlohmann::json configuration = read_json(path);
  const auto section = configuration.find("defaultDevice");
  if (section == configuration.end()) return;
  const auto entry = section->find("default_device");
  if (entry == section->end()) return;
  const std::string text = entry->is_string() ? entry->get<std::string>() : entry->dump();
  const char* last = text.data() + text.size();
  int32_t device = 0;
  if (const auto [end, error] = std::from_chars(text.data(), last, device); error != std::errc() || end != last) {
    fail("default_device in \"{}\" is \"{}\" but must be a device's number", path, text);
  }
  set_fallback_device(device);
}

}  // namespace

const char* why_not_set_up() { return immortal<Setup>().obstacle; }

}  // namespace pullback::acl

using namespace pullback::acl;

aclError aclInit(const char* configPath) {
  return runtime_call(__func__, [&] {
    Setup& setup = immortal<Setup>();
    const std::scoped_lock lock(setup.mutex);
    if (setup.inits == 0) load_configuration(configPath);
    setup.finalized = false;
    ++setup.inits;
    setup.update();
    if (setup.inits > 1) refuse(ACL_ERROR_REPEAT_INITIALIZE, "AscendCL was already initialised, and stays usable");
  });
}

aclError aclFinalize() {
  return runtime_call(__func__, [] { finalize(true); });
}

aclError aclFinalizeReference(uint64_t* refCount) {
  return runtime_query(__func__, refCount, "refCount", [] { return finalize(false); });
}

// This pair sets the runtime up just as aclInit and aclFinalize do, and either pair is enough.
aclnnStatus aclnnInit(const char* configPath) {
  return aclnn_call(__func__, [&] {
    Setup& setup = immortal<Setup>();
    const std::scoped_lock lock(setup.mutex);
    load_configuration(configPath);
    setup.has_aclnn = true;
    setup.update();
  });
}

aclnnStatus aclnnFinalize() {
  return aclnn_call(__func__, [] {
    wait_for_all_streams();
    Setup& setup = immortal<Setup>();
    const std::scoped_lock lock(setup.mutex);
    setup.has_aclnn = false;
    setup.update();
  });
}
