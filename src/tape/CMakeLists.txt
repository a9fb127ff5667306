add_library(pullback_tape STATIC
  box.cc
  chain_watch.cc
  checkpoints.cc
  coverage.cc
  deferred.cc
  explain.cc
  field.cc
  gradcheck.cc
  hand_reverse.cc
  journal.cc
  kernel_code.cc
  launcher.cc
  program.cc
  runnable.cc
  runtime.cc
  seeds.cc
  snapshot.cc
  sweep.cc
  tape.cc
  thread_copies.cc
  trail.cc
  undo_log.cc)
pullback_configure(pullback_tape)
target_link_libraries(pullback_tape PUBLIC pullback_compiler pullback_core)

pullback_add_test(pullback_tape_test SOURCES arithmetic_test.cc box_test.cc LIBRARIES pullback_tape)
