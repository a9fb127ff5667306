#include "compiler/passes/pipeline.h"

#include <initializer_list>

#include "compiler/ir/verifier.h"
#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

void run(const Signature& signature, Task& task, std::initializer_list<void (*)(Task&)> passes) {
  verify(signature, task);
  for (const auto pass : passes) {
    pass(task);
    verify(signature, task);
  }
}

}  // namespace

void cut_into_tasks(Kernel& kernel, int max_branch_depth, bool has_native_blocks) {
  flatten_branches(kernel.tasks.front(), max_branch_depth);
  run(kernel.signature, kernel.tasks.front(), {promote_variables, simplify, remove_dead_code});
  if (check_faults(kernel.signature, kernel.tasks.front()))
    run(kernel.signature, kernel.tasks.front(), {promote_variables, simplify, remove_dead_code});
  if (lower_blocks(kernel.signature, kernel.tasks.front(), has_native_blocks))
    run(kernel.signature, kernel.tasks.front(), {promote_variables, simplify, remove_dead_code});
  split_tasks(kernel);
  for (Task& task : kernel.tasks) clean_up(kernel.signature, task);
  move_checks_to_host(kernel);
  set_native_tasks_aside(kernel);
}

void clean_up(const Signature& signature, Task& task) {
  run(signature, task,
      {promote_variables, remove_dead_code, simplify, remove_dead_code, hoist, simplify, remove_dead_code});
}

void optimise(const Signature& signature, Task& task) {
  drop_grafts(task);
  report_refusals(signature, task);
  run(signature, task, {fuse_branches});
  merge_additions(signature, task);
  clean_up(signature, task);
  run(signature, task, {fuse_branches, simplify, remove_dead_code});
}

}  // namespace pullback::compiler
