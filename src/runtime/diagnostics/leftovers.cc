#include "runtime/diagnostics/leftovers.h"

namespace pullback::runtime {
namespace {

constexpr size_t kMaxKernels = 256;

// A kernel that first stores to a field is taken to read only what it stored.
bool begins_by_reading(const compiler::Kernel& kernel, int buffer) {
  std::optional<compiler::Op> first;
  for (const compiler::Task& task : kernel.tasks) {
    walk(task.body, [&](const compiler::Instruction& access) {
      if (!first && is_access(access.op) && access.place.buffer == buffer && access.place.plane == Plane::Primal)
        first = access.op;
    });
  }
  return first && first != compiler::Op::Store;
}

// For each buffer, the fields whose values on entry it has a derivative by at the end.
std::vector<std::set<int>> find_sources(KernelCode& code) {
  std::vector<std::set<int>> sources(code.signature().buffers.size());
  for (int buffer = 0; buffer < std::ssize(sources); ++buffer) {
    if (!code.signature().buffers[buffer].is_local && begins_by_reading(code.kernel(), buffer))
      sources[buffer] = {buffer};
  }
  for (size_t task = 0; task < code.task_count(); ++task) {
    Flows& flows = code.flows(task);
    for (const compiler::Access& load : flows.accesses()) {
      if (load.instruction->results.empty() || load.place().plane != Plane::Primal) continue;
      const std::set<int> loaded = sources[load.place().buffer];
      for (const int write : flows.derivatives_of(load)) {
        const compiler::Place place = flows.accesses()[write].place();
        if (place.plane == Plane::Primal) sources[place.buffer].insert(loaded.begin(), loaded.end());
      }
    }
  }
  return sources;
}

// The cells of `field` in which `step` is sure to leave constants, as when it clears a scratch grid for the next call.
BoxSet find_constants(const Step& step, const Field& field) {
  BoxSet cells;
  if (const auto* host = std::get_if<HostStep>(&step.action)) {
    if (!host->number && !host->passes_gradient && (host->component < 0 || field.layout().components() == 1))
      cells.add(host->box);
  }
  const auto* task = std::get_if<TaskStep>(&step.action);
  if (task == nullptr) return cells;
  Flows& flows = task->program->code().flows(task->task);
  flows.find_boxes(task->parameters, task->range);
  std::map<Box, std::set<int>> components;
  for (const compiler::Access& access : flows.accesses()) {
    const auto [buffer, component, plane] = access.place();
    if (!access.writes() || plane != Plane::Primal || task->program->fields()[buffer] != &field) continue;
    if (flows.is_varied(access)) components.clear();
    if (!flows.is_varied(access) && access.instruction->op == compiler::Op::Store && flows.fills_box(access))
      components[flows.box_of(access)].insert(component);
  }
  for (const auto& [box, stored] : components) {
    if (std::ssize(stored) == field.layout().components()) cells.add(box);
  }
  return cells;
}

}  // namespace

std::optional<std::pair<std::string, std::string>> Leftovers::Inheritance::find_dependence(
    const Adjoints& adjoints) const {
  for (auto [field, plane] : adjoints) {
    const auto found = entries_.find(&field->buffer());
    if (found == entries_.end()) continue;
    const Entry& entry = found->second;
    const Field& gradient = field->gradient();
    gradient.fit(plane);
    for (const Box& cell : entry.replaced) field->space().fill(gradient.region_in(plane, cell));
    for (const Box& box : entry.cells.boxes()) {
      if (field->space().differs(gradient.region_in(plane, box), {}))
        return std::pair(field->name(), entry.origin->description);
    }
  }
  return std::nullopt;
}

void Leftovers::add(const Field& field, const Box& box, const std::shared_ptr<const Origin>& origin) {
  Inheritance::Entry& entry = present_.entries_[&field.buffer()];
  if (entry.origin != origin) entry = {.buffer = field.share_buffer(), .origin = origin};
  entry.cells.add(box);
}

void Leftovers::add(const DeferredTape& deferred, const std::shared_ptr<const Origin>& origin) {
  for (const std::shared_ptr<Field>& field : deferred.tape()->fields()) {
    if (field->is_external() || !field->has_gradient()) continue;
    const History& history = deferred.tape()->histories().at(field.get());
    if (history.written.empty()) continue;
    const BoxSet cleared = find_constants(deferred.tape()->steps()[history.written_until - 1], *field);
    for (const Box& box : history.written.boxes()) {
      if (!cleared.contains(box)) add(*field, box, origin);
    }
  }
}

Leftovers::Inheritance Leftovers::inherit() {
  std::erase_if(present_.entries_, [](const auto& entry) {
    return entry.second.buffer.use_count() == 1 || entry.second.origin->is_settled;
  });
  were_read_ = lack_gradients_ = false;
  return present_;
}

// What a launch between two calls computes from leftovers is left over too.
void Leftovers::pass_on(const Program& program) {
  if (sources_.size() > kMaxKernels) sources_.clear();
  const auto [known, is_new] = sources_.try_emplace(program.code().weak_from_this());
  if (is_new) known->second = find_sources(program.code());

  const std::span<const int> written = program.code().written_buffers();
  std::vector<std::shared_ptr<const Origin>> origins(written.size());
  for (size_t i = 0; i < written.size(); ++i) {
    for (const int source : known->second[written[i]]) {
      const auto found = present_.entries_.find(&program.fields()[source]->buffer());
      if (found != present_.entries_.end() && !found->second.origin->is_settled) origins[i] = found->second.origin;
    }
  }
  for (size_t i = 0; i < written.size(); ++i) {
    const Field& field = *program.fields()[written[i]];
    if (!origins[i] || field.is_external() || field.stops_gradient || !is_float(field.type())) {
      present_.entries_.erase(&field.buffer());
    } else if (!has(field)) {
      add(field, Box::whole(field.layout()), origins[i]);
      lack_gradients_ = lack_gradients_ || !field.has_gradient();
    }
  }
}

void Leftovers::on_launch(const std::shared_ptr<Program>& program, std::span<const Scalar> /*arguments*/,
                          bool /*is_step*/) {
  if (present_.entries_.empty()) return;
  if (!is_in_call_() && !session_.in_custom_call()) return pass_on(*program);
  for (int buffer = 0; !were_read_ && buffer < std::ssize(program->fields()); ++buffer) {
    const Field* field = program->fields()[buffer];
    were_read_ = field != nullptr && has(*field) && begins_by_reading(program->code().kernel(), buffer);
  }
  for (const int buffer : program->code().written_buffers())
    present_.entries_.erase(&program->fields()[buffer]->buffer());
}

void Leftovers::on_operation(const Operation& operation) {
  for (const std::shared_ptr<Field>& input : operation.inputs) were_read_ = were_read_ || has(*input);
  for (const std::shared_ptr<Field>& output : operation.outputs) present_.entries_.erase(&output->buffer());
}

void Leftovers::on_track(const HostRead& read, const NumberPointer& /*number*/) {
  were_read_ = were_read_ || has(*read.field);
}

void Leftovers::on_write(const HostWrite& write) {
  const auto found = present_.entries_.find(&write.field->buffer());
  if (found == present_.entries_.end() || write.plane != Plane::Primal) return;
  if (write.cell != kAllCells) found->second.replaced.insert(write.box());
  if (write.cell == kAllCells || std::ssize(found->second.replaced) == write.field->layout().cells())
    present_.entries_.erase(found);
}

}  // namespace pullback::runtime
