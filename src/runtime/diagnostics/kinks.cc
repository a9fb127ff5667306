#include "runtime/diagnostics/kinks.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "compiler/autodiff/activity.h"
#include "compiler/ir/emitter.h"
#include "compiler/passes/pipeline.h"
#include "core/scope_exit.h"

namespace pullback::runtime {
namespace {

using compiler::Emitter;
using compiler::Instruction;
using compiler::Op;
using compiler::Value;

// By their buffers, which their outlines on a finished tape share.
using LiveFields = std::map<const compiler::Buffer*, Field*>;

constexpr size_t kMaxHits = 5;

// Empty for an op that has no kink.
std::string_view kink_of(Op op) {
  switch (op) {
    case Op::Abs: return "abs of zero";
    case Op::NormRoot: return "the norm of a zero vector";
    case Op::Min: return "a tie in min";
    case Op::Max: return "a tie in max";
    default: return is_comparison(op) ? "a comparison of equal values" : "";
  }
}

Value is_hit(Emitter& emitter, const Instruction& kink) {
  if (kink.op != Op::Abs && kink.op != Op::NormRoot) return emitter.apply(Op::Eq, kink.operands[0], kink.operands[1]);
  return emitter.apply(Op::Eq, kink.result(), emitter.number(kink.result().type, 0));
}

// The task steps whose fields hold what they read: nothing has written it since, on the tape or after it.
std::set<const TaskStep*> find_repeatable(const Tape& tape, const LiveFields& live) {
  std::set<const TaskStep*> repeatable;
  std::map<const Field*, BoxSet> written;
  for (const Step& step : std::views::reverse(tape.steps())) {
    if (const auto* host = std::get_if<HostStep>(&step.action)) written[host->field].add(host->box);
    if (const auto* operation = std::get_if<std::shared_ptr<const Operation>>(&step.action)) {
      for (const auto& output : (*operation)->outputs) written[output.get()].add(Box::whole(output->layout()));
    }
    const auto* task = std::get_if<TaskStep>(&step.action);
    if (task == nullptr) continue;
    const std::span<Field* const> fields = task->program->fields();
    Flows& flows = task->program->code().flows(task->task);
    flows.find_boxes(task->parameters, task->range);
    for (const compiler::Access& access : flows.accesses()) {
      if (access.writes()) written[fields[access.place().buffer]].add(flows.box_of(access));
    }
    const auto is_intact = [&](const compiler::Access& access) {
      const Field* field = fields[access.place().buffer];
      if (field == nullptr || access.instruction->results.empty()) return true;
      const auto found = live.find(&field->buffer());
      return found != live.end() && tape.left_as_it_is(*found->second) && access.place().plane == Plane::Primal &&
             !written[field].meets(flows.box_of(access));
    };
    if (std::ranges::all_of(flows.accesses(), is_intact)) repeatable.insert(task);
  }
  return repeatable;
}

}  // namespace

// One launch of a probe.
class KinkFinder::Run {
 public:
  Run(KinkFinder& finder, const Probe& probe, std::vector<Field*> fields, std::span<const Scalar> parameters)
      : finder_(finder), probe_(probe), fields_(std::move(fields)), parameters_(parameters) {
    fields_.resize(probe.code->signature().buffers.size());
    space_.clear(locals_.data(), locals_.size);
  }

  void run(size_t task) {
    finder_.device_.run(probe_.code->plain(task),
                        {.fields = fields_,
                         .parameters = parameters_,
                         .locals = locals_.data(),
                         .range = probe_.code->range_of(task, parameters_, space_, locals_.data()),
                         .muted = true});
  }

  void collect() {
    std::vector<std::string>& hits = finder_.hits_;
    for (const Site& site : probe_.sites) {
      int32_t flag = 0;
      space_.download({locals_.data() + site.flag * sizeof(Scalar), Type::I32, 1}, reinterpret_cast<std::byte*>(&flag));
      if (flag != 0 && std::ranges::count(hits, site.description) == 0) hits.push_back(site.description);
    }
  }

