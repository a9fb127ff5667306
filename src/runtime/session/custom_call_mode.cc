#include "runtime/session/custom_call_mode.h"

namespace pullback::runtime {

using compiler::Access;

void CustomCallMode::find_cuts(const Program& program, Flows& flows, std::vector<Fields>& local_origins,
                               std::vector<bool>& cutting) {
  const std::vector<Access>& accesses = flows.accesses();
  std::vector<Fields> sources(accesses.size());
  std::vector<bool> is_update(accesses.size());
  for (const Access& access : accesses) {
    const Field* field = program.fields()[access.place().buffer];
    const bool is_value = access.place().plane == Plane::Primal;
    Fields& origins = field != nullptr ? origins_[field] : local_origins[access.place().buffer];
    if (is_value && !access.instruction->results.empty()) {
      for (const int write : flows.uses_of(access)) {
        const Access& target = accesses[write];
        sources[write].insert(origins.begin(), origins.end());
        // Within one field, the indices tell an update from a move.
        if (target.place().buffer != access.place().buffer) sources[write].insert(field);
        if (target.place() == access.place() && target.indices == access.indices) is_update[write] = true;
      }
    }
    const Fields& own = sources[access.number];
    cutting.push_back(is_value && field != nullptr && field->has_gradient() &&
                      access.instruction->op == compiler::Op::Store && !is_update[access.number] &&
                      !own.contains(field));
    if (is_value) origins.insert(own.begin(), own.end());
    origins.erase(field);
  }
}

void CustomCallMode::launch(const KernelCall& call) {
  KernelCall marked = shielded(call);
  marked.cuts = false;
  if (!sorts_writes()) return below().launch(marked);
  Program& program = *call.program;
  std::vector<Fields> local_origins(program.fields().size());
  std::vector<bool> cutting;
  for (size_t task = 0; task < program.code().task_count(); ++task)
    find_cuts(program, program.code().flows(task), local_origins, cutting);
  if (std::ranges::count(cutting, true) == 0) return below().launch(marked);
  KernelCall cut = marked.of(program.with_only_cuts(cutting));
  cut.cuts = true;
  below().launch(cut);
}

void CustomCallMode::track(const HostRead& read, Number& number) {
  if (read.plane == Plane::Primal && sorts_writes()) read_by_host_[{read.field.get(), read.component}].add(read.box());
  below().track(shielded(read), number);
}

void CustomCallMode::write(const HostWrite& write) {
  HostWrite marked = shielded(write);
  if (write.plane == Plane::Primal && !write.is_literal) {
    const auto was_read = [&](const auto& entry) {
      const auto [field, component] = entry.first;
      return field == write.field.get() && (component < 0 || write.component < 0 || component == write.component) &&
             entry.second.meets(write.box());
    };
    marked.is_update = write.is_update || std::ranges::any_of(read_by_host_, was_read);
  }
  below().write(marked);
}

}  // namespace pullback::runtime
