add_library(pullback_runtime STATIC
  diagnostics/chain_watch.cc
  diagnostics/explain.cc
  diagnostics/gradcheck.cc
  diagnostics/journal.cc
  diagnostics/leftovers.cc
  launch/cpu/cell_list.cc
  launch/cpu/cpu_device.cc
  launch/cpu/thread_copies.cc
  launch/faults.cc
  launch/gpu/gpu_device.cc
  launch/gpu/gpu_space.cc
  launch/gpu/inspection.cc
  launch/gpu/kernels.cc
  launch/gpu/needs.cc
  launch/gpu/queue.cc
  launch/gpu/self_check.cc
  launch/gpu/task_run.cc
  launch/races/prober.cc
  launch/races/race_guard.cc
  launch/races/report.cc
  launch/races/verdicts.cc
  launch/runnable.cc
  programs/coverage.cc
  programs/hand_reverse.cc
  programs/kernel_code.cc
  programs/program.cc
  session/direct_mode.cc
  session/forward_mode.cc
  session/mode.cc
  session/session.cc
  session/tape_mode.cc
  storage/box.cc
  storage/dense_copy.cc
  storage/field.cc
  storage/host_space.cc
  storage/region.cc
  storage/saved_cells.cc
  storage/snapshot.cc
  tape/checkpoints.cc
  tape/deferred.cc
  tape/seeds.cc
  tape/sweep.cc
  tape/tape.cc
  tape/trail.cc
  tape/undo_log.cc)
pullback_configure(pullback_runtime)
target_link_libraries(pullback_runtime PUBLIC pullback_compiler pullback_device pullback_core)

pullback_add_test(pullback_runtime_test
  SOURCES session/arithmetic_test.cc session/modes_test.cc storage/box_test.cc storage/storage_test.cc tape/tape_test.cc
  LIBRARIES pullback_runtime pullback_simulated_gpu)