 private:
  KinkFinder& finder_;
  const Probe& probe_;
  std::vector<Field*> fields_;
  std::span<const Scalar> parameters_;
  MemorySpace& space_ = *finder_.device_.space();
  Block locals_ = space_.allocate(probe_.code->local_bytes(), MemorySpace::Contents::Unset);
};

const KinkFinder::Probe& KinkFinder::probe_of(KernelCode& code, bool writes_fields) {
  Probe& probe = probes_[{&code, writes_fields}];
  if (probe.original) return probe;
  probe.original = code.shared_from_this();
  compiler::Kernel kernel = code.kernel();
  compiler::Signature& signature = kernel.signature;
  std::map<std::pair<int32_t, std::string_view>, int> flags;
  for (compiler::Task& task : kernel.tasks) {
    const compiler::ValueMap<bool> varied = find_varied(signature, task);
    rewrite_nested(task, task.body, [&](Emitter& emitter, Instruction& instruction) {
      if (is_write(instruction.op) && !signature.buffers[instruction.place.buffer].is_local &&
          instruction.results.empty() && (!writes_fields || instruction.place.plane != Plane::Primal)) {
        return;
      }
      const std::string_view kink = kink_of(instruction.op);
      if (kink.empty() || std::ranges::none_of(instruction.operands, [&](Value each) { return varied.at(each); }))
        return emitter.append(std::move(instruction));
      emitter.append(instruction);
      const auto [entry, is_new] = flags.try_emplace({instruction.position, kink});
      int& flag = entry->second;
      if (is_new) {
        flag = signature.add_local(Type::I32);
        probe.sites.push_back({flag, fmt::format("Kernel {} hits a kink exactly, at {}:\n{}", signature.name, kink,
                                                 signature.positions[instruction.position].to_string())});
      }
      emitter.when(is_hit(emitter, instruction),
                   [&] { emitter.store({.buffer = flag}, {}, emitter.number(Type::I32, 1)); });
    });
    clean_up(signature, task);
  }
  if (!probe.sites.empty()) probe.code = std::make_shared<KernelCode>(code, std::move(kernel));
  return probe;
}

void KinkFinder::look_ahead(const Program& program, std::span<const Scalar> parameters) {
  const Probe& probe = probe_of(program.code(), /*writes_fields=*/true);
  if (!probe.code) return;
  Snapshot before;
  for (const int buffer : program.code().written_buffers())
    before.save(*program.field(buffer), Box::whole(program.field(buffer)->layout()));
  const ScopeExit restore([&] { before.restore(); });
  Run run(*this, probe, {program.fields().begin(), program.fields().end()}, parameters);
  for (size_t task = 0; task < probe.code->task_count(); ++task) run.run(task);
  run.collect();
}

void KinkFinder::look_back(const Tape& tape, const std::set<int64_t>& launches,
                           std::span<const std::shared_ptr<Field>> live_fields) {
  LiveFields live;
  for (const std::shared_ptr<Field>& field : live_fields) live[&field->buffer()] = field.get();
  const std::set<const TaskStep*> repeatable = find_repeatable(tape, live);
  std::map<int64_t, std::vector<const TaskStep*>> steps;
  for (const Step& step : tape.steps()) {
    const auto* task = std::get_if<TaskStep>(&step.action);
    if (task != nullptr && launches.contains(step.launch)) steps[step.launch].push_back(task);
  }
  for (const auto& [launch, tasks] : steps) {
    const Program& program = *tasks.front()->program;
    const Probe& probe = probe_of(program.code(), /*writes_fields=*/false);
    std::vector<Field*> fields;
    for (const Field* field : program.fields()) {
      if (field != nullptr && !live.contains(&field->buffer())) break;
      fields.push_back(field != nullptr ? live.at(&field->buffer()) : nullptr);
    }
    if (!probe.code || fields.size() < program.fields().size()) continue;
    Run run(*this, probe, std::move(fields), tasks.front()->parameters);
    for (const TaskStep* task : tasks) {
      if (repeatable.contains(task)) {
        run.run(task->task);
      } else if (program.code().local_bytes() != 0) {
        break;  // Later tasks may need its locals.
      }
    }
    run.collect();
  }
}

std::string KinkFinder::describe() const {
  if (hits_.empty()) return "";
  std::string text;
  for (const std::string& hit : hits_ | std::views::take(kMaxHits)) text += "\n" + hit;
  return text + "\nAt a kink the derivative is that of the branch taken, and those of abs and norm are zero.";
}

}  // namespace pullback::runtime
