// The passes, one to a file. `pipeline.cc` lists the order in which they run.
#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Lays branches that nest more than `max_depth` deep out one after another. It works on variables, so it comes first.
void flatten_branches(Task& task, int max_depth);

/// Turns variables into values, results of branches and carried values of loops. All the passes below need this first.
void promote_variables(Task& task);

/// Folds constants and identities, shares repeated computations and loads, and turns small branches into selects.
void simplify(Task& task);

/// Removes what no store, atomic or `Keep` depends on, down to single results and carried values.
void remove_dead_code(Task& task);

/// Reports bad indices, divisions by zero and loop bounds that overflow, where their values are used. It takes the
/// kernel's one task, and gives whether it changed anything. It leaves variables.
bool check_faults(Signature& signature, Task& task);

/// Turns each parallel loop whose threads meet or share arrays (ir/blocks.h) into an ordinary one, whose iterations run
/// whole blocks. If it `wants_native` loops, it puts one before each of those that a GPU can run; only they keep a
/// block size. It takes the kernel's one task, and gives whether it changed anything. It leaves variables.
bool lower_blocks(Signature& signature, Task& task, bool wants_native);

/// Moves the tasks of those native loops to `Kernel::native_tasks`.
void set_native_tasks_aside(Kernel& kernel);

/// Turns the tasks that only check parameters for faults into derived parameters, which cost no launch.
void move_checks_to_host(Kernel& kernel);

/// Moves arithmetic out of the loops that it does not depend on, and integer arithmetic out of branches too, where
/// it would hide that an index is regular.
void hoist(Task& task);

/// Joins branches on the same condition that have only arithmetic between them, such as a replay's and its sweep's.
void fuse_branches(Task& task);

/// Cuts the kernel's one task at its parallel loops. Values that cross a cut are computed again or go through local
/// buffers. A loop's bound that follows from parameters alone becomes one itself.
void split_tasks(Kernel& kernel);

/// Where the iterations along an axis all store one computed value in one element, leaves that to the last of them, so
/// that the value gets its gradient once. Gives whether it changed anything.
bool store_once(const Signature& signature, Task& task);

/// Turns a `Scale` into a `Mul` where that gives the same.
void relax_scales(Task& task);

/// Replaces each `Graft` and `Factor` with its value. Only for a task that will not be differentiated.
void drop_grafts(Task& task);

/// Replaces each `Rough` with zero, and with the report that refuses a derivative. It follows `drop_grafts`.
void report_refusals(const Signature& signature, Task& task);

/// Sums repeated additions to one element in a register, and adds to memory once. An `F16` is left to be
/// rounded each time.
void merge_additions(const Signature& signature, Task& task);

}  // namespace pullback::compiler
