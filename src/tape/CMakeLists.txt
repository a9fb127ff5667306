add_library(pullback_tape STATIC
  box.cc
  checkpoints.cc
  explain.cc
  field.cc
  gradcheck.cc
  kernel_code.cc
  launcher.cc
  program.cc
  runnable.cc
  runtime.cc
  snapshot.cc
  sweep.cc
  tape.cc
  trail.cc
  undo_log.cc)
pullback_configure(pullback_tape)
target_link_libraries(pullback_tape PUBLIC pullback_compiler pullback_core)
