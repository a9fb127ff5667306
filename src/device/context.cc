#include "device/context.h"

#include <dlfcn.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>

#include "core/fail.h"

namespace pullback::device {
namespace {

constexpr int kOldestDriver = 12000;
constexpr int kOldestCapability = 75;
constexpr int kMajorAttribute = 75;
constexpr int kMinorAttribute = 76;
constexpr Result kNotInitialised = 3;

std::atomic<bool> is_initialised = false;
std::atomic<bool> in_forked_child = false;
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { in_forked_child = is_initialised.load(); });

constexpr std::string_view kForkCure =
    "CUDA does not work in a process that was forked after it had started. Start workers with the \"spawn\" method, "
    "or have them use the CPU";

}  // namespace

bool Context::is_forked() { return in_forked_child.load(std::memory_order_relaxed); }

void Context::require_unforked() {
  if (is_forked()) fail<Unsupported>("{}", kForkCure);
}

const Context& Context::open() {
  require_unforked();
  static std::mutex mutex;
  static auto* const kOpened = new std::map<std::string, const Context*>();
  const char* chosen = std::getenv("PULLBACK_CUDA_DRIVER");
  const std::string path = chosen != nullptr && *chosen != '\0' ? chosen : "libcuda.so.1";
  const std::scoped_lock lock(mutex);
  const Context*& context = (*kOpened)[path];
  if (context == nullptr) context = new Context(path);
  return *context;
}

void Context::load(const std::string& path, int& version) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail<Unsupported>("NVIDIA's driver cannot be loaded ({})", dlerror());
  const auto find = [&]<class Call>(Call& call, const char* symbol) {
    call = reinterpret_cast<Call>(dlsym(library, symbol));
    if (call == nullptr) fail<Unsupported>("{} is not NVIDIA's driver (it lacks {})", path, symbol);
  };
  // An old driver lacks some of the other calls, so its version comes first.
  Result (*get_version)(int*) = nullptr;
  find(get_version, "cuDriverGetVersion");
  if (get_version(&version) == kSuccess && version < kOldestDriver) {
    fail<Unsupported>("NVIDIA's driver is for CUDA {}.{} but must be for 12.0 or later; install driver 525 or newer",
                      version / 1000, version % 1000 / 10);
  }
#define PULLBACK_FIND(symbol, ...) find(driver_.symbol, #symbol);
  PULLBACK_DRIVER_CALLS(PULLBACK_FIND)
#undef PULLBACK_FIND
}

Context::Context(const std::string& path) {
  int version = 0;
  load(path, version);
  const auto require = [&](Result result) {
    if (result == kNoDevice) fail<Unsupported>("NVIDIA's driver finds no GPU");
    // That is all that a child hears if its parent started CUDA through another library.
    if (result == kNotInitialised)
      fail<Unsupported>("NVIDIA's driver does not start ({}). {}", describe(result), kForkCure);
    if (result != kSuccess) fail<Unsupported>("NVIDIA's driver does not start ({})", describe(result));
  };
  require(driver_.cuInit(0));
  is_initialised = true;
  int device = 0;
  int major = 0;
  int minor = 0;
  std::array<char, 256> text{};
  require(driver_.cuDeviceGet(&device, 0));
  require(driver_.cuDeviceGetName(text.data(), text.size() - 1, device));
  require(driver_.cuDeviceGetAttribute(&major, kMajorAttribute, device));
  require(driver_.cuDeviceGetAttribute(&minor, kMinorAttribute, device));
  require(driver_.cuDeviceTotalMem_v2(&memory_bytes, device));
  name = text.data();
  if (10 * major + minor < kOldestCapability)
    fail<Unsupported>("{} has compute capability {}.{} but 7.5 or later is needed", name, major, minor);
  identity = fmt::format("{}, capability {}.{}, CUDA {}, {}", name, major, minor, version, path);
  require(driver_.cuDevicePrimaryCtxRetain(&handle_, device));
}

std::string Context::describe(Result result) const {
  const char* code = nullptr;
  const char* text = nullptr;
  if (driver_.cuGetErrorName(result, &code) != kSuccess || driver_.cuGetErrorString(result, &text) != kSuccess)
    return fmt::format("error {}", result);
  return fmt::format("{}: {}", code, text);
}

void Context::refuse(Result result, std::string_view action, std::string_view log) const {
  if (result == kOutOfMemory) fail<OutOfMemory>("the GPU has too little memory to {}", action);
  fail<Error>("the GPU could not {} ({}){}{}", action, describe(result), log.empty() ? "" : "\n", log);
}

Context::Scope::Scope(const Context& context) : context_(context) {
  require_unforked();
  check(context.driver_.cuCtxPushCurrent_v2(context.handle_), "be selected");
}

Context::Scope::~Scope() {
  Handle popped = nullptr;
  context_.driver_.cuCtxPopCurrent_v2(&popped);
}

}  // namespace pullback::device
