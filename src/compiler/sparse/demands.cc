#include "compiler/sparse/demands.h"

#include <algorithm>
#include <set>

#include "compiler/analysis/accesses.h"
#include "compiler/ir/emitter.h"
#include "compiler/ir/parameters.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/pipeline.h"
#include "compiler/sparse/node.h"
#include "core/fail.h"

namespace pullback::compiler {
namespace {

// With the limit on a node's cells, a finding then fits in 63 bits.
constexpr size_t kMaxPagers = 1024;

// Lists `finding`, unless the filter has just seen it. Most iterations that miss a page miss the same few.
void emit_finding(Emitter& e, const Signature& signature, Value finding) {
  const int first = static_cast<int>(signature.buffers.size()) - Demands::kFilter - 1;
  const auto length = static_cast<uint64_t>(signature.buffers.back().extent(0).parameter);
  const Value room = e.emit(Type::I32, {.op = Op::Param, .immediate = length});
  const Value mixed = e.apply(Op::Mul, e.cast(finding, Type::U64), e.constant(Type::U64, {0x9E3779B97F4A7C15}));
  const Value hash = e.cast(e.apply(Op::Shr, mixed, e.number(Type::U64, 33)), Type::I32);
  const Value bucket = e.apply(Op::And, hash, e.apply(Op::Sub, room, e.number(Type::I32, 1)));
  const Place filter{.buffer = first + Demands::kFilter};
  e.when(e.apply(Op::Ne, e.load(Type::I64, filter, {&bucket, 1}), finding), [&] {
    e.store(filter, {&bucket, 1}, finding);
    const Value count = e.atomic(Op::Add, {.buffer = first + Demands::kCount}, {}, e.number(Type::I64, 1));
    const Value position = e.cast(count, Type::I32);
    e.when(e.apply(Op::Lt, count, e.cast(room, Type::I64)),
           [&] { e.store({.buffer = first + Demands::kList}, {&position, 1}, finding); });
  });
}

}  // namespace

struct Demands::Slice {
  Task task;
  std::map<int, Place> writes;   // Those that it keeps, by the number of the access.
  bool looks_at_others = false;  // At what other iterations may write.
  bool takes_turns = false;      // At the result of an atomic that they share.
};

Demands::Demands(Kernel& kernel, DemandMarks marks) : marks_(std::move(marks)) {
  if (marks_.pools.size() > kMaxPagers) {
    fail<Unsupported>("kernel {} uses more than {} pointer and dynamic nodes, the limit", kernel.signature.name,
                      kMaxPagers);
  }
  for (Task& task : kernel.tasks) {
    const Slice others = slice(task, {Demand::Write, Demand::Gradient}, /*follows_writes=*/true);
    // The survey must see the same order as the task.
    task.ordered = task.ordered || others.takes_turns;
    may_depend_on_race_.push_back(others.looks_at_others && !task.ordered);
    tasks_.push_back(task);
    const bool may_miss = !slice(task, {Demand::Write, Demand::Append}, /*follows_writes=*/true).writes.empty();
    remove_marks(kernel.signature, task, may_miss);
  }
  signature_ = kernel.signature;
  signature_.index_checks = IndexChecks::None;
  signature_.buffers.push_back({.name = "a count of pages", .type = Type::I64});
  constexpr int kOnlyAxis[] = {0};
  for (const char* name : {"a list of pages", "a filter for pages"}) {
    signature_.buffers.push_back({.name = name, .type = Type::I64, .layout = keys_layout(1)});
    open_axes(signature_, static_cast<int>(signature_.buffers.size()) - 1, kOnlyAxis, kOnlyAxis);
  }
}

const DemandMarks::Mark* Demands::mark_of(const Instruction& instruction) const {
  if (instruction.op != Op::Report) return nullptr;
  const auto found = marks_.by_message.find(instruction.immediate);
  return found != marks_.by_message.end() ? &found->second : nullptr;
}

void Demands::remove_marks(Signature& signature, Task& task, bool may_miss) const {
  bool has_marks = false;
  std::map<int32_t, uint64_t> messages;
  rewrite_nested(task, task.body, [&](Emitter& e, Instruction& instruction) {
    const DemandMarks::Mark* mark = mark_of(instruction);
    if (mark == nullptr) return e.append(std::move(instruction));
    has_marks = true;
    if (!may_miss || mark->demand == Demand::Gradient) return;
    const auto [entry, is_new] = messages.try_emplace(e.position(), signature.messages.size());
    if (is_new) {
      signature.messages.push_back({.format = "the index of a sparse field depends on a race, so no memory was found "
                                              "for this element; run the loop with ti.loop_config(serialize=True)",
                                    .fatal = true,
                                    .position = e.position()});
    }
    e.when(instruction.operands[1], [&] { e.emit({.op = Op::Report, .immediate = entry->second}); });
  });
  if (has_marks) clean_up(signature, task);
}

// The values that are computed from elements of lists which the task also writes.
ValueMap<bool> Demands::find_list_contents(const Task& task) const {
  std::set<int> written;
  walk(task.body, [&](const Instruction& each) {
    const auto pool = is_write(each.op) ? marks_.pagers.find(each.place.buffer) : marks_.pagers.end();
    if (pool != marks_.pagers.end() && marks_.lists.contains(pool->second)) written.insert(pool->first);
  });
  ValueMap<bool> found;
  walk(task.body, [&](const Instruction& each) {
    if (each.op == Op::Load) found[each.result()] = written.contains(each.place.buffer);
    if (is_pure(each.op))
      found[each.result()] = std::ranges::any_of(each.operands, [&](Value operand) { return found.at(operand); });
  });
  return found;
}

bool Demands::only_fills_lists(const Instruction& branch) const {
  bool holds = branch.results.empty();
  for (const Block& arm : branch.regions) {
    walk(arm, [&](const Instruction& each) {
      const DemandMarks::Mark* mark = mark_of(each);
      const bool has_no_effect = is_pure(each.op) || each.op == Op::Load || each.op == Op::If;
      holds = holds && (mark != nullptr ? marks_.lists.contains(mark->pager) : has_no_effect);
    });
  }
  return holds;
}

Demands::Slice Demands::slice(const Task& task, std::initializer_list<Demand> wanted, bool follows_writes) const {
  Slice slice;
  const ValueMap<bool> contents = find_list_contents(task);
  const auto cut = [&] {
    slice.task = task;
    int accesses = 0;
    rewrite_nested(slice.task, slice.task.body, [&](Emitter& e, Instruction& instruction) {
      const DemandMarks::Mark* mark = mark_of(instruction);
      if (instruction.op == Op::Report && (mark == nullptr || std::ranges::count(wanted, mark->demand) == 0)) return;
      const int number = is_access(instruction.op) ? accesses++ : -1;
      if (is_write(instruction.op) && !slice.writes.contains(number)) {
        if (instruction.results.empty()) return;
        instruction.op = Op::Load;
        instruction.operands.pop_back();
      }
      // To take both arms may find too many pages, but spares the survey a sort within a list, say.
      if (instruction.op == Op::If && contents.at(instruction.operands[0]) && only_fills_lists(instruction)) {
        for (Block& arm : instruction.regions) e.block().insert(e.block().instructions.size(), std::move(arm));
        return;
      }
      e.append(std::move(instruction));
    });
    remove_dead_code(slice.task);
  };
  cut();
  if (!follows_writes || slice.task.body.instructions.empty()) return slice;

  const Accesses accesses(task);
  for (size_t known = 0;; cut()) {
    const ValueMap<const Instruction*> needed = find_definitions(slice.task);
    for (const Access& read : accesses.all()) {
      if (read.instruction->results.empty() || needed.at(read.instruction->result()) == nullptr) continue;
      if (!accesses.is_written(read.place())) continue;
      const auto keep = [&](const Access& write) {
        const bool is_shared = !task.axes.empty() && accesses.may_meet(write, read);
        (read.writes() ? slice.takes_turns : slice.looks_at_others) |= is_shared;
        if (is_shared || &write == &read || accesses.may_follow(write, read))
          slice.writes[write.number] = write.place();
      };
      for (const int number : accesses.to(read.place())) {
        if (accesses.all()[number].writes()) keep(accesses.all()[number]);
      }
    }
    if (std::exchange(known, slice.writes.size()) == slice.writes.size()) return slice;
  }
}

// What is written to a page without a slot is lost, and a loop that waits for it would never end.
void Demands::note_findings(Slice& slice) const {
  std::set<int> read_back;
  for (const auto& [number, place] : slice.writes) {
    if (const auto pool = marks_.pagers.find(place.buffer); pool != marks_.pagers.end()) read_back.insert(pool->second);
  }
  Task& task = slice.task;
  Block prologue;
  Emitter top(task, prologue);
  const Variable is_sound = top.declare(top.number(Type::Bool, 1));
  rewrite_nested(task, task.body, [&](Emitter& e, Instruction& instruction) {
    if (instruction.op == Op::Loop && instruction.operands[0].type == Type::I64) {
      Block& body = instruction.regions[0];
      Emitter tail(task, body);
      body.yields[0] = tail.apply(Op::And, body.yields[0], tail.get(is_sound));
    }
    const DemandMarks::Mark* mark = mark_of(instruction);
    if (mark == nullptr) return e.append(std::move(instruction));
    e.when(instruction.operands[1], [&] {
      const Value pagers = e.number(Type::I64, static_cast<double>(marks_.pools.size()));
      const Value key = e.apply(Op::Mul, e.cast(instruction.operands[0], Type::I64), pagers);
      emit_finding(e, signature_, e.apply(Op::Add, key, e.number(Type::I64, mark->pager + 1)));
      if (mark->demand != Demand::Gradient && read_back.contains(mark->pager)) e.set(is_sound, e.number(Type::Bool, 0));
    });
  });
  task.body.insert(0, std::move(prologue));
}

std::optional<Task> Demands::survey(size_t task, Purpose purpose) const {
  const Task& marked = tasks_[task];
  Slice part = purpose == Purpose::Run      ? slice(marked, {Demand::Write, Demand::Append}, true)
               : purpose == Purpose::Record ? slice(marked, {Demand::Write, Demand::Append, Demand::Gradient}, true)
                                            : slice(marked, {Demand::Gradient}, false);
  if (part.task.body.instructions.empty()) return std::nullopt;
  note_findings(part);
  part.task.joins_rows = false;
  clean_up(signature_, part.task);
  optimise(signature_, part.task);
  return std::move(part.task);
}

}  // namespace pullback::compiler
