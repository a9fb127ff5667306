#include "dsl/open_session.h"

#include <charconv>
#include <cstdlib>

#include "core/fail.h"
#include "core/parallel.h"

namespace pullback::kernels::detail {
namespace {

using runtime::DeviceKind;

runtime::Options translate(const RuntimeOptions& options, DeviceKind device) {
  if (options.threads < 0 || options.threads > kMaxThreads) {
    fail("threads is {} but must be from 1 to {}, or 0 for the default", options.threads, kMaxThreads);
  }
  return {.device = device,
          .threads = options.threads,
          .debug = options.debug,
          .check_indices = options.check_out_of_bound,
          .deterministic = options.deterministic,
          .random_seed = options.random_seed,
          .cache = compiler::CacheOptions{}};
}

// Without the spaces around it, as Python reads it.
std::string_view setting(const char* name) {
  const char* found = std::getenv(name);
  const std::string_view text = found != nullptr ? found : "";
  constexpr std::string_view kSpaces = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpaces);
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(kSpaces) + 1 - first);
}

bool allows_fallback() {
  const std::string_view text = setting("TI_ENABLE_FALLBACK");
  if (text.empty()) return true;
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) fail("TI_ENABLE_FALLBACK is '{}' but must be an integer", text);
  return number != 0;
}

}  // namespace

runtime::Session open_session(const RuntimeOptions& options, const std::function<void(const std::string&)>& warn) {
  if (options.device ? options.device == Device::Cuda : setting("TI_ARCH") == "cuda") {
    const bool may_fall_back = !options.device && allows_fallback();
    std::string cause;
    try {
      return runtime::Session(translate(options, DeviceKind::Cuda));
    } catch (const Unsupported& error) {
      cause = error.what();
    } catch (const OutOfMemory& error) {
      cause = error.what();
    }
    if (!may_fall_back) {
      fail<Unsupported>("kernels cannot run on a GPU{}: {}", options.device ? "" : ", and TI_ENABLE_FALLBACK is 0",
                        cause);
    }
    warn(fmt::format("TI_ARCH is cuda, but kernels run on the CPU, since {}", cause));
  }
  return runtime::Session(translate(options, DeviceKind::Cpu));
}

}  // namespace pullback::kernels::detail
