#include "runtime/launch/gpu/task_run.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "core/fail.h"
#include "runtime/launch/faults.h"

namespace pullback::runtime::gpu {
namespace {

using compiler::Access;
using compiler::gpu::Status;

// Threads stop as soon as they run out, so nobody knows how much they would have needed.
constexpr double kGrowth = 4;
// Asking how much of a pool was used costs a transfer, which a small one is not worth.
constexpr size_t kPoolWorthAsking = size_t{16} << 10;

bool is_table(Store store) { return store == Store::UndoLog || store == Store::WatchLog; }

}  // namespace

TaskRun::TaskRun(GpuSpace& space, Warnings& warnings, Runnable& runnable, Traits& traits, const Launch& launch)
    : space_(space),
      warnings_(warnings),
      owner_(runnable.owner.lock()),
      runnable_(runnable),
      task_(runnable.analysed()),
      traits_(traits),
      parameters_(launch.parameters.begin(), launch.parameters.end()),
      range_(launch.range),
      keep_limit_(launch.keep_limit),
      had_listener_(launch.listener != nullptr),
      ticket_(launch.ticket) {
  if (had_listener_) listener_ = *launch.listener;
  buffers_.reserve(launch.fields.size());
  for (const Field* field : launch.fields) buffers_.push_back(field != nullptr ? field->share_buffer() : nullptr);
}

void TaskRun::unstage() {
  for (const auto& [array, copy, is_written] : staged) {
    if (is_written) space_.queue.download_as_it_is(array->data(), copy.data(), array->bytes());
  }
}

std::string TaskRun::print(uint32_t message, const Scalar* values) {
  return fill_message(task_.signature, static_cast<int>(message), values);
}

void TaskRun::report_bad_index(uint32_t number, const void* indices) {
  const Access& access = task_.accesses.all()[number];
  std::array<int32_t, compiler::kMaxAxes> element{};
  std::memcpy(element.data(), indices, access.indices.size() * sizeof(int32_t));
  runtime::report_bad_index(warnings_, task_, access, *buffers_[access.place().buffer], element);
}

void TaskRun::note_warning(const compiler::gpu::WarningRecord& record) {
  if ((record.access & compiler::gpu::WarningRecord::kToken) == 0)
    return report_bad_index(record.access, record.indices);
  report_token(warnings_, runnable_, Scalar::of_int(Type::I32, record.indices[0]), parameters_);
}

void TaskRun::raise(std::span<const uint32_t> fault) {
  if ((fault[0] & Status::kBadIndex) != 0) {
    report_bad_index(fault[0] & ~Status::kBadIndex, &fault[1]);
  } else if (fault[0] != Status::kMiscounted) {
    std::vector<Scalar> values(count_values(fault[0]));
    for (size_t i = 0; i < values.size(); ++i) values[i].bits = fault[2 * i + 1] | uint64_t{fault[2 * i + 2]} << 32;
    if (std::cmp_equal(fault[0], task_.signature.fault_message))
      report_token(warnings_, runnable_, values[0], parameters_);
    print(fault[0], values.data());
  }
  fail<InternalError>("kernel {} needed more slots than its loops were thought to allow", task_.signature.name);
}

void TaskRun::note_strays(uint64_t count) {
  runnable_.has_strayed = true;
  const Room& list = *room(Store::Strays);
  std::vector<compiler::gpu::StrayRecord> records(std::min(count, list.size / sizeof(compiler::gpu::StrayRecord)));
  space_.queue.download(records.data(), list.block.data(), records.size() * sizeof(compiler::gpu::StrayRecord));
  std::vector<Stray> strays;
  strays.reserve(records.size());
  for (const auto& [number, cell, old] : records) {
    const Access& access = task_.accesses.all()[number];
    strays.push_back({&access, cell, Scalar::read(task_.type_of(access), reinterpret_cast<const std::byte*>(&old))});
  }
  if (!had_listener_) {
    for (const Stray& stray : strays)
      require_harmless(runnable_, stray, *buffers_[stray.access->place().buffer], parameters_, range_);
  } else if (const std::shared_ptr<const StrayListener> listener = listener_.lock()) {
    if (count > records.size()) {
      fail<GradientError>(
          "in kernel {}, an index of {} leaves its axis {} times in one launch, and a tape on a GPU can follow only "
          "{}; check_out_of_bound=True shows the index.\n{}",
          task_.signature.name, task_.buffer_of(*strays.front().access).name, count, records.size(),
          task_.signature.positions[strays.front().access->instruction->position].to_string());
    }
    unstage();
    (*listener)(ticket_, strays);
  }
}

void TaskRun::grow(Store store, Room& grown, size_t bytes) {
  if (is_table(store)) bytes = std::bit_ceil(bytes);
  if (store == Store::StackPool) bytes = std::min(bytes, space_.stack_room() - stack_bytes);
  if (grown.size == 0 || bytes <= grown.size) return;
  if (store == Store::KeptPool) *kept_bytes += bytes - grown.size;
  bool is_allowed = false;
  try {
    // What outgrew a pool needs a quarter of it or more.
    if (store == Store::KeptPool) require_kept_fit(grown.size / 4, keep_limit_, task_);
    is_allowed = true;
    grown = space_.make_room(store, bytes);
    if (store == Store::StackPool) space_.charge_stacks(stack_bytes + bytes, task_);
  } catch (const OutOfMemory& error) {
    // The task can do without what is only for its reverse, and then leaves its fields whole.
    const bool is_for_reverse = !task_.task.is_reverse && (store == Store::KeptPool || store == Store::WatchLog);
    if (is_for_reverse) grown.size = 0;
    const std::string reason = fmt::format(
        "{} for kernel {}{}", error.what(), task_.signature.name,
        is_for_reverse ? " to be differentiated" : ", so a loop of it and the launches after that have not run");
    space_.queue.note_failure(std::make_exception_ptr(is_allowed ? OutOfMemory(reason) : error),
                              /*spares_forward_tasks=*/is_for_reverse);
  }
}

// Launches of the task that were sent before it first ran out need not each find that out for themselves.
void TaskRun::renew() {
  for (size_t number = 0; number < compiler::gpu::kStores; ++number) {
    if (!may_outgrow[number]) continue;
    const auto store = static_cast<Store>(number);
    const auto bytes = static_cast<size_t>(std::ceil(traits_.learnt[number] * range_.iterations() / 16)) * 16;
    if (store != Store::WatchLog) {
      grow(store, *rooms[number], bytes);
      continue;
    }
    for (const auto& [buffer, log] : watch_logs) grow(store, *log, bytes);
  }
}

void TaskRun::finish() {
  const Room* pool = room(Store::KeptPool);
  if (pool != nullptr && pool->size >= kPoolWorthAsking) fit_pool(2 * kGrowth);
  if (measures_stack) measure_pool(Store::StackPool, 0);
}

// Gives how much of it was used. One launch that needs much must not make all later ones as costly.
size_t TaskRun::measure_pool(Store store, int cursor) {
  const size_t used =
      (space_.queue.read_finished(room(Store::Cursors)->block.data() + cursor * sizeof(uint64_t)) / 16 + 1) * 16;
  if (static_cast<double>(room(store)->size) >= 2 * kGrowth * static_cast<double>(used))
    traits_.learnt[static_cast<size_t>(store)] = 2 * static_cast<double>(used) / range_.iterations();
  return used;
}

void TaskRun::fit_pool(double slack) {
  constexpr auto kNumber = static_cast<size_t>(Store::KeptPool);
  if (!may_outgrow[kNumber] || rooms[kNumber]->size == 0) return;
  Room& pool = *rooms[kNumber];
  const size_t used = measure_pool(Store::KeptPool, 1);
  if (static_cast<double>(pool.size) < slack * static_cast<double>(used)) return;
  try {
    const Room fitted = space_.make_room(Store::KeptPool, used);
    space_.copy(fitted.block.data(), pool.block.data(), used);
    *kept_bytes -= pool.size - used;
    pool = fitted;
  } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): the larger pool serves too.
  }
}

void TaskRun::make_room(uint32_t stores) {
  if (room(Store::UndoLog) == nullptr)
    fail<InternalError>("kernel {} ran out of room that was thought to be enough", task_.signature.name);
  space_.swap_logged(rooms[static_cast<size_t>(Store::UndoLog)], 0, touches_borrowed);
  for (const Store store : {Store::UndoLog, Store::Cursors, Store::Sums}) {
    if (const Room* used = room(store)) space_.clear(used->block.data(), used->size);
  }
  for (size_t number = 0; number < compiler::gpu::kStores; ++number) {
    if ((stores >> number & 1) == 0) continue;
    size_t bytes = rooms[number] ? rooms[number]->size : 0;
    if (static_cast<Store>(number) == Store::StackPool) space_.charge_stacks(stack_bytes + bytes + 1, task_);
    for (const auto& [buffer, log] : watch_logs) {
      if (static_cast<Store>(number) == Store::WatchLog) bytes = std::max(bytes, log->size);
    }
    traits_.learnt[number] =
        std::max(traits_.learnt[number], kGrowth * static_cast<double>(bytes) / range_.iterations());
  }
}

}  // namespace pullback::runtime::gpu
