// The environment variables, and the functions of controls.h.
#include "controls.h"

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "driver/driver.h"

namespace pullback::simulator {
namespace {

std::string_view variable(const char* name) {
  const char* const text = std::getenv(name);
  return text == nullptr ? "" : text;
}

[[noreturn]] void refuse(const char* name, const char* expected) {
  std::fprintf(stderr, "CUDA simulator: %s is '%s', but must be %s\n", name, std::getenv(name), expected);
  throw Error(CUDA_ERROR_INVALID_VALUE);
}

template <class T>
std::optional<T> number(const char* name) {
  const std::string_view text = variable(name);
  if (text.empty()) return std::nullopt;
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size() || !std::in_range<T>(value)) {
    refuse(name, "a whole number");
  }
  return static_cast<T>(value);
}

// CUDA 11.8 reads PTX 7.8 and 12.0 reads 8.0. CUDA 12.6 brought no new version.
int ptx_version_for(int version) {
  const int plain = (version / 1000 - 4) * 10 + version % 1000 / 10;
  return version >= 12060 && version < 13000 ? plain - 1 : plain;
}

int64_t& counter(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, int64_t Counters::*>, 12> kCounters = {{
      {"launch_calls", &Counters::launch_calls},
      {"graph_launches", &Counters::graph_launches},
      {"graph_instantiations", &Counters::graph_instantiations},
      {"node_updates", &Counters::node_updates},
      {"kernels_run", &Counters::kernels_run},
      {"warp_instructions", &Counters::warp_instructions},
      {"waits", &Counters::waits},
      {"copies_to_host", &Counters::copies_to_host},
      {"copies_to_device", &Counters::copies_to_device},
      {"module_loads", &Counters::module_loads},
      {"links", &Counters::links},
      {"most_threads", &Counters::most_threads},
  }};
  for (const auto& [known, member] : kCounters) {
    if (known == name) return driver().counters.*member;
  }
  std::fprintf(stderr, "CUDA simulator: there is no control '%s'\n", std::string(name).c_str());
  std::abort();
}

template <class Measure>
int64_t sum_over_contexts(const Measure& measure) {
  int64_t sum = 0;
  for (const std::shared_ptr<Context>& context : driver().contexts) sum += context ? measure(*context) : 0;
  return sum;
}

}  // namespace

int driver_version() { return number<int>("PULLBACK_SIMULATOR_VERSION").value_or(12000); }

void read_environment() {
  Settings& settings = driver().settings;
  if (const auto seed = number<uint64_t>("PULLBACK_SIMULATOR_SEED")) driver().random = Random(*seed);
  settings.memory = number<int64_t>("PULLBACK_SIMULATOR_MEMORY").value_or(settings.memory);
  settings.devices = number<int>("PULLBACK_SIMULATOR_DEVICES").value_or(1);
  if (settings.devices > kMaxDevices) refuse("PULLBACK_SIMULATOR_DEVICES", "at most 4");
  settings.dump_folder = variable("PULLBACK_SIMULATOR_DUMP");
  settings.target = {ptx_version_for(driver_version()), number<int>("PULLBACK_SIMULATOR_CAPABILITY").value_or(75)};
  const std::string_view fault = variable("PULLBACK_SIMULATOR_FAULT");
  if (fault == "arithmetic") {
    settings.target.fault = PlantedFault::Arithmetic;
  } else if (fault == "atomics") {
    settings.target.fault = PlantedFault::Atomics;
  } else if (!fault.empty()) {
    refuse("PULLBACK_SIMULATOR_FAULT", "arithmetic or atomics");
  }
}

}  // namespace pullback::simulator

using namespace pullback::simulator;

void pullbackSimulatorSet(const char* name, int64_t value) {
  const Call call;
  const std::string_view control = name;
  Settings& settings = driver().settings;
  if (control == "seed") {
    driver().random = Random(value);
  } else if (control == "memory") {
    settings.memory = value;
  } else if (control == "fail_allocation" || control == "fail_allocations") {
    settings.allocations_to_failure = value;
    settings.keep_failing = control == "fail_allocations";
  } else {
    counter(control) = value;
  }
}

int64_t pullbackSimulatorGet(const char* name) {
  const Call call;
  const std::string_view control = name;
  if (control == "memory") return driver().settings.memory;
  if (control == "pending") return sum_over_contexts([](const Context& context) { return context.queue.pending(); });
  if (control == "allocations") {
    return sum_over_contexts([](const Context& context) { return context.memory.allocations_in_use(); });
  }
  if (control == "bytes_allocated") {
    return sum_over_contexts([](const Context& context) { return context.memory.bytes_in_use(); });
  }
  return counter(control);
}
