#include "runtime/programs/reserver.h"

#include <algorithm>
#include <bit>

#include "compiler/ir/parameters.h"
#include "core/scope_exit.h"
#include "runtime/programs/program.h"
#include "runtime/storage/page_table.h"
#include "runtime/storage/snapshot.h"

namespace pullback::runtime {
namespace {

// For the list of what is missing, at first and at most. Both are powers of two.
constexpr int32_t kLeastRoom = 1 << 12;
constexpr int64_t kMostRoom = 1 << 24;
// The count has many repeats if the filter was too small, so the room goes by the pages that turned out to differ.
constexpr int64_t kRoomPerPageFound = 16;
// A search that steps from cell to cell finds one page in each round. After this many, pages are added ahead of it.
constexpr int kPatientRounds = 4;

Launch launch_of(const Reserver::Call& call, size_t task, std::byte* locals) {
  return {.fields = call.program.fields(),
          .parameters = call.parameters,
          .locals = locals,
          .range = call.program.code().range_of(task, call.parameters, *call.device.space(), locals),
          .muted = true};
}

}  // namespace

Reserver::Findings::Findings(int32_t room, const std::shared_ptr<MemorySpace>& space)
    : count("a count of pages", Type::I64, {}, space),
      list("a list of pages", Type::I64, compiler::keys_layout(room), space),
      filter("a filter for pages", Type::I64, compiler::keys_layout(room), space) {}

Runnable* Reserver::survey_of(size_t task, Purpose purpose, bool in_order) {
  const std::tuple key(task, purpose, in_order);
  if (const auto known = surveys_.find(key); known != surveys_.end()) return known->second.get();
  std::unique_ptr<Runnable> runnable;
  if (std::optional<compiler::Task> survey = demands_.survey(task, purpose)) {
    survey->ordered = survey->ordered || in_order;
    runnable = std::make_unique<Runnable>(*backend_, demands_.signature(), std::move(*survey));
    runnable->owner = weak_from_this();
  }
  return (surveys_[key] = std::move(runnable)).get();
}

void Reserver::reserve(const Call& call, size_t task, std::byte* locals) {
  Runnable* const survey = survey_of(task, call.purpose, /*in_order=*/false);
  if (survey == nullptr) return;
  settle(call, task, locals, *survey);
  if (call.purpose == Purpose::Reverse || !demands_.may_depend_on_race(task)) return;
  // From now on the task too runs in order if it races.
  if (call.program.code().needs_order(task, call.device, launch_of(call, task, locals), Scrutiny::Data))
    settle(call, task, locals, *survey_of(task, call.purpose, /*in_order=*/true));
}

bool Reserver::run(const Call& call, const Launch& launch, Runnable& survey, Findings& findings) const {
  std::vector<Field*> fields(launch.fields.begin(), launch.fields.end());
  fields.insert(fields.end(), {&findings.count, &findings.list, &findings.filter});
  std::vector<Scalar> parameters(launch.parameters.begin(), launch.parameters.end());
  parameters.resize(demands_.signature().parameters.size());
  for (size_t buffer = launch.fields.size(); buffer < fields.size(); ++buffer)
    set_lengths(demands_.signature().buffers[buffer], fields[buffer]->layout(), parameters);
  Launch own = launch;
  own.fields = fields;
  own.parameters = parameters;

  MemorySpace& space = *call.device.space();
  Snapshot before;
  Block locals;
  bool writes = false;
  const std::span<const Box> boxes = survey.find_boxes(parameters, launch.range);
  for (size_t i = 0; i < boxes.size(); ++i) {
    const Footprint& footprint = survey.footprints()[i];
    if (!footprint.writes || std::cmp_greater_equal(footprint.buffer, launch.fields.size())) continue;
    writes = true;
    if (Field* field = fields[footprint.buffer]) {
      before.save(*field->find(footprint.plane), boxes[i]);
    } else if (locals.size == 0) {
      locals = space.allocate(call.program.code().local_bytes(), MemorySpace::Contents::Unset);
      space.copy(own.locals = locals.data(), launch.locals, locals.size);
    }
  }
  const ScopeExit undo([&] { before.restore(); });
  call.device.run(survey, own);
  return writes;
}

Reserver::Missing Reserver::sort_out(const Findings& findings, int64_t count) const {
  std::vector<int64_t> found(std::min(count, findings.list.layout().cells()));
  findings.list.space().download(findings.list.run_at(0, std::ssize(found)),
                                 reinterpret_cast<std::byte*>(found.data()));
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  Missing missing(demands_.pools().size());
  for (const int64_t finding : found)
    missing[(finding - 1) % std::ssize(missing)].push_back((finding - 1) / std::ssize(missing));
  return missing;
}

void Reserver::settle(const Call& call, size_t task, std::byte* locals, Runnable& survey) {
  const auto table_of = [&](size_t pager) -> PageTable& { return *call.program.field(demands_.pools()[pager])->pages; };
  // Once only, since the pages that have been added hold nothing yet.
  bool may_collect = call.may_collect;
  int64_t added = 0;
  int rounds = 0;
  for (int64_t room = kLeastRoom;;) {
    const Launch launch = launch_of(call, task, locals);
    if (launch.range.iterations() == 0) return;
    std::unique_ptr<Findings> findings = room == kLeastRoom ? std::move(clean_) : nullptr;
    if (!findings) findings = std::make_unique<Findings>(room, call.device.space());
    const bool writes = run(call, launch, survey, *findings);
    const int64_t count = findings->count.read(0, 0).as_int();
    if (count == 0) {
      if (room == kLeastRoom) clean_ = std::move(findings);
      return;
    }

    Missing missing = sort_out(*findings, count);
    bool has_freed = false;
    int64_t pages = 0;
    for (size_t pager = 0; pager < missing.size(); ++pager) {
      pages += std::ssize(missing[pager]);
      if (may_collect && !table_of(pager).has_room(missing[pager].size())) has_freed |= table_of(pager).collect();
    }
    may_collect = false;
    const ScopeExit follow([&] { call.program.update_lengths(call.parameters); });
    // The guesses at most double what this task has added.
    const int64_t reach = writes && ++rounds > kPatientRounds ? added / (2 * pages) : 0;
    for (size_t pager = 0; pager < missing.size(); ++pager) {
      if (reach > 0) table_of(pager).add_neighbours(missing[pager], reach);
      table_of(pager).add(missing[pager]);
      added += std::ssize(missing[pager]);
    }
    if (count <= room && !writes && !has_freed) return;
    if (count > room)
      room = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::clamp(kRoomPerPageFound * pages, room, kMostRoom)));
  }
}

}  // namespace pullback::runtime
