#include "acl/operators/trace.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <string>

#include "acl/base/environment.h"
#include "acl/base/immortal.h"
#include "acl/operators/trace_format.h"
#include "acl/operators/view.h"
#include "acl/runtime/data_types.h"
#include "npy/array.h"
#include "npy/element.h"
#include "npy/write.h"
#include "pullback/threads.h"

namespace pullback::acl {
namespace {

namespace fs = std::filesystem;

struct Settings {
  Settings() {
    const std::string_view dump = variable("PULLBACK_DUMP");
    if (dump.empty()) return;
    // The program may change its directory later.
    std::error_code error;
    folder = fs::absolute(dump, error);
    // The numbers go on from those of an earlier run, whose files stay.
    for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
         entry.increment(error)) {
      const std::string name = entry->path().filename();
      const size_t digits = name.find_first_not_of("0123456789");
      if (digits > 0 && digits < 18 && name.substr(digits).starts_with("-aclnn")) {
        calls = std::max<int64_t>(calls, std::stoll(name));
      }
    }
  }

  const bool prints = is_switched_on("PULLBACK_TRACE");
  fs::path folder;
  std::atomic<int64_t> calls = 0;
  std::atomic<bool> dump_has_failed = false;
};

struct Record {
  std::string_view operator_name;
  std::string line;
  std::vector<std::pair<std::string_view, Tensor>> tensors;  ///< Those that have data.
  int64_t number = 0;
  bool can_be_repeated = true;  ///< Not with 4-bit floats, which have no `DType`.
};

struct FormatValue {
  std::string operator()(const std::vector<int64_t>& values) const { return fmt::to_string(fmt::join(values, ",")); }
  std::string operator()(const ScalarObject& scalar) const {
    const std::optional<DType> dtype = facts_of(scalar.data_type).dtype;
    if (!dtype) return data_type_name(scalar.data_type);
    return fmt::format("{}:{}", name_of(*dtype), npy::format_element(*dtype, scalar.bytes.data()));
  }
  std::string operator()(auto number) const { return fmt::to_string(number); }
};

Record record_of(const Executor& call) {
  Record record = {call.operator_name, std::string(call.operator_name)};
  std::vector<std::string_view> seen = {{}};
  const auto add = [&](std::string_view name, const std::string& text) {
    // A slot has no name if it only keeps a place in the plan, and an argument may fill several.
    if (std::ranges::count(seen, name) != 0) return false;
    seen.push_back(name);
    record.line += fmt::format(" {}={}", name, text);
    return true;
  };
  for (const Slot& slot : call.slots) {
    const TensorObject::Layout& layout = slot.tensor.layout;
    const std::optional<DType> dtype = facts_of(layout.data_type).dtype;
    if (slot.handle == nullptr) {
      add(slot.name, "none");
      continue;
    }
    if (!dtype) {
      add(slot.name, fmt::format("{}:{}", data_type_name(layout.data_type), fmt::join(layout.shape, "x")));
      record.can_be_repeated = false;
      continue;
    }
    Tensor view(nullptr, *dtype, layout.shape, layout.strides);
    if (!add(slot.name, npy::format_layout(view)) || slot.role == Role::LayoutOnly) continue;
    // An output that the operator ignores holds no result.
    if (slot.role == Role::Output && slot.part && slot.part->shape == Shape{0}) continue;
    view.data = usable_first_element(*find<TensorObject>(slot.handle, slot.name));
    record.tensors.emplace_back(slot.name, std::move(view));
  }
  for (const Attribute& attribute : call.attributes) add(attribute.name, std::visit(FormatValue(), attribute.value));
  return record;
}

// No output overlaps an input, so the inputs are still as they were.
void dump(Settings& settings, const Record& record, const std::string& line) {
  fs::create_directories(settings.folder);
  const auto folder_for = [&](int64_t number) {
    return settings.folder / fmt::format("{:06}-{}", number, record.operator_name);
  };
  // Another process may be writing here too.
  fs::path folder = folder_for(record.number);
  while (!fs::create_directory(folder)) folder = folder_for(++settings.calls);
  npy::Batch files;
  for (const auto& [name, tensor] : record.tensors) files.add(folder / fmt::format("{}.npy", name), tensor);
  files.add_text(folder / kCallFile, line);
  files.commit();
}

}  // namespace

std::function<void()> traced(const Executor& call, std::function<void()> work) {
  auto& settings = immortal<Settings>();
  if (!settings.prints && settings.folder.empty()) return work;
  Record record = record_of(call);
  record.number = ++settings.calls;
  return [&settings, record = std::move(record), work = std::move(work)] {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    const std::string line = fmt::format("{} {} # target={} threads={} {}{:.1f}\n",
                                         record.can_be_repeated ? kTraceMark : "pullback:", record.line,
                                         vector_target(), thread_count(), kTraceTime, time.count());
    if (settings.prints) std::fputs(line.c_str(), stderr);
    if (settings.folder.empty() || settings.dump_has_failed || !record.can_be_repeated) return;
    try {
      dump(settings, record, line);
    } catch (const std::exception& error) {
      // The call itself has worked, and the program must go on as it would without a dump.
      if (settings.dump_has_failed.exchange(true)) return;
      std::fprintf(stderr, "pullback: PULLBACK_DUMP stops here: %s\n", error.what());
    }
  };
}

}  // namespace pullback::acl
