#include "compiler/lower.h"

#include "compiler/analysis/flat.h"
#include "compiler/analysis/running_sums.h"
#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/decompositions.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/pipeline.h"

namespace pullback::compiler {

void lower(Kernel& kernel, int max_branch_depth, bool has_native_blocks) {
  cut_into_tasks(kernel, max_branch_depth, has_native_blocks);
  for (Task& task : kernel.tasks) {
    if (store_once(kernel.signature, task)) clean_up(kernel.signature, task);
    pin_observed_sums(task);
    task.joins_rows = task.axes.size() > 1 && keeps_regular_across_rows(kernel.signature, task);
  }
  find_local_gradients(kernel);
  add_refusal_messages(kernel);
}

}  // namespace pullback::compiler
