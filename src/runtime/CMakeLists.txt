add_library(pullback_runtime STATIC
  diagnostics/chain_watch.cc
  diagnostics/explain.cc
  diagnostics/gradcheck.cc
  diagnostics/journal.cc
  diagnostics/kinks.cc
  diagnostics/leftovers.cc
  launch/cpu/cell_list.cc
  launch/cpu/cpu_device.cc
  launch/cpu/spills.cc
  launch/cpu/thread_copies.cc
  launch/debug_device.cc
  launch/faults.cc
  launch/gpu/gpu_device.cc
  launch/gpu/gpu_space.cc
  launch/gpu/kernels.cc
  launch/gpu/needs.cc
  launch/gpu/queue.cc
  launch/gpu/self_check.cc
  launch/gpu/task_run.cc
  launch/races/prober.cc
  launch/races/race_guard.cc
  launch/races/report.cc
  launch/races/stretches.cc
  launch/races/verdicts.cc
  launch/runnable.cc
  launch/stacks.cc
  numbers/number.cc
  programs/coverage.cc
  programs/flows.cc
  programs/hand_reverse.cc
  programs/kernel_code.cc
  programs/program.cc
  replay/first_values.cc
  replay/port_kernels.cc
  replay/recorder.cc
  replay/replayer.cc
  replay/script.cc
  replay/uses.cc
  session/aside.cc
  session/custom_call_mode.cc
  session/cuts.cc
  session/derivatives.cc
  session/direct_mode.cc
  session/forward_mode.cc
  session/held_numbers.cc
  session/isolation.cc
  session/lifter.cc
  session/mode.cc
  session/session.cc
  session/session_host.cc
  session/session_modes.cc
  session/tape_mode.cc
  session/workshop.cc
  solvers/backstage.cc
  solvers/factorization.cc
  solvers/formulas.cc
  solvers/general_solve.cc
  solvers/implicit.cc
  solvers/iterative.cc
  solvers/krylov.cc
  solvers/pattern.cc
  solvers/routine.cc
  solvers/seclusion.cc
  solvers/solvers.cc
  solvers/sparse_matrix.cc
  solvers/sparse_solves.cc
  storage/box.cc
  storage/cell_copy.cc
  storage/dense_copy.cc
  storage/field.cc
  storage/field_pool.cc
  storage/host_space.cc
  storage/moment.cc
  storage/region.cc
  storage/saved_cells.cc
  storage/snapshot.cc
  tape/checkpoints.cc
  tape/deferred.cc
  tape/late_inputs.cc
  tape/partners.cc
  tape/seeds.cc
  tape/sweep.cc
  tape/tape.cc
  tape/tape_numbers.cc
  tape/trail.cc
  tape/trial.cc
  tape/undo_log.cc)
pullback_configure(pullback_runtime)
target_link_libraries(pullback_runtime PUBLIC pullback_compiler pullback_device pullback_core)
# Only one file sees Eigen, and none of the parts that are not under the MPL. Its threads would not be the pool's.
get_target_property(eigen_headers Eigen3::Eigen INTERFACE_INCLUDE_DIRECTORIES)
set_source_files_properties(solvers/factorization.cc PROPERTIES
  COMPILE_OPTIONS "-isystem;${eigen_headers}" COMPILE_DEFINITIONS "EIGEN_MPL2_ONLY;EIGEN_DONT_PARALLELIZE")

pullback_add_test(pullback_runtime_test
  SOURCES session/arithmetic_test.cc session/modes_test.cc storage/box_test.cc storage/storage_test.cc tape/tape_test.cc
  LIBRARIES pullback_runtime pullback_simulated_gpu)
